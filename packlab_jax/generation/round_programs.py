"""The compiled programs that initialize RSA or compression, and run its rounds, for many chains."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, PRNGKeyArray, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric
from packlab_jax.initializers import compress, rsa
from packlab_jax.initializers.uniform_positions import draw_uniform_positions
from packlab_jax.runtime.batching import BatchedProgram, compile_batched
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.program_cache import cache_programs
from packlab_jax.runtime.seeds import KEY_DATA
from packlab_jax.xla.random import wrap_key_data

# A `DepositionState` or a `CompressionState`. Both have `grid`, `rounds`, `is_finished` and
# `is_stalled`.
MethodState = Any

_POSITION_STREAM = 0
_DEPOSITION_STREAM = 1
# On an accelerator each test of a loop's condition waits for the host, so rounds run in blocks.
_ROUNDS_PER_BLOCK = 8


class ChainState(NamedTuple):
    """The values that differ between chains."""

    key_data: UInt32[Any, " 2"]
    state: MethodState


class SharedInputs(NamedTuple):
    """The values that all chains share."""

    counter: Int32[Any, ""]  # the attempt index to initialize, or the round count to stop at
    radii: Float32[Any, " n"]
    lengths: Float32[Any, " d"]


class RoundPrograms(NamedTuple):
    """The two programs of a method. Both take `SharedInputs`.

    Attributes:
        initialize: Takes key data, and has a `MethodState` with uniform positions as its result.
        advance: Runs rounds on a `ChainState`, until it is finished, stalled or at the round limit.
    """

    initialize: BatchedProgram
    advance: BatchedProgram


@cache_programs
def compile_round_programs(
    method: str,
    n: int,
    has_large_particles: bool,
    boundary: Boundary,
    is_x64: bool,
    hardware: Hardware,
    per_device: int,
) -> RoundPrograms:
    """Compile `method`, "rsa" or "compress". `is_x64` serves only as part of the cache key."""

    def initialize_chain(key_data: Array, shared: SharedInputs) -> tuple[Array, MethodState]:
        key = jax.random.fold_in(_derive_key(key_data, _POSITION_STREAM), shared.counter)
        metric = Metric.from_lengths(shared.lengths, boundary)
        grid = draw_uniform_positions(key, metric.pad_radii(shared.radii), metric, boundary)
        if method == "rsa":
            return key_data, rsa.init_deposition(grid)
        return key_data, compress.init_compression(grid)

    def advance_chain(chain: ChainState, shared: SharedInputs) -> tuple[ChainState, None]:
        def run_round(state: MethodState) -> MethodState:
            if method == "rsa":
                key = _derive_key(chain.key_data, _DEPOSITION_STREAM)
                return rsa.run_deposition_round(key, state, shared.radii, shared.lengths, boundary)
            return compress.run_compression_round(
                state, shared.radii, shared.lengths, boundary, has_large_particles
            )

        def should_continue(state: MethodState) -> Array:
            return ~(state.is_finished | state.is_stalled) & (state.rounds < shared.counter)

        def run_masked_round(_: Array, state: MethodState) -> MethodState:
            select = functools.partial(jnp.where, should_continue(state))
            return jax.tree.map(select, run_round(state), state)

        def run_block(state: MethodState) -> MethodState:
            return lax.fori_loop(0, _ROUNDS_PER_BLOCK, run_masked_round, state)

        body = run_round if hardware.is_cpu_program else run_block
        return chain._replace(state=lax.while_loop(should_continue, body, chain.state)), None

    shared = SharedInputs(
        counter=jax.ShapeDtypeStruct((), jnp.int32),
        radii=jax.ShapeDtypeStruct((n,), jnp.float32),
        lengths=jax.ShapeDtypeStruct((boundary.dim,), jnp.float32),
    )
    chain = ChainState(*jax.eval_shape(initialize_chain, KEY_DATA, shared))
    return RoundPrograms(
        initialize=compile_batched(initialize_chain, KEY_DATA, shared, hardware, per_device),
        advance=compile_batched(advance_chain, chain, shared, hardware, per_device),
    )


def _derive_key(key_data: UInt32[Array, " 2"], stream: int) -> PRNGKeyArray:
    # `jax.random.split` would depend on `jax_threefry_partitionable`.
    return jax.random.fold_in(wrap_key_data(key_data), stream)
