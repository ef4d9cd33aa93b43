"""Validating observables for given configurations, and binding them for compilation."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.custom_batching import sequential_vmap

from packlab_jax import observables as factories
from packlab_jax.analysis.bound_observable import BoundObservable, Observables, identify_program
from packlab_jax.core.boundary import Boundary
from packlab_jax.observables.base import CurveObservable, Observable
from packlab_jax.packing import (
    Packing,
    extract_metadata,
    has_varying_box,
    is_single_system,
    make_unchecked_state,
    select_rows,
)
from packlab_jax.states.state import State


def make_default_observables(boundary: Boundary, has_variable_volume: bool) -> Observables:
    """What `sample` measures unless it is given `observables`."""
    observables = {}
    if has_variable_volume:
        observables["packing_fraction"] = factories.packing_fraction()
    if boundary.is_fully_periodic:
        observables["Z"] = factories.compressibility_factor()
    else:
        observables["wall_pressure"] = factories.wall_pressure()
    observables["density_mode"] = factories.density_mode()
    return observables


def bind_observables(
    observables: Observables | None, packings: Packing, has_variable_volume: bool = False
) -> dict[str, BoundObservable]:
    """Bind each observable, and raise before any sweep if one cannot run on `packings`."""
    if observables is None:
        observables = make_default_observables(packings.box.boundary, has_variable_volume)
    if not isinstance(observables, Mapping):
        raise TypeError(
            f"observables is {observables!r:.60}; it must be a dict of names and functions."
        )
    state = make_unchecked_state(select_rows(packings, 0))
    metadata = extract_metadata(packings)
    bound = {}
    for name, function in observables.items():
        _check_entry(name, function)
        if not isinstance(function, Observable):
            bound[name] = _bind_user_function(name, function, state)
            continue
        if isinstance(function, CurveObservable):
            _check_common_box(name, function, packings, has_variable_volume)
        resolved = function.resolve_settings(metadata, packings.unit)
        if isinstance(resolved, CurveObservable):
            _check_common_range(name, resolved, packings, metadata.radii)
        value_type = _make_value_type(_compute_values.eval_shape(resolved, state))
        bound[name] = BoundObservable(resolved, resolved, value_type)
    return bound


def rebind_observables(
    stored: dict[str, BoundObservable],
    observables: Observables,
    packings: Packing,
    has_variable_volume: bool,
) -> dict[str, BoundObservable]:
    """The `stored` observables of a run, with the caller's functions, which cannot be stored."""
    rebound = bind_observables(observables, packings, has_variable_volume)
    for name, observable in rebound.items():
        if name not in stored or observable.to_json() != stored[name].to_json():
            raise ValueError(
                f"observable {name!r} is not one that the run measured; those are"
                f" {list(stored)}, and cannot change."
            )
    return stored | rebound


def _check_entry(name: Any, function: Any) -> None:
    if not isinstance(name, str) or not callable(function):
        raise TypeError(
            f"observables maps {name!r} to {function!r:.60}; map names to functions of a State."
        )
    if any(function is getattr(factories, factory_name) for factory_name in factories.__all__):
        raise TypeError(
            f"observable {name!r} is the factory {function.__name__}, uncalled; add parentheses."
        )


def _check_common_box(
    name: str, curve: CurveObservable, packings: Packing, has_variable_volume: bool
) -> None:
    if not is_single_system(packings, has_variable_volume):
        raise ValueError(
            f"{name!r} is a curve, but the configurations differ in box or density; measure each"
            " system separately."
        )
    if (has_variable_volume or has_varying_box(packings)) and not curve.supports_variable_volume:
        raise ValueError(
            f"{name!r} is a curve whose points would move as the box changes. Use"
            " observables.pair_correlation with an r_max; measure the others at a fixed volume."
        )


def _check_common_range(
    name: str, curve: CurveObservable, packings: Packing, radii: np.ndarray
) -> None:
    """Compare `x` between chains, since a default range may depend on the largest radius."""
    max_radii = np.ravel(radii.max(-1))
    if np.ptp(max_radii) == 0:
        return

    def compute_row_x(row: np.integer) -> jax.Array:
        return curve.x(make_unchecked_state(select_rows(packings, int(row))))

    first_x = compute_row_x(max_radii.argmin())
    second_x = compute_row_x(max_radii.argmax())
    if not np.allclose(first_x, second_x, rtol=1e-4, atol=0):
        raise ValueError(
            f"The default range of {name!r} differs between chains; pass r_max or k_max."
        )


def _bind_user_function(name: str, function: Any, state: State) -> BoundObservable:
    """Identify the caller's function by its lowered program, so equal ones share compiled code."""
    lowered = _lower_user_function(name, function, state)
    value_type = _make_value_type(lowered.out_info)
    text = lowered.as_text()
    identity = identify_program(text, len(jax.tree.leaves(state)))
    if "callback" in text:  # a callback is written for one chain
        function = sequential_vmap(function)
    return BoundObservable(identity.cache_key, function, value_type, identity.code_digest)


def _lower_user_function(name: str, function: Any, state: State) -> jax.stages.Lowered:
    """Lower `function`, and raise `TypeError` unless it maps `state` to one array of reals."""
    try:
        # The new lambda forces a fresh trace, which sees the current values of free variables.
        lowered = jax.jit(lambda state: function(state), keep_unused=True).lower(state)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise TypeError(
            f"observable {name!r} failed on a State. It must be a function of one State that uses"
            f" only JAX operations. {type(error).__name__}: {first_line}"
        ) from error
    output = lowered.out_info
    is_real_array = hasattr(output, "dtype") and np.dtype(output.dtype).kind in "fiub"
    if not is_real_array or 0 in output.shape:
        raise TypeError(
            f"observable {name!r} returned {output!r:.60}; it must return real numbers in one"
            " array."
        )
    return lowered


@jax.jit(static_argnums=0)
def _compute_values(observable: Observable, state: State) -> jax.Array:
    """Jitted only so that `eval_shape` caches its trace."""
    return observable.compute_values(state)


def _make_value_type(output: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of `output`, without its sharding or weak type."""
    return jax.ShapeDtypeStruct(output.shape, output.dtype)
