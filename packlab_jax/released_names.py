"""The names that pickles of released versions hold, and what each refers to now.

`pickle.load` imports the module that a pickle names, so those modules must stay importable. The one
name that is not here is `observables.base.Names`, whose layer cannot import this module.
"""

import functools
import importlib
import sys
import types
from typing import Any

_STAND_INS = "simulation.checkpoint.released_pickles"

# Stored module -> stored name -> "module:name" today. Modules are relative to the package.
_REMOVED_MODULES = {
    "core.state": {"State": "states.state:State"},
    "simulation.curve": {"Curve": "analysis.curve:Curve"},
    "simulation.measurements": {"Measurement": f"{_STAND_INS}:Measurement"},
    "simulation.plan": {name: f"{_STAND_INS}:{name}" for name in ("Plan", "Position", "Settings")},
    "simulation.record": {"Record": f"{_STAND_INS}:Record"},
    "stats.tally": {"Tally": f"{_STAND_INS}:Tally"},
}
# The same for modules that still exist. Each calls `forward_released_names`.
_REMOVED_NAMES = {
    "simulation.burn_in": {"Scales": f"{_STAND_INS}:Scales"},
    "simulation.run": {"ByName": "simulation.run:FrozenMapping"},
}


def install_released_modules() -> None:
    """Register a stand-in for each module that no longer exists. It imports nothing until used."""
    for relative_name, locations in _REMOVED_MODULES.items():
        module = types.ModuleType(f"{__package__}.{relative_name}")
        vars(module)["__getattr__"] = functools.partial(_resolve_name, module.__name__, locations)
        sys.modules[module.__name__] = module


def forward_released_names(module_name: str) -> None:
    """Let the existing module `module_name` resolve the names that it has lost."""
    locations = _REMOVED_NAMES[module_name.removeprefix(f"{__package__}.")]
    resolve_name = functools.partial(_resolve_name, module_name, locations)
    vars(sys.modules[module_name])["__getattr__"] = resolve_name


def _resolve_name(stored_module: str, locations: dict[str, str], stored_name: str) -> Any:
    if stored_name not in locations:
        raise AttributeError(f"module {stored_module!r} has no attribute {stored_name!r}")
    module, name = locations[stored_name].split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
