"""Accepting the caller's functions again, for a run that is resumed or extended."""

import json
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from packlab_jax.analysis.bound_observable import Observables
from packlab_jax.analysis.observable_binding import rebind_observables
from packlab_jax.packing import make_unchecked_state
from packlab_jax.runtime.devices import Hardware
from packlab_jax.simulation.fingerprints import compute_observable_tolerance
from packlab_jax.simulation.moves.kernel_argument import KernelArgument
from packlab_jax.simulation.run_config import RunConfig, RunProgress

_MAX_CHECKED_CHAINS = 4


def rebind_user_code(
    config: RunConfig, progress: RunProgress, observables: Observables | None, kernel: Any
) -> RunConfig:
    """Return `config` with the functions that the caller has passed again, if they are the same."""
    with jax.enable_x64(config.options.x64), Hardware.from_environment().configure_tracing():
        if observables is not None:
            has_variable_volume = config.options.pressure is not None
            bound_observables = rebind_observables(
                config.observables, observables, config.start, has_variable_volume
            )
            config = config._replace(observables=bound_observables)
            _check_last_draw(config, progress, observables)
        if kernel is None:
            return config
        if config.kernel is None:
            raise ValueError("kernel is given, but the run was started without one; omit it.")
        kernel_argument = KernelArgument.from_argument(
            kernel, make_unchecked_state(config.start[0])
        )
    if not kernel_argument.is_same_as(config.kernel):
        raise ValueError(
            "kernel differs from the one that the run was started with, in its moves, their"
            f" settings or its code. That one was {json.dumps(config.kernel.description)}."
        )
    return config._replace(kernel=kernel_argument)


def _check_last_draw(config: RunConfig, progress: RunProgress, names: Collection[str]) -> None:
    """Raise if a user observable in `names` does not repeat its draw on `progress.states`.

    Nothing is checked if the states have advanced since the last draw.
    """
    production = progress.production
    is_at_draw = progress.production_sweeps % config.options.interval == 0
    if production is None or progress.unfinished is not None or not is_at_draw:
        return
    traces = production.values[1:]  # index 0 is the monitor
    for (name, observable), trace in zip(config.observables.items(), traces, strict=True):
        if name not in names or not observable.is_user_defined:
            continue
        draws = np.asarray(trace[:_MAX_CHECKED_CHAINS], float)
        tolerance = compute_observable_tolerance(draws)
        states = map(progress.states.chains, range(len(draws)))
        with jax.set_mesh(None):
            values = [np.asarray(observable.compiled_function(state), float) for state in states]
        # One match suffices, since rounding can change a discontinuous function in some chain.
        if not any(
            np.allclose(value, draw, 0, tolerance, equal_nan=True)
            for value, draw in zip(values, draws[:, -1], strict=True)
        ):
            raise ValueError(
                f"observable {name!r} does not repeat the last draw of the run; pass the function"
                " that the run was started with."
            )
