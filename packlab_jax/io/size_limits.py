"""Checks of a file's particle count, made before any array of that size is allocated."""

from packlab_jax.runtime.memory import check_memory_fits
from packlab_jax.states.validation import MAX_PARTICLES

MAX_BYTES_PER_PARTICLE = 140  # peak memory while reading, over all formats


def check_claimed_count(particle_count: int, min_row_bytes: int, file_bytes: int) -> None:
    """Raise if a header's `particle_count` exceeds what the file or the memory can hold."""
    if particle_count * min_row_bytes > file_bytes:
        raise ValueError(
            f"the header claims {particle_count:,} particles, which {file_bytes:,} bytes cannot"
            " hold, so the file is truncated or the count is wrong"
        )
    check_particle_count(particle_count)


def check_particle_count(particle_count: int) -> None:
    """Raise if one frame of `particle_count` particles exceeds the limit or the free memory."""
    if particle_count > MAX_PARTICLES:
        raise ValueError(
            f"the frame has {particle_count:,} particles; the limit is {MAX_PARTICLES:,}"
        )
    hint = f"a frame of {particle_count:,} particles is read whole, so free some memory"
    check_memory_fits({hint: MAX_BYTES_PER_PARTICLE * particle_count})
