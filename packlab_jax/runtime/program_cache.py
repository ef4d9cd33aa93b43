"""Keeping compiled programs for later calls with arguments of the same shapes."""

import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

# Decorates a function that compiles. Old programs are evicted, since each holds machine code.
cache_programs = functools.lru_cache(maxsize=32)


class AbstractTree(NamedTuple):
    """The structure, shapes and dtypes of a pytree, in a form that can be a cache key."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        """Describe `tree`, whose leaves are arrays."""
        leaves, structure = jax.tree.flatten(tree)
        leaf_types = (jax.ShapeDtypeStruct(np.shape(leaf), leaf.dtype) for leaf in leaves)
        return cls(structure, tuple(leaf_types))

    def to_tree(self) -> Any:
        """The pytree, with a `jax.ShapeDtypeStruct` for each leaf."""
        return self.structure.unflatten(self.leaves)
