"""Threefry-2x32-20 (Salmon et al. 2011), written out so that it vectorizes on a CPU.

This is JAX's own generator. But `jax.random.bits` returns only half of each block's bits, and on a
CPU it leaves the rounds in a loop.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Key, PRNGKeyArray, UInt32

from packlab_jax.xla.scalar_loops import map_chains_sequentially

_KEY_IMPLEMENTATION = "threefry2x32"

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))  # in bits, for alternate groups of four rounds
_GROUP_COUNT = 5
_KEY_PARITY = 0x1BD11BDA


def wrap_key_data(key_data: UInt32[Array, "*stack 2"]) -> Key[Array, "*stack"]:
    """A Threefry key with these two words, whatever JAX's default generator is."""
    return jax.random.wrap_key_data(key_data, impl=_KEY_IMPLEMENTATION)


def get_key_words(key: PRNGKeyArray) -> UInt32[Array, " 2"]:
    """The two words of a Threefry key. A key of another generator is first hashed into one."""
    words = jax.random.key_data(key)
    if words.shape != (2,):  # that generator's own bits may vary with the batch and the platform
        root = jax.random.key(0, impl=_KEY_IMPLEMENTATION)
        words = jax.random.key_data(functools.reduce(jax.random.fold_in, words, root))
    return words


def draw_random_words(
    key: PRNGKeyArray, count: int
) -> tuple[UInt32[Array, " count"], UInt32[Array, " count"]]:
    """Both words of the Threefry blocks of the counters (0, 0) ... (0, `count` - 1)."""
    return lax.platform_dependent(
        get_key_words(key),
        cpu=functools.partial(_hash_range_on_cpu, count=count),
        default=functools.partial(_hash_range, count=count),
    )


def draw_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """What `jax.random.bits` gives by default, whatever `jax_threefry_partitionable` is."""
    low, high = draw_random_words(key, math.prod(shape))
    return (low ^ high).reshape(shape)


def hash_counter(
    key_words: Sequence[Array] | Array, counter: UInt32[Array, "..."]
) -> tuple[Array, Array]:
    """The two words of the Threefry block of (0, `counter`)."""
    schedule = (key_words[0], key_words[1], key_words[0] ^ key_words[1] ^ _KEY_PARITY)
    low = schedule[0]
    high = counter + schedule[1]
    for group in range(1, _GROUP_COUNT + 1):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            low = low + high
            high = ((high << rotation) | (high >> (32 - rotation))) ^ low
        low = low + schedule[group % 3]
        high = high + (schedule[(group + 1) % 3] + group)
    return low, high


def _hash_range(key_words: UInt32[Array, " 2"], count: int) -> tuple[Array, Array]:
    return hash_counter(key_words, jnp.arange(count, dtype=jnp.uint32))


def _hash_range_on_cpu(key_words: UInt32[Array, " 2"], count: int) -> tuple[Array, Array]:
    """`_hash_range`, with each pair of words stored as one complex number.

    A CPU fusion has one output, so XLA would otherwise repeat the rounds for each use of a word.
    """

    def hash_into_complex(key_words: Array) -> Array:
        low, high = _hash_range(key_words, count)
        return lax.complex(low.view(jnp.float32), high.view(jnp.float32))

    pairs = lax.optimization_barrier(map_chains_sequentially(hash_into_complex)(key_words))
    return pairs.real.view(jnp.uint32), pairs.imag.view(jnp.uint32)
