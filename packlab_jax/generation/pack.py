"""`pack`: independent starts at an exact packing fraction."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt32

from packlab_jax import units
from packlab_jax.box import Box
from packlab_jax.core.arguments import (
    check_choice,
    check_count,
    check_periodic,
    check_positive,
    raise_if_invalid,
    to_plain_array,
)
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.cpu_count import count_workers
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.generation.errors import PackingFractionError
from packlab_jax.generation.lattice_starts import choose_lattice_aspect, generate_lattice_starts
from packlab_jax.generation.random_starts import generate_random_starts, precompile_random_starts
from packlab_jax.initializers.lattices import UNIT_CELLS
from packlab_jax.packing import Packing
from packlab_jax.packing_updates import attach_provenance
from packlab_jax.provenance import Provenance
from packlab_jax.runtime.devices import Hardware, share_errors_across_hosts
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE, check_memory_fits
from packlab_jax.runtime.seeds import derive_chain_keys
from packlab_jax.samplers import RadiusSampler
from packlab_jax.states.validation import MAX_PARTICLES, list_size_requirements
from packlab_jax.theory.equations_of_state import CLOSE_PACKING

DEFAULT_CHAINS = 16

_FAILURE_HINTS = {
    "rsa": "Random sequential addition saturates near 0.75 (1D), 0.55 (2D) and 0.38 (3D);"
    " try method='compress'.",
    "compress": "Disordered packings jam near 0.84 (2D) and 0.64 (3D), and lower in a small or"
    " walled box; lower packing_fraction or pass a lattice as the method.",
}
_LATTICE_FAILURE_HINT = "Change n or aspect so that whole cells fill the box."


class PackingPlan(NamedTuple):
    """Everything about the result of `pack` except its positions. Lengths are in `unit`."""

    radii: Float[np.ndarray, " n"]
    species: Any
    lengths: Float[np.ndarray, " d"]
    boundary: Boundary
    unit: units.Unit
    packing_fraction: float
    method: str
    has_defects: bool
    keys: UInt32[np.ndarray, "chains 2"]

    def to_packing(self, positions: Float[np.ndarray, "*stack n d"]) -> Packing:
        attach_unit = functools.partial(units.attach_unit, unit=self.unit)
        box = Box(attach_unit(self.lengths), self.boundary.periodic)
        return Packing(attach_unit(positions), attach_unit(self.radii), box, self.species)

    def make_placeholder(self) -> Packing:
        """Return one configuration with every particle at the center of the box."""
        return self.to_packing(np.tile(self.lengths / 2, (len(self.radii), 1)))


@share_errors_across_hosts()
def pack(
    n: int,
    packing_fraction: float,
    *,
    radius: units.Length | RadiusSampler = 0.5,
    dim: int = 3,
    periodic: bool | Sequence[bool] = True,
    aspect: Sequence[float] | None = None,
    chains: int = DEFAULT_CHAINS,
    seed: int = 0,
    method: str = "auto",
    defects: bool = False,
) -> Packing:
    """Generate independent configurations without overlaps, at an exact packing fraction.

    The box has the volume V = Σ vᵢ / η, where vᵢ is the volume of particle i and η is
    `packing_fraction`. The starts are not in equilibrium, but in a large box compression draws
    their long waves of density and composition from it. Devices and hosts are used as by `sample`.

    Args:
        n: The number of particles.
        packing_fraction: η, between 0 and 1.
        radius: One radius, `n` radii, or a distribution from `samplers`, whose size classes become
            the species [length]. All chains share the radii, and the result has their unit.
            Default 0.5.
        dim: The dimension: 1, 2 or 3 (the default).
        periodic: Whether the box is periodic, or one flag per axis. Other axes have hard walls.
            Default True.
        aspect: The relative lengths of the `dim` sides. By default they are equal or, for a
            perfect lattice, those of the most compact box that whole cells fill.
        chains: The number of starts. Default 16.
        seed: A non-negative integer. A start depends on it and on its chain index, but not on
            `chains`. Default 0.
        method: "rsa" (random sequential addition, largest first), "compress", a lattice ("fcc",
            "hcp", "bcc", "sc", "hexagonal", "square", "line"), or "auto" (the default), which is
            RSA for a dilute system of similar sizes, and otherwise compression.
        defects: Whether a lattice may be strained to fill the box, and have random vacancies.
            Default False.

    Returns:
        A `Packing` whose positions have shape (chains, n, dim).

    Raises:
        ValueError: An argument is out of range; the job exceeds the available memory; the method
            cannot reach `packing_fraction`, in which case the message gives the fraction reached;
            or, without `defects`, `n` leaves vacancies or `aspect` strains the lattice by over 3%.
        TypeError: An argument has the wrong type.

    Example:
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> start.positions.shape
        (4, 32, 3)
        >>> round(float(pj.pack(32, 0.6, method="fcc").packing_fraction), 6)
        0.6
    """
    plan = plan_packing(
        n,
        packing_fraction,
        radius=radius,
        dim=dim,
        periodic=periodic,
        aspect=aspect,
        chains=chains,
        seed=seed,
        method=method,
        defects=defects,
    )
    return generate_packing(plan)


def plan_packing(
    n: int,
    packing_fraction: float,
    *,
    radius: units.Length | RadiusSampler,
    dim: int,
    periodic: bool | Sequence[bool],
    aspect: Sequence[float] | None,
    chains: int,
    seed: int,
    method: str,
    defects: bool,
) -> PackingPlan:
    """Validate the arguments of `pack`, draw the radii and size the box."""
    n = check_count("n", n, minimum=1, maximum=MAX_PARTICLES)
    dim = check_count("dim", dim, minimum=1, maximum=3)
    chains = check_count("chains", chains, minimum=1)
    seed = check_count("seed", seed)
    boundary = Boundary(check_periodic(periodic, dim))
    _check_method(method, dim, defects)
    _check_memory(n, dim, chains)
    species = None
    if isinstance(radius, RadiusSampler):
        radius, species = radius.draw(n, seed)
    radii, unit = _read_radii(radius, n)
    packing_fraction = _read_packing_fraction(packing_fraction, radii, dim)

    if method in UNIT_CELLS and aspect is None and not defects:
        aspect = choose_lattice_aspect(method, n, boundary)
    lengths = _compute_box_lengths(radii, packing_fraction, _read_aspect(aspect, dim))
    keys = derive_chain_keys(seed, "pack", itertools.repeat(b"", chains))
    Hardware.from_environment().hosts.check_same_arguments(
        chains=chains, seed=keys, radius=radii, box=(lengths, boundary.periodic), method=method
    )
    return PackingPlan(
        radii=radii,
        species=species,
        lengths=lengths,
        boundary=boundary,
        unit=unit,
        packing_fraction=packing_fraction,
        method=method,
        has_defects=defects,
        keys=keys,
    )


def precompile_packing(plan: PackingPlan) -> None:
    """Start compiling for `generate_packing`, and return without waiting."""
    if plan.method not in UNIT_CELLS:
        precompile_random_starts(
            plan.method, plan.radii, plan.lengths, plan.boundary, plan.packing_fraction
        )


def generate_packing(plan: PackingPlan) -> Packing:
    """Generate the positions of every chain of `plan`."""
    is_lattice = plan.method in UNIT_CELLS
    arguments = plan.method, plan.keys, plan.radii, plan.lengths, plan.boundary
    try:
        if is_lattice:
            positions = generate_lattice_starts(*arguments, plan.has_defects)
        else:
            positions = generate_random_starts(*arguments, plan.packing_fraction)
    except PackingFractionError as error:
        hint = _FAILURE_HINTS.get(error.method, _LATTICE_FAILURE_HINT)
        raise ValueError(
            f"packing_fraction {plan.packing_fraction} is out of reach: method {error.method!r}"
            f" reached {error.relative_fraction * plan.packing_fraction:.4f}. {hint}"
        ) from None
    provenance = Provenance.from_starts(len(plan.keys), not is_lattice)
    return attach_provenance(plan.to_packing(positions), provenance)


def _check_method(method: Any, dim: int, defects: Any) -> None:
    lattice_names = [name for name, cell in UNIT_CELLS.items() if len(cell.sides) == dim]
    check_choice(f"method, in {dim}D,", method, ["auto", "rsa", "compress", *lattice_names])
    if not isinstance(defects, bool | np.bool) or (defects and method not in lattice_names):
        raise ValueError(f"defects is {defects!r:.60}; it must be False or, for a lattice, True.")


def _check_memory(n: int, dim: int, chains: int) -> None:
    result_bytes = chains * (20 * n * dim + 100)
    scratch_bytes = 2 * SCRATCH_BYTES_PER_PARTICLE * n * min(chains, count_workers())
    check_memory_fits(
        {
            f"use fewer than chains={chains:,}": result_bytes,
            f"use fewer than n={n:,} particles": scratch_bytes,
        }
    )


def _read_radii(radius: units.Length, n: int) -> tuple[Float[np.ndarray, " n"], units.Unit]:
    radii, unit = units.split_unit("radius", radius)
    if radii.shape not in ((), (n,)):
        raise ValueError(f"radius has shape {radii.shape}; pass one radius, or n = {n} of them.")
    check_positive("radius", radii)
    return np.broadcast_to(radii, n), unit


def _read_packing_fraction(value: Any, radii: Float[np.ndarray, " n"], dim: int) -> float:
    fraction = to_plain_array("packing_fraction", value)
    if fraction.ndim or not 0 < fraction < 1:
        raise ValueError(f"packing_fraction is {value}; it must be one number between 0 and 1.")
    if np.ptp(radii) == 0 and fraction > CLOSE_PACKING[dim] + 1e-12:
        raise ValueError(
            f"packing_fraction {value} is out of reach: the maximum that can be reached with"
            f" equal radii in {dim}D is {CLOSE_PACKING[dim]:.4f}."
        )
    return float(fraction)


def _read_aspect(aspect: Any, dim: int) -> Float[np.ndarray, " d"]:
    if aspect is None:
        return np.ones(dim)
    ratios = np.array(to_plain_array("aspect", aspect), float)
    if ratios.shape != (dim,):
        raise ValueError(f"aspect is {aspect!r}; pass one ratio for each of the {dim} axes.")
    check_positive("aspect", ratios)
    return ratios


def _compute_box_lengths(
    radii: Float[np.ndarray, " n"], packing_fraction: float, aspect: Float[np.ndarray, " d"]
) -> Float[np.ndarray, " d"]:
    """Scale `aspect` to the volume that gives `packing_fraction`, and check that the radii fit."""
    dim = len(aspect)
    volume = compute_ball_volume(dim) * (radii**dim).sum() / packing_fraction
    lengths = aspect * (volume / aspect.prod()) ** (1 / dim)
    try:
        for requirement in list_size_requirements(radii, lengths):
            raise_if_invalid(*requirement)
    except ValueError as error:
        raise ValueError(
            f"n = {len(radii)} at packing_fraction {packing_fraction} gives a box of {lengths},"
            f" in which {error}"
        ) from None
    return lengths
