"""Checks that share no code with the package."""

import contextlib
import itertools
import math

import jax
import numpy as np


def compute_min_clearance(positions, radii, lengths, periodic):
    """The least distance/contact - 1 over all pairs, images and walls, in float64."""
    positions = np.asarray(positions, float)
    lengths = np.asarray(lengths, float)
    radii = np.broadcast_to(np.asarray(radii, float), len(positions))
    smallest = np.inf
    for shift in itertools.product(*[(-1, 0, 1) if wraps else (0,) for wraps in periodic]):
        distance = np.linalg.norm(positions[:, None] - positions + shift * lengths, axis=-1)
        if not any(shift):
            np.fill_diagonal(distance, np.inf)
        smallest = min(smallest, (distance / (radii[:, None] + radii)).min())
    for axis in np.flatnonzero(np.logical_not(periodic)):
        wall_distances = np.minimum(positions[:, axis], lengths[axis] - positions[:, axis])
        smallest = min(smallest, (wall_distances / radii).min())
    return smallest - 1


def compute_packing_clearance(packing):
    box = packing.box
    configurations = packing.positions.reshape(-1, *packing.positions.shape[-2:])
    return min(
        compute_min_clearance(x, packing.radii, box.lengths, box.periodic) for x in configurations
    )


def place_spheres(radii, lengths, periodic, seed=0, within=None):
    """Spheres put down one at a time, in the corner `within` of the box if given."""
    rng = np.random.default_rng(seed)
    lengths = np.asarray(lengths, float)
    placed = np.empty((0, len(lengths)))
    for radius in radii:
        margin = np.where(periodic, 0, radius)
        for _ in range(100_000):
            center = rng.uniform(margin, (lengths if within is None else within) - margin)
            gaps = placed - center
            gaps -= np.where(periodic, lengths * np.round(gaps / lengths), 0)
            if np.all(np.linalg.norm(gaps, axis=1) > radius + np.asarray(radii[: len(placed)])):
                break
        else:
            raise AssertionError("the test's own start is too dense")
        placed = np.vstack([placed, center])
    return placed


def compute_two_particle_z(dim, side):
    excluded = math.pi if dim == 2 else 4 * math.pi / 3
    return 1 + excluded / (2 * (side**dim - excluded))


def compute_rods_z(n, fraction):
    return (1 - fraction / n) / (1 - fraction)


def compute_z_score(estimate, exact, reference_error=0.0):
    assert estimate.verdict == "ok"
    return (estimate.mean - exact) / math.hypot(estimate.standard_error, reference_error)


def compute_mean_z_score(values, exact):
    """Of independent values, along their first axis."""
    return (np.mean(values, 0) - exact) / (np.std(values, 0, ddof=1) / np.sqrt(len(values)))


def draw_autoregressive(rng, tau, chains, draws, start=None):
    """Unit variance, and integrated time ½ + Σρ = tau. Stationary unless `start` is given."""
    from scipy.signal import lfilter

    correlation = (2 * tau - 1) / (2 * tau + 1)
    first = rng.normal(size=(chains, 1)) if start is None else np.full((chains, 1), start)
    noise = rng.normal(size=(chains, draws))
    return lfilter(
        [math.sqrt(1 - correlation**2)], [1, -correlation], noise, zi=correlation * first
    )[0]


def draw_two_scale_series(rng, chains, draws):
    """White noise, and a slow mode with a tenth of the variance."""
    slow = draw_autoregressive(rng, 100, chains, draws)
    return math.sqrt(0.9) * rng.normal(size=(chains, draws)) + math.sqrt(0.1) * slow


def compute_coverage(estimates, exact=0.0):
    """The share that is "ok", and the share of those whose interval holds `exact`."""
    estimates = list(estimates)
    is_covered = [e.interval[0] <= exact <= e.interval[1] for e in estimates if e.verdict == "ok"]
    return len(is_covered) / len(estimates), np.mean(is_covered) if is_covered else np.nan


@contextlib.contextmanager
def record_compilations():
    """A list that gains an entry for each program compiled."""
    events = []

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@contextlib.contextmanager
def enable_optimizations():
    """Suspend `quick_compiles`, for a program that would take longer to run than to optimize."""
    original = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", original)


def assert_same_run(a, b, curves_to=0):
    """Bit for bit, units included."""

    def assert_same_values(x, y, rtol=0):
        assert getattr(x, "units", None) == getattr(y, "units", None)
        x = getattr(x, "m", x)
        y = getattr(y, "m", y)
        np.testing.assert_allclose(x, y, rtol, strict=True)

    for name in "sweeps", "burn_in", "step_size", "displacements", "msd":
        assert_same_values(getattr(a, name), getattr(b, name))
    assert_same_values(a.final.positions, b.final.positions)
    assert_same_values(a.final.box.lengths, b.final.box.lengths)
    for name in (
        "acceptance_by_species",
        "collisions_per_particle",
        "swap_acceptance",
        "volume_acceptance",
    ):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), strict=True)
    assert_same_values(*(0 if run.frames is None else run.frames.positions for run in (a, b)))
    assert list(a.estimates) == list(b.estimates)
    for name, actual in a.estimates.items():
        expected = b.estimates[name]
        rtol = 0 if name in a.traces else curves_to
        assert_same_values(a.traces.get(name, 0), b.traces.get(name, 0))
        assert_same_values(actual.mean, expected.mean, rtol)
        assert actual.verdict == expected.verdict
        if actual.verdict == "ok":
            assert_same_values(actual.standard_error, expected.standard_error, rtol)
