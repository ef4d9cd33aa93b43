"""PackLab's simulator of one Metropolis chain."""

import copy

from packlab_jax.chains.run import MAX_SWEEPS
from packlab_jax.monte_carlo.arguments import (
    attach_meters,
    check_type,
    read_count,
    read_meters,
    resolve_seed,
)
from packlab_jax.monte_carlo.configuration import PackingConfiguration
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.options import MetropolisOptions
from packlab_jax.monte_carlo.result import PackingResult
from packlab_jax.monte_carlo.single_chain import SingleChain
from packlab_jax.monte_carlo.statistics import MetropolisStatistics
from packlab_jax.overlaps import raise_if_overlapping
from packlab_jax.units import Length


class MetropolisSimulator:
    """Runs sweeps of `packlab_jax.metropolis`. Each run continues the previous one.

    A sweep proposes one move per sphere, and rejects any move that causes an overlap. After Ctrl-C
    the simulator is at the end of a sweep, from which the chain can be continued.

    Args:
        domain: The box, which is copied.
        initial_configuration: The start, which is copied. Spheres may touch, but not overlap.
        options: The step size and the number of sweeps, which are read at each run, and the seed.

    Attributes:
        sphere_configuration: The current spheres. The simulator updates this object in place.
        statistics: The totals since construction or `reset`, also updated in place.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a sphere overlaps another, a wall or its own image, or if
            `maximum_displacement` or the box size is out of range.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
        >>> radii = [50, 30] * pj.ureg.nm
        >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
        >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
        >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
        >>> simulator.run()
        <PackingResult source='metropolis', spheres=2>
    """

    def __init__(
        self,
        domain: PackingDomain,
        initial_configuration: PackingConfiguration,
        options: MetropolisOptions,
    ) -> None:
        check_type("domain", domain, PackingDomain)
        hint = ", such as a result's sphere_configuration"
        check_type("initial_configuration", initial_configuration, PackingConfiguration, hint)
        check_type("options", options, MetropolisOptions)
        self._domain = copy.copy(domain)
        self._options = options
        self.sphere_configuration = copy.copy(initial_configuration)
        self.statistics = MetropolisStatistics()
        positions = initial_configuration._positions
        radii = initial_configuration._radii
        raise_if_overlapping(positions, radii, domain._sides, domain._boundary)
        self._chain = SingleChain(positions, radii, domain._sides, domain._boundary)
        self._read_step_size()  # validates it before the first run
        self.reset()

    @property
    def domain(self) -> PackingDomain:
        """A copy of the box, so scaling it does not affect the simulator."""
        return copy.copy(self._domain)

    @property
    def cumulative_displacements(self) -> Length:
        """The sum of each sphere's accepted moves since construction or `reset`, shaped (N, 3)."""
        return attach_meters(self._chain.progress.get_displacements())

    def reset(self) -> None:
        """Return to the start and zero the counters. A nonzero seed repeats the trajectory.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
            >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
            >>> result = simulator.run()
            >>> simulator.reset()
            >>> simulator.statistics.completed_sweeps
            0
        """
        self._seed = resolve_seed(self._options.random_seed)
        self._chain.reset_to_start(self._seed)
        self._update_public_attributes()

    def run(self) -> PackingResult:
        """Continue the chain for the options' `number_of_sweeps`.

        Returns:
            A snapshot of the spheres after the last sweep.

        Raises:
            ValueError: As for `run_sweeps`.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
            >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
            >>> simulator.run().run_metadata["number_of_sweeps"]
            1000
        """
        return self.run_sweeps(self._options.number_of_sweeps)

    def run_sweeps(self, number_of_sweeps: int) -> PackingResult:
        """Continue the chain. The trajectory does not depend on how sweeps are split into calls.

        Args:
            number_of_sweeps: The number of additional sweeps, which may be 0.

        Returns:
            A snapshot of the spheres after the last sweep.

        Raises:
            TypeError: If `number_of_sweeps` is not a non-negative integer, as in PackLab.
            ValueError: If the total since `reset` would reach 2³¹ sweeps, or
                `maximum_displacement` is out of range.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
            >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
            >>> results = [simulator.run_sweeps(10) for _ in range(3)]
            >>> simulator.statistics.completed_sweeps
            30
        """
        sweep_count = read_count("number_of_sweeps", number_of_sweeps, TypeError)
        self._check_sweep_limit(sweep_count)
        step_size = self._read_step_size()
        self._advance_chain(sweep_count, step_size)
        return self._make_result(sweep_count, step_size)

    def _check_sweep_limit(self, sweep_count: int) -> None:
        remaining_sweeps = MAX_SWEEPS - self._chain.progress.sweep_count
        read_count("number_of_sweeps", sweep_count, ValueError, maximum=remaining_sweeps)

    def _read_step_size(self) -> float:
        """Validate the current `maximum_displacement`, and return it in meters."""
        step_size = float(read_meters("maximum_displacement", self._options.maximum_displacement))
        if not step_size > 0:
            raise ValueError(
                f"maximum_displacement is {step_size} m; set it to a positive length, such as a"
                " tenth of a diameter."
            )
        self._chain.check_step_size(step_size)
        return step_size

    def _advance_chain(self, sweep_count: int, step_size: float) -> None:
        try:
            self._chain.run_sweeps(sweep_count, step_size)
        finally:  # also after Ctrl-C
            self._update_public_attributes()

    def _update_public_attributes(self) -> None:
        progress = self._chain.progress
        self.sphere_configuration._positions = progress.get_positions()
        self.statistics.completed_sweeps = progress.sweep_count
        self.statistics.attempted_moves = progress.sweep_count * self.sphere_configuration.count
        self.statistics.accepted_moves = progress.accepted_count
        self.statistics.total_runtime_seconds = progress.elapsed_seconds

    def _make_result(self, sweep_count: int, step_size: float) -> PackingResult:
        run_metadata = {
            "random_seed": self._seed,
            "number_of_sweeps": sweep_count,
            "maximum_displacement_m": step_size,
        }
        return PackingResult(self.sphere_configuration, self._domain, "metropolis", run_metadata)
