"""The equation of state of 224 disks in a square, the system of Metropolis et al. (1953)."""

import numpy as np
from matplotlib import pyplot

from packlab_jax import pack, sample, theory

fractions, fine = np.linspace(0.11, 0.67, 8), np.linspace(0.01, 0.69)
z = [sample(pack(224, fraction, dim=2), sweeps=50_000).estimates["Z"] for fraction in fractions]
ax = pyplot.axes(xlabel="packing fraction", ylabel="Z = βP/ρ")
ax.errorbar(fractions, *np.float64([(e.mean, e.standard_error) for e in z]).T, fmt="o", label="MC")
ax.plot(fine, theory.fluid_z(fine, dim=2, n=224), "k", label="Kolafa and Rottner (2006)")
ax.legend().figure.savefig("disks_1953.png")
