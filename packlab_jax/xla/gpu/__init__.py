"""GPU kernels written as scalar JAX on refs, which also run serially on any other platform."""
