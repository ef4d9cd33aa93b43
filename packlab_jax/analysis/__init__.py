"""`measure`, and the estimation of observables."""
