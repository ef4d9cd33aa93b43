"""Working on chains that the caller has sharded over devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from packlab_jax.xla.arrays import Tree
from packlab_jax.xla.tracing import is_traced


def unify_placement(tree: Tree) -> Tree:
    """Give all leaves the same mesh and varying axes, as a loop requires of its carry.

    Under `shard_map`, every leaf then varies over each axis over which any leaf varies. Under
    explicit axes, a leaf that has no mesh is replicated on the current one.
    """

    def get_varying_axes(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    varying_axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(tree)))

    def convert_leaf(leaf: Any) -> Any:
        if jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(leaf).sharding.mesh.empty:
            leaf = jax.reshard(leaf, PartitionSpec())
        missing_axes = varying_axes - get_varying_axes(leaf)
        return lax.pcast(leaf, tuple(missing_axes), to="varying") if missing_axes else leaf

    return jax.tree.map(convert_leaf, tree)


def get_chain_sharding(stack: PyTree) -> NamedSharding | None:
    """The sharding of the first axis, or None if no leaf shows one.

    A tracer shows its sharding only over explicit mesh axes.
    """
    for leaf in jax.tree.leaves(stack):
        sharding = getattr(jax.typeof(leaf) if is_traced(leaf) else leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.spec and sharding.spec[0]:
            return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


def map_over_shards(
    function: Callable[[PyTree, PyTree], PyTree], sharding: NamedSharding | None
) -> Callable[[PyTree, PyTree], PyTree]:
    """Wrap `function(chains, shared)`, so that each device runs it alone on its own chains."""
    if sharding is None:
        return function

    def run_shards(chains: PyTree, shared: PyTree) -> PyTree:
        if AxisType.Explicit in sharding.mesh.axis_types:
            chains = jax.reshard(chains, sharding)
        leaves, structure = jax.tree.flatten(chains)
        # Empty leaves are recreated on each device, since JAX 0.11 crashes on passing them in.
        nonempty_leaves = [leaf if leaf.size else None for leaf in leaves]

        def run_shard(shards: list[Any], shared: PyTree) -> PyTree:
            restored = [
                jnp.zeros(sharding.shard_shape(leaf.shape), leaf.dtype) if shard is None else shard
                for leaf, shard in zip(leaves, shards, strict=True)
            ]
            return function(jax.tree.unflatten(structure, restored), shared)

        return jax.shard_map(
            run_shard,
            mesh=sharding.mesh,
            in_specs=(sharding.spec, PartitionSpec()),
            out_specs=sharding.spec,
            check_vma=False,  # a caller's kernel or observable need not be written for shard_map
        )(nonempty_leaves, shared)

    return run_shards
