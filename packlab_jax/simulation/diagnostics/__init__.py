"""Whether a run has reached equilibrium, judged by its slow modes."""
