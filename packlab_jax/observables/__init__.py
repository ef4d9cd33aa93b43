"""Measurements on a `State`. Each factory returns a function of one chain or of a stack."""

from packlab_jax.observables.density import density_mode, density_profile, packing_fraction
from packlab_jax.observables.displacement import mean_squared_displacement
from packlab_jax.observables.insertion import chemical_potential, insertion_probability
from packlab_jax.observables.order import bond_order
from packlab_jax.observables.pairs import pair_correlation
from packlab_jax.observables.pressure import compressibility_factor, contact_value, wall_pressure
from packlab_jax.observables.scattering import structure_factor

__all__ = [
    "bond_order",
    "chemical_potential",
    "compressibility_factor",
    "contact_value",
    "density_mode",
    "density_profile",
    "insertion_probability",
    "mean_squared_displacement",
    "packing_fraction",
    "pair_correlation",
    "structure_factor",
    "wall_pressure",
]
