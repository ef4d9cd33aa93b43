"""The standard analysis of configurations: properties, curves, bond orders and theory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from packlab_jax import observables, theory
from packlab_jax.analysis.curve import Curve
from packlab_jax.analysis.measure import measure, measure_jointly
from packlab_jax.box import Box
from packlab_jax.core.arguments import has_units
from packlab_jax.core.cpu_count import count_workers
from packlab_jax.core.geometry import compute_contact_distance
from packlab_jax.observables.base import BoundaryError, Observable
from packlab_jax.observables.order import JointBondOrders
from packlab_jax.overlaps import find_closest_distance
from packlab_jax.packing import (
    Packing,
    extract_metadata,
    has_varying_box,
    is_single_system,
    select_rows,
    strip_units,
)
from packlab_jax.packing_updates import attach_provenance, get_provenance
from packlab_jax.runtime.thread_pool import Job, run_jobs
from packlab_jax.stats.estimate import Estimate
from packlab_jax.theory.equations_of_state import MAX_FLUID_FRACTION
from packlab_jax.theory.structure import MAX_SIZE_CLASSES
from packlab_jax.units import Length, attach_unit
from packlab_jax.xla.platforms import get_pinned_device

CURVE_NAMES = ("pair_correlation", "structure_factor", "density_profile")

# In all configurations. Above it, concurrent measurements would add up their memory, and Ctrl-C
# would leave them running for long.
_MAX_CONCURRENT_PARTICLES = 2**17


def describe_system(packings: Packing) -> dict[str, Any]:
    """The properties of the last configuration. Lengths are in the unit of the radii."""
    last = select_rows(packings, -1)
    arrays = strip_units(last)
    radii = arrays.radii
    return {
        "n": len(radii),
        "dim": len(arrays.lengths),
        "species": len(np.unique(arrays.species)),
        "packing_fraction": last.packing_fraction,
        "radius": radii[0] if np.ptp(radii) == 0 else None,
        "radius_range": np.array([radii.min(), radii.max()]),
        "lengths": arrays.lengths,
        "periodic": last.box.periodic,
        "open_box": last.box.is_open,
        "length_unit": None if last.unit is None else f"{last.unit:D}",
    }


def describe_contacts(packings: Packing) -> dict[str, Any]:
    """The overlaps of the last configuration, and the smallest distance between its centers."""
    last = select_rows(packings, -1)
    overlap_count, worst_overlap = last.overlaps()
    return {
        "overlaps": overlap_count,
        "worst_overlap": worst_overlap,
        "smallest_distance": _find_smallest_distance(last),
    }


def list_curve_names(packings: Packing) -> list[str]:
    """The curves that these configurations have in common, and that their box allows."""
    if not _has_common_box(packings):
        return []
    boundary = packings.box.boundary
    names = []
    if not _find_pair_correlation_error(packings):
        names.append("pair_correlation")
    if not boundary.is_open:
        names.append("structure_factor")
        if boundary.bounded_axes:
            names.append("density_profile")
    return names


def measure_curve(packings: Packing, name: str) -> Curve:
    """Measure one of `CURVE_NAMES`. In a slit or channel, r and k lie along the periodic axes."""
    box = packings.box
    if name == "structure_factor" and not any(box.periodic) and not box.is_open:
        # On the wavevectors of the closed box, a uniform density does not scatter.
        periodic = Packing(packings.positions, packings.radii, Box(box.lengths), packings.species)
        packings = attach_provenance(periodic, get_provenance(packings))
    curve = measure(packings, _make_curve_observable(packings, name))
    assert isinstance(curve, Curve)
    return curve


def run_measurements(
    packings: Packing, measurements: Mapping[str, Callable[[Packing], Any]]
) -> dict[str, Any]:
    """The result of each function on `packings`, by name.

    A small system takes longer to compile than to measure, so its measurements run on threads.
    """
    if math.prod(packings.positions.shape[:-1]) > _MAX_CONCURRENT_PARTICLES:
        return {name: measurement(packings) for name, measurement in measurements.items()}
    device = get_pinned_device()
    results = dict.fromkeys(measurements)

    def run_measurement(name: str) -> Job:
        with jax.default_device(device):  # the setting is thread-local
            results[name] = measurements[name](packings)
        yield

    run_jobs(map(run_measurement, measurements), count_workers(), lambda _: None)
    return results


def describe_peak(curve: Curve, packings: Packing, name: str) -> str:
    """A sentence on the maximum of a curve of `packings`; for g(r), outside the hard core."""
    x = getattr(curve.x, "magnitude", curve.x)
    means = getattr(curve.mean, "magnitude", curve.mean)
    if name == "pair_correlation":
        last = select_rows(packings, -1)
        min_contact_distance = np.sort(strip_units(last).radii)[:2].sum()
        hard_core = min(min_contact_distance, _find_smallest_distance(last))
        # The bin that holds the contacts may have its center inside the core.
        upper_edges = (x + x[0]) * (1 + 1e-5)
        means = np.where(upper_edges >= hard_core, means, 0)
        x = np.maximum(x, hard_core)
    if not np.any(means > 0):
        return f"{curve.names.y} has no peak within its range."
    index = np.nanargmax(means)
    height = _format_value(curve.mean[index])
    location = _format_value(attach_unit(x[index], getattr(curve.x, "units", None)))
    return f"{curve.names.y} peaks at {height}, at {curve.names.x} = {location}."


def measure_bond_orders(packings: Packing, cutoff: Length | None = None) -> dict[str, Estimate]:
    """The standard bond orders by name, or none if an open box is too small for them."""
    if _find_bond_order_error(packings, cutoff):
        return {}
    orders = _make_order_observables(packings.box.boundary.dim, cutoff)
    if not orders:
        return {}
    estimates = measure_jointly(packings, JointBondOrders(tuple(orders.values())))
    return dict(zip(orders, estimates, strict=True))


def explain_omissions(packings: Packing, cutoff: Length | None = None) -> list[str]:
    """The reason for each result that `measure_bond_orders` or `list_curve_names` omits."""
    reasons = [_find_bond_order_error(packings, cutoff)]
    if _has_common_box(packings):
        reasons.append(_find_pair_correlation_error(packings))
    else:
        reasons.append(
            "The configurations differ in box or density, so they have no curves in common."
        )
    return [reason for reason in reasons if reason]


def make_theory_curve(packings: Packing, name: str) -> Callable[[Any], Any] | None:
    """Percus–Yevick's g(r) or S(k); None except for a fluid of spheres in a periodic box."""
    first = select_rows(packings, 0)
    if first.box.periodic != (True, True, True) or name == "density_profile":
        return None
    if first.packing_fraction > MAX_FLUID_FRACTION[3]:
        return None
    radii, counts = _group_radii(strip_units(first).radii)
    mixture = theory.percus_yevick(first.packing_fraction, attach_unit(radii, first.unit), counts)
    function: Callable[[Any], Any] = getattr(mixture, name)
    return function


