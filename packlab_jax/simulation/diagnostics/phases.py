"""Identifying the phase that a run sampled, and any freezing or melting during the run."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.analysis import crystals
from packlab_jax.packing import Packing, extract_metadata
from packlab_jax.provenance import History
from packlab_jax.simulation.diagnostics import caging
from packlab_jax.simulation.diagnostics.slow_waves import is_single_file
from packlab_jax.states.state import State

_MAX_EXEMPT_PARTICLES = 12
_MELTING_FRACTION = 0.52  # of equal spheres in a finite box; the bulk value is 0.543


class Phase(NamedTuple):
    """A phase ("fluid", "arrested", "crystal" or "mixed"), with any verdict or note about it."""

    name: str
    is_requested_crystal: bool = False  # it was the start, and did not form from a fluid
    verdict: str | None = None
    note: str | None = None


def can_form_glass(states: State, history: History) -> bool:
    """Whether slow diffusion could leave the chains out of equilibrium.

    A few equal particles have few arrangements, which independent starts or a lattice cover.
    """
    particle_count = states.radii.shape[-1]
    is_one_arrangement = history.is_correlated and history.is_disordered
    is_small_and_uniform = particle_count <= _MAX_EXEMPT_PARTICLES and not np.ptp(states.radii)
    is_exempt = is_small_and_uniform and not is_one_arrangement
    return particle_count > 2 and not is_exempt and not is_single_file(states)


def identify_phase(
    start: Packing,
    final: Packing,
    crystallinity: Float[np.ndarray, " chains"],
    history: History,
    is_caged: bool,
    recent_msd: float,
) -> Phase:
    """Compare the order of `start` and `final`.

    `recent_msd` is the MSD since the middle of the burn-in, in squared diameters.
    """
    crystal_count = np.count_nonzero(crystallinity > crystals.MIN_CRYSTAL_FRACTION)
    if not crystal_count:
        if is_caged and not history.is_disordered and crystals.has_translational_order(final[0]):
            return Phase("crystal", is_requested_crystal=True)
        return Phase("arrested" if is_caged else "fluid")
    name = "crystal" if crystal_count == len(final) else "mixed"
    chains = f"{crystal_count:,} of {len(final):,} chains"
    # A bulk system of spheres does not reverse a phase transition within a run.
    is_irreversible = final.box.boundary.dim == 3 and crystals.is_bulk(final).all()
    if history.is_disordered or not _is_crystalline(start):
        note = (
            f"Crystallised: {chains} end with up to {crystallinity.max():.0%} of their particles in"
            " a crystal, so the averages are not a fluid's."
        )
        verdict = (
            f"crystallised: {chains} froze with their defects; for a fluid lower packing_fraction,"
            " and for a crystal pack with a lattice as the method"
        )
        is_frozen = is_irreversible or recent_msd < caging.ESCAPE_DISTANCE**2
        return Phase(name, verdict=verdict if is_frozen else None, note=note)
    verdict = f"melting: only {chains} are still crystals; change packing_fraction or burn_in"
    is_melting = is_irreversible and name == "mixed"
    return Phase(name, True, verdict if is_melting else None, _describe_metastability(final))


def _is_crystalline(packing: Packing) -> bool:
    return bool(np.all(crystals.compute_crystallinity(packing) > crystals.MIN_CRYSTAL_FRACTION))


def _describe_metastability(crystal: Packing) -> str | None:
    """Return a note if a periodic crystal of equal spheres is below its melting fraction."""
    fraction = np.mean(crystal.packing_fraction)
    radii = extract_metadata(crystal).radii
    if crystal.box.periodic != (True,) * 3 or np.ptp(radii) or fraction >= _MELTING_FRACTION:
        return None
    return (
        f"Metastable: the crystal melts below a fraction of about {_MELTING_FRACTION}, so these"
        f" averages at {fraction:.3f} are not those of equilibrium."
    )
