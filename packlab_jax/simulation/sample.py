"""`sample`: from starting configurations to estimates."""

from collections.abc import Callable
from typing import Any

from packlab_jax import units
from packlab_jax.analysis.bound_observable import Observables
from packlab_jax.io.atomic import PathLike
from packlab_jax.packing import Packing
from packlab_jax.runtime.devices import share_errors_across_hosts
from packlab_jax.simulation.arguments import SamplingArguments, build_run_config
from packlab_jax.simulation.run import Run, complete_run


@share_errors_across_hosts()
def sample(
    start: Packing,
    sweeps: int,
    *,
    chains: int | None = None,
    seed: int = 0,
    step_size: units.Length | None = None,
    burn_in: int | None = None,
    interval: int | None = None,
    measurement_interval: int | None = None,
    observables: Observables | None = None,
    frames: int = 0,
    method: str = "metropolis",
    swaps: bool = False,
    pressure: Any = None,
    kernel: Callable[..., Any] | None = None,
    engine: str = "auto",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Run:
    """Run Markov chains on all cores or devices, and estimate equilibrium averages.

    The chains sample the uniform density on configurations without overlaps or, with a
    `pressure`, the density Vᴺ exp(-βPV). Given the step and the burn-in, a chain depends only on
    the seed, its start and its index in the stack.

    Under `jax.distributed`, every process must make the same call, and each gets the whole `Run`.
    Under `jax.default_device`, the chains run on that device alone.

    Args:
        start: A stack with one configuration per chain, or one configuration to copy.
        sweeps: Sweeps of each chain after the burn-in. A sweep is one call of the kernel; by
            default, one trial move of each particle.
        chains: The number of copies of a single `start`. Default: 16.
        seed: Seed of the random numbers, which is hashed together with each chain's start.
        step_size: The bound on each component of a move [length]: one, or one per species. For
            event chains, the time per particle in a sweep. Default: tuned for 35% acceptance, or
            for N collisions per sweep, and then fixed.
        burn_in: Sweeps to discard. Default: doubled until the chains are equilibrated.
        interval: Sweeps between stored draws. Default: 10, or more to stay within 10,000 draws.
        measurement_interval: Sweeps between the measurements that the estimates average. It must
            divide `interval`. Default: `interval` if that is given, and otherwise 10.
        observables: Maps names to JAX functions of a `State`, whose lengths are in the unit of
            the radii. Built-in curves and other arrays are averaged during the run, and have no
            trace. Default: "Z" (with walls, "wall_pressure"), which event chains take from their
            collisions; "density_mode"; and at constant pressure "packing_fraction".
        frames: The number of evenly spaced configurations to keep from each chain. Default: 0.
        method: "metropolis" (the default) or "event_chain"; see the kernels of those names.
        swaps: Whether each sweep also applies `swap`. Default: False.
        pressure: βP [length⁻ᵈ], at which each sweep also applies `volume_move`. Default: a fixed
            volume.
        kernel: Any function `(key, state) -> (state, info)` of one chain, such as
            `compose(metropolis(0.1), my_kernel)`, in place of `step_size`, `method`, `swaps`,
            `pressure` and `engine`. Its lengths are plain numbers in the unit of the radii, and
            nothing in it is tuned. It may change positions and the box, but not radii or species.
            Its info is summed into `Run.kernel_info`.
        engine: As in `metropolis`; it changes only the speed. Default: "auto".
        checkpoint: A directory in which the run saves itself about every 10 s, on Ctrl-C or
            SIGTERM, and at the end. `resume`, or this same call, continues from it.
        progress: Whether to show a progress bar. Default: in a terminal or notebook.

    Returns:
        The `Run`, with its estimates, traces, frames and final configurations.

    Raises:
        TypeError: An argument has the wrong type or unit, or an observable or `kernel` cannot be
            traced.
        ValueError: An argument is out of range or conflicts with another, `start` has overlaps,
            the run does not fit in memory, `checkpoint` holds a different run, or `kernel`
            returns an invalid state.
        OSError: `checkpoint` cannot be written.

    Example:
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> run = pj.sample(start, 200)
        >>> run.traces["Z"].shape
        (4, 20)
    """
    arguments = SamplingArguments(
        sweeps=sweeps,
        chains=chains,
        seed=seed,
        step_size=step_size,
        burn_in=burn_in,
        interval=interval,
        measurement_interval=measurement_interval,
        observables=observables,
        frames=frames,
        method=method,
        swaps=swaps,
        pressure=pressure,
        kernel=kernel,
        engine=engine,
    )
    config, initial_progress = build_run_config(start, arguments)
    return complete_run(config, initial_progress, checkpoint=checkpoint, show_progress=progress)
