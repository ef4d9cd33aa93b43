"""The stored form of each built-in observable. A new one needs one entry here.

Checkpoints hold these kinds and keys, so they must not change when a class or a field is renamed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from packlab_jax.observables import (
    density,
    displacement,
    insertion,
    order,
    pairs,
    pressure,
    scattering,
)
from packlab_jax.observables.base import Observable


class RegistryEntry(NamedTuple):
    observable_type: type[Observable]
    fields: dict[str, str]  # stored key -> dataclass field; the order is part of a run's id


def _make_entry(observable_type: type[Observable], /, **fields: str) -> RegistryEntry:
    return RegistryEntry(observable_type, {"species": "species", **fields})


OBSERVABLE_REGISTRY = {
    "BondOrder": _make_entry(
        order._BondOrder, degree="degree", cutoff="cutoff", kind="kind", per_particle="per_particle"
    ),
    "ChemicalPotential": _make_entry(
        insertion._ChemicalPotential, radius="radius", insertions="insertions"
    ),
    "CompressibilityFactor": _make_entry(pressure._CompressibilityFactor, width="width"),
    "ContactValue": _make_entry(pressure._ContactValue, width="width"),
    "DensityMode": _make_entry(density._DensityMode, mode="mode", axis="axis"),
    "DensityProfile": _make_entry(density._DensityProfile, axis="axis", bins="bins"),
    "InsertionProbability": _make_entry(
        insertion._InsertionProbability, radius="radius", insertions="insertions"
    ),
    "MeanSquaredDisplacement": _make_entry(displacement._MeanSquaredDisplacement),
    "PackingFraction": _make_entry(density._PackingFraction),
    "PairCorrelation": _make_entry(pairs._PairCorrelation, bins="bins", r_max="r_max", axes="axes"),
    "StructureFactor": _make_entry(
        scattering._StructureFactor, k_max="k_max", bins="bins", axes="axes"
    ),
    "WallPressure": _make_entry(pressure._WallPressure, axis="axis", width="width"),
}


def serialize_observable(observable: Observable) -> dict[str, Any]:
    """Return the "kind" and "settings" of a built-in observable, as JSON values."""
    for kind, entry in OBSERVABLE_REGISTRY.items():
        if type(observable) is entry.observable_type:
            settings = {key: getattr(observable, field) for key, field in entry.fields.items()}
            return {"kind": kind, "settings": settings}
    raise TypeError(
        f"{type(observable).__name__} is not in OBSERVABLE_REGISTRY, so it cannot be stored."
    )


def restore_observable(stored: Mapping[str, Any]) -> Observable:
    """Invert `serialize_observable`."""
    if stored["kind"] not in OBSERVABLE_REGISTRY:
        raise ValueError(
            f"The stored run has an observable of the unknown kind {stored['kind']!r};"
            " upgrade packlab_jax."
        )
    entry = OBSERVABLE_REGISTRY[stored["kind"]]
    settings: dict[str, Any] = {}
    for key, field in entry.fields.items():
        value = stored["settings"][key]
        settings[field] = tuple(value) if isinstance(value, list) else value  # JSON has no tuples
    return entry.observable_type(**settings)
