"""Converting traces to the data structure of ArviZ, which differs between its versions 0 and 1."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from packlab_jax.core.arguments import has_units
from packlab_jax.rendering.text_tables import get_magnitude


def make_posterior(traces: Mapping[str, Any]) -> Any:
    """Return ArviZ data whose posterior group holds `traces`, of shape (chains, draws, ...)."""
    try:
        import arviz
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_arviz needs ArviZ: pip install arviz") from error
    if not traces:
        raise ValueError("The run has no traces; pass observables to sample.")
    for name in traces:
        if name in ("chain", "draw") or "/" in name:
            raise ValueError(f"ArviZ cannot name a trace {name!r}; rename the observable.")
    arrays = {name: np.array(get_magnitude(trace)) for name, trace in traces.items()}
    is_version_0 = arviz.__version__.startswith("0.")
    with warnings.catch_warnings():
        # ArviZ suspects transposed axes if there are more chains than draws, which is common here.
        warnings.filterwarnings("ignore", "More chains|Found chain dimension")
        data = arviz.from_dict(arrays if is_version_0 else {"posterior": arrays})
    for name, trace in traces.items():
        if has_units(trace):
            data.posterior[name].attrs["units"] = f"{trace.units:D}"
    return data
