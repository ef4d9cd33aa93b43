"""PackLab's simulator of random sequential addition (RSA)."""

import copy
import math
import time
import warnings

import numpy as np

from packlab_jax.monte_carlo.arguments import check_type, get_meters_per_unit, resolve_seed
from packlab_jax.monte_carlo.configuration import PackingConfiguration
from packlab_jax.monte_carlo.deposition import (
    DepositionOptions,
    DepositionProgress,
    Depositor,
    RadiusBatch,
    StopReason,
)
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.options import RSAOptions
from packlab_jax.monte_carlo.result import PackingResult
from packlab_jax.samplers import RadiusSampler

# If the options set no limit, this keeps a full box from retrying one radius forever.
_FALLBACK_MAX_REJECTIONS = 10**7
# The limits that a user wants to reach. The others are budgets.
_TARGETS = (StopReason.TARGET_FRACTION, StopReason.MAX_SPHERES)


class RSASimulator:
    """Proposes spheres at uniform random positions, and keeps each one that overlaps nothing.

    Addition is irreversible, so the result is not an equilibrium fluid.

    Args:
        domain: The box, which is copied.
        radius_sampler: The size distribution, with a unit of length.
        options: The limits and the seed, which are read at each call of `run`.

    Attributes:
        sphere_configuration: The current spheres. The simulator updates this object in place.

    Raises:
        TypeError: If an argument has the wrong type, or `radius_sampler` has no unit.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> pj.monte_carlo.RSASimulator(domain, sampler, options).run().positions.shape
        (20, 3)
    """

    def __init__(
        self, domain: PackingDomain, radius_sampler: RadiusSampler, options: RSAOptions
    ) -> None:
        check_type("domain", domain, PackingDomain)
        check_type("radius_sampler", radius_sampler, RadiusSampler)
        check_type("options", options, RSAOptions)
        self._domain = copy.copy(domain)
        self._sampler = radius_sampler
        self._options = options
        self._meters_per_unit = get_meters_per_unit("radius_sampler", radius_sampler.unit)
        self._requested_seed: int | None = None  # the option's value when `_rng` was seeded
        empty = DepositionProgress.make_empty(dim=3)
        self.sphere_configuration = PackingConfiguration(
            empty.positions, empty.radii, empty.classes
        )
        self.reset()

    def reset(self) -> None:
        """Empty the box and zero the counters. The random stream continues, for a new packing.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> simulator = pj.monte_carlo.RSASimulator(domain, sampler, options)
            >>> result = simulator.run()
            >>> simulator.reset()
            >>> simulator.sphere_configuration.count, result.sphere_configuration.count
            (0, 20)
        """
        self._elapsed_seconds = 0.0
        if self._requested_seed == 0:
            # Generate another seed, so that the recorded seed reproduces the next packing.
            self._requested_seed = None
        self._set_progress(DepositionProgress.make_empty(dim=3))

    def run(self) -> PackingResult:
        """Add spheres until a limit is reached. Each call has a new budget of `maximum_attempts`.

        Returns:
            All spheres so far. `run_metadata["stop_reason"]` names the option that ended the run.

        Raises:
            ValueError: If a tried sphere cannot fit between the walls, or the run would exceed the
                limit on particles or memory.

        Warns:
            RuntimeWarning: If the run stops short of `target_packing_fraction` or
                `maximum_spheres`, or a sphere is wider than a periodic box.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> result.run_metadata["stop_reason"]
            'maximum_spheres'
        """
        if self._options.random_seed != self._requested_seed:
            self._requested_seed = self._options.random_seed
            self._seed = resolve_seed(self._requested_seed)
            self._rng = np.random.default_rng(self._seed)
        options = _to_deposition_options(self._options)
        depositor = Depositor(
            self._rng, self._draw_radii, options, self._domain._sides, self._domain._boundary
        )
        start_time = time.perf_counter() - self._elapsed_seconds
        for progress in depositor.deposit_spheres(self._progress):
            self._set_progress(progress)
            self._elapsed_seconds = time.perf_counter() - start_time

        stop_reason = self._progress.find_reached_limit(options) or StopReason.MAX_DRAWS
        has_target = min(options.target_fraction, options.max_spheres) < math.inf
        if stop_reason not in _TARGETS and (has_target or self._has_oversized_sphere()):
            warnings.warn(self._describe_early_stop(stop_reason), RuntimeWarning, stacklevel=2)
        return self._make_result(stop_reason)

    def _draw_radii(self, count: int) -> RadiusBatch:
        radii, classes = self._sampler.compute_quantiles(self._rng.random(count))
        return RadiusBatch(radii * self._meters_per_unit, classes)

    def _set_progress(self, progress: DepositionProgress) -> None:
        self._progress = progress
        self.sphere_configuration._positions = progress.positions
        self.sphere_configuration._radii = progress.radii
        self.sphere_configuration._classes = progress.classes

    def _make_result(self, stop_reason: StopReason) -> PackingResult:
        progress = self._progress
        return PackingResult(
            self.sphere_configuration,
            self._domain,
            source="rsa",
            run_metadata={
                "random_seed": self._seed,
                "maximum_attempts": self._options.maximum_attempts,
                "maximum_spheres": self._options.maximum_spheres,
                "target_packing_fraction": self._options.target_packing_fraction,
                "stop_reason": stop_reason.value,
            },
            min_class_count=max(self._sampler.number_of_bins, 1),
            attempted_insertions=progress.attempt_count,
            accepted_insertions=progress.sphere_count,
            rejected_insertions=progress.attempt_count - progress.sphere_count,
            consecutive_rejections=progress.consecutive_rejections,
            total_runtime_seconds=self._elapsed_seconds,
        )

    def _has_oversized_sphere(self) -> bool:
        """Whether the empty box rejected every attempt, or the pending sphere is wider than it."""
        progress = self._progress
        is_too_wide = (2 * progress.pending.radii[:1] > self._domain._sides.min()).any()
        return progress.consecutive_rejections > 0 and (is_too_wide or not progress.sphere_count)

    def _describe_early_stop(self, stop_reason: StopReason) -> str:
        progress = self._progress
        targets = {target.value: getattr(self._options, target.value) for target in _TARGETS}
        goal = " or ".join(f"{name}={value}" for name, value in targets.items() if value > 0)
        if stop_reason is StopReason.MAX_DRAWS:
            cause = f"maximum_attempts={self._options.maximum_attempts:,} was exhausted"
            hint = "Increase maximum_attempts, or call run again."
        else:
            cause = f"{progress.consecutive_rejections:,} consecutive attempts were rejected"
            hint = "Equal spheres saturate near 0.38; packlab_jax.pack reaches higher fractions."
        if self._has_oversized_sphere():
            hint = "A sphere is wider than the box."
        return (
            f"RSA did not reach {goal or 'saturation'}: it stopped at packing fraction"
            f" {progress.packing_fraction:.4f}, with {progress.sphere_count:,} spheres, because"
            f" {cause}. {hint}"
        )


def _to_deposition_options(options: RSAOptions) -> DepositionOptions:
    """Translate PackLab's conventions: a limit of 0 is disabled, and a negative value is 0."""
    should_retry_radius = options.enforce_radii_distribution
    default_max_rejections = _FALLBACK_MAX_REJECTIONS if should_retry_radius else math.inf
    return DepositionOptions(
        should_retry_radius=should_retry_radius,
        max_draws=options.maximum_attempts,
        max_spheres=options.maximum_spheres or math.inf,
        max_rejections=options.maximum_consecutive_rejections or default_max_rejections,
        target_fraction=max(options.target_packing_fraction, 0) or math.inf,
        pair_gap=max(options.minimum_center_separation_addition, 0),
        wall_gap=max(options.containment_padding, 0),
    )
