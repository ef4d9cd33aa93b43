"""Equations of state and Percus–Yevick structure. docs/theory.md lists their sources.

Each function computes in float64 NumPy or, if an argument is a JAX array, in JAX, where it can be
jitted and differentiated. A value out of range raises or, if traced, gives NaN.
"""

from packlab_jax.theory.equations_of_state import (
    carnahan_starling_z,
    crystal_z,
    excess_chemical_potential,
    fluid_z,
    scaled_particle_z,
    structure_factor_at_zero,
)
from packlab_jax.theory.mixtures import bmcsl_contact_values, bmcsl_z
from packlab_jax.theory.structure import PercusYevick, percus_yevick

__all__ = [
    "PercusYevick",
    "bmcsl_contact_values",
    "bmcsl_z",
    "carnahan_starling_z",
    "crystal_z",
    "excess_chemical_potential",
    "fluid_z",
    "percus_yevick",
    "scaled_particle_z",
    "structure_factor_at_zero",
]
