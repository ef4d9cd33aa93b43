"""An observable that has been checked on a system: ready to compile, compare and store."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from packlab_jax.analysis.observable_registry import restore_observable, serialize_observable
from packlab_jax.observables.base import Observable
from packlab_jax.observables.pressure import ContactObservable
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE
from packlab_jax.states.state import State

Observables = Mapping[str, Callable[[State], Any]]


@dataclasses.dataclass(frozen=True)
class BoundObservable:
    """A built-in `Observable` or a function of the caller, with the type of its values.

    Two are equal, and share compiled programs, if they compute the same thing.
    """

    identity: Any  # the `Observable`, or `ProgramIdentity.cache_key`
    function: Any = dataclasses.field(compare=False)  # None for a caller's that was not stored
    value_type: jax.ShapeDtypeStruct = dataclasses.field(compare=False)  # of one measurement
    code: str = dataclasses.field(default="", compare=False)  # `ProgramIdentity.code_digest`

    @property
    def description(self) -> str:
        """As much of what it computes as another process can compare."""
        is_comparable = isinstance(self.identity, Observable | bytes)
        return f"{self.identity if is_comparable else ''} {self.value_type.shape}"

    @property
    def is_user_defined(self) -> bool:
        return not isinstance(self.function, Observable)

    @property
    def is_absent(self) -> bool:
        """Whether the caller must pass the function again before it can be measured."""
        return self.function is None

    @property
    def is_averaged(self) -> bool:
        """Whether it is a built-in array, which a run accumulates in blocks and does not trace."""
        return not self.is_user_defined and len(self.value_type.shape) > 1

    @property
    def scratch_bytes_per_particle(self) -> int:
        """The memory of one worker that sweeps and measures this."""
        mesh_bytes = 0 if self.is_user_defined else self.function.mesh_bytes_per_particle
        return SCRATCH_BYTES_PER_PARTICLE + mesh_bytes

    @property
    def is_log_of_ratio(self) -> bool:
        return not self.is_user_defined and self.function.is_log_of_ratio

    @property
    def has_trace(self) -> bool:
        return not (self.is_averaged or self.is_log_of_ratio)

    @property
    def reads_contacts(self) -> bool:
        return isinstance(self.function, ContactObservable)

    @functools.cached_property
    def compiled_function(self) -> Callable[[State], Array]:
        """`compute_values` under `jit`."""
        return jax.jit(lambda state: self.compute_values(state))

    def compute_values(self, state: State, pressures: Any = None) -> Array:
        """Measure one chain.

        `pressures` are Z and the wall pressures from the collisions since the last measurement.
        """
        if self.is_user_defined:
            return jnp.asarray(self.function(state), self.value_type.dtype)
        if pressures is None:
            return self.function.compute_values(state)
        return self.function.compute_from_collisions(state, *pressures)

    def get_length_power(self, dim: int) -> int:
        """Return the power of length in the unit of its values; 0 for a caller's function."""
        return 0 if self.is_user_defined else self.function.get_length_power(dim)

    def extract_trace(self, values: np.ndarray, index: int = 0) -> np.ndarray:
        """Select `index` on the extra last axis that the `values` of a built-in observable have."""
        return values if self.is_user_defined else values[..., index]

    def to_json(self) -> dict[str, Any]:
        """Return JSON values: the type of its values and, if it is built in, its definition."""
        stored = {"shape": list(self.value_type.shape), "dtype": self.value_type.dtype.name}
        return stored if self.is_user_defined else stored | serialize_observable(self.function)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "BoundObservable":
        """Invert `to_json`. A caller's function comes back absent."""
        value_type = jax.ShapeDtypeStruct(stored["shape"], jnp.dtype(stored["dtype"]))
        observable = restore_observable(stored) if "kind" in stored else None
        return cls(observable, observable, value_type)


class ProgramIdentity(NamedTuple):
    """What recognizes a function of the caller by the program that it lowers to."""

    cache_key: Any  # equal only for programs that are known to be the same
    code_digest: str  # comparable between processes; empty if part of the program is hidden


def identify_program(text: str, argument_count: int) -> ProgramIdentity:
    """Identify the lowered `text` of a function of `argument_count` arrays, none pruned."""
    # The text shows neither what a callback runs nor the large constants that become arguments.
    signature = text.partition("@main(")[2].partition("\n")[0]
    if "callback" in text or signature.count("%arg") != argument_count:
        return ProgramIdentity(object(), "")
    # Without names, which could differ between processes or after a harmless edit.
    operations = sorted(set(re.sub(r'[%@]("[^"]*"|[\w.#]+)', "", text).splitlines()))
    code_digest = hashlib.sha256("".join(operations).encode()).hexdigest()
    return ProgramIdentity(hashlib.blake2b(text.encode()).digest(), code_digest)