def compute_theory_limit(packings: Packing, name: str) -> tuple[float, float] | None:
    """The point (x, y) that a one-component fluid's equation of state fixes: contact, or k = 0."""
    first = select_rows(packings, 0)
    boundary = first.box.boundary
    radii = strip_units(first).radii
    if not boundary.is_fully_periodic or np.ptp(radii) or name == "density_profile":
        return None
    fraction = first.packing_fraction
    try:
        if name == "structure_factor":
            return 0.0, float(theory.structure_factor_at_zero(fraction, boundary.dim))
        excess_z = float(theory.fluid_z(fraction, boundary.dim) - 1)
    except ValueError:  # denser than any fluid
        return None
    contact_value = excess_z / (2 ** (boundary.dim - 1) * fraction)
    return compute_contact_distance(radii[0], radii[0]), contact_value


def _has_common_box(packings: Packing) -> bool:
    return is_single_system(packings) and not has_varying_box(packings)


def _find_smallest_distance(packing: Packing) -> float:
    arrays = strip_units(packing)
    return find_closest_distance(arrays.positions, arrays.lengths, packing.box.boundary)


def _format_value(value: Any) -> str:
    return format(value, ".5g~P" if has_units(value) else ".5g")


def _group_radii(radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The radii and counts of at most `MAX_SIZE_CLASSES` classes, of the same total volume."""
    distinct_radii, counts = np.unique(radii, return_counts=True)
    if len(distinct_radii) <= MAX_SIZE_CLASSES:
        return distinct_radii, counts
    groups = np.array_split(np.sort(radii), MAX_SIZE_CLASSES)
    class_radii = np.cbrt([(group**3).mean() for group in groups])
    return class_radii, np.array([len(group) for group in groups])


def _make_curve_observable(packings: Packing, name: str) -> Observable:
    if name == "density_profile":
        return observables.density_profile()
    factory: Callable[..., Observable] = getattr(observables, name)
    return factory(axes=packings.box.boundary.periodic_axes or None)


def _make_order_observables(dim: int, cutoff: Length | None) -> dict[str, Observable]:
    if dim == 1:
        return {}
    local_order = observables.bond_order(6, cutoff)
    global_order = observables.bond_order(6, cutoff, kind="global")
    if dim == 2:
        return {"psi6": local_order, "psi6_global": global_order}
    return {"q4": observables.bond_order(4, cutoff), "q6": local_order, "q6_global": global_order}


def _find_pair_correlation_error(packings: Packing) -> str | None:
    return _find_boundary_error(packings, _make_curve_observable(packings, "pair_correlation"))


def _find_bond_order_error(packings: Packing, cutoff: Length | None) -> str | None:
    """The standard orders have the same bonds, so one check serves for all."""
    if packings.box.boundary.dim == 1:
        return None
    return _find_boundary_error(packings, observables.bond_order(cutoff=cutoff))


def _find_boundary_error(packings: Packing, observable: Observable) -> str | None:
    """The reason why the boundaries of `packings` do not allow `observable`, if there is one."""
    try:
        observable.resolve_settings(extract_metadata(packings), packings.unit)
    except BoundaryError as error:
        return str(error)
    return None
