"""Telling traced values from concrete ones, and passing functions through `jit`."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer, whose value Python cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_inside_transformation() -> bool:
    """Whether `jit`, `grad` or the like is tracing, so that any closure may hold a tracer."""
    current_state = get_opaque_trace_state()
    with jax.core.eval_context():
        return current_state != get_opaque_trace_state()


def wrap_as_pytree(function: Any) -> Any:
    """Make `function` a valid argument of `jit`. A callable pytree, or None, is already one."""
    is_single_node = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    is_plain_function = is_single_node and bool(jax.tree.leaves(function))
    return jax.tree_util.Partial(function) if is_plain_function else function
