"""Running kernels for many sweeps and chains, tuning their step sizes, and averaging."""
