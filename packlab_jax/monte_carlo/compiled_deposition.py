"""The compiled program that runs one chunk of random sequential addition.

The spheres occupy a table with a fixed number of slots. One round makes one attempt per slot.
Small arguments and results are packed into shared arrays, to reduce the fixed cost of a call.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.initializers import rsa
from packlab_jax.runtime.devices import compile_for_cpu
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE, check_memory_fits
from packlab_jax.runtime.program_cache import cache_programs
from packlab_jax.xla.random import wrap_key_data

_MIN_ATTEMPTS_PER_CHUNK = 2**12  # amortizes the fixed cost of a call


def compute_min_rounds(slot_count: int) -> int:
    """Compute the smallest round limit of a chunk. Without retries, every chunk uses this limit."""
    return max(_MIN_ATTEMPTS_PER_CHUNK // slot_count, 1)


@cache_programs
def compile_deposition(
    slot_count: int, boundary: Boundary, should_retry_radius: bool
) -> jax.stages.Compiled:
    """Compile `deposit_chunk` below, for the CPU."""

    def deposit_chunk(
        control: UInt32[Array, " 5"],
        grid: UInt32[Array, "d slots"],
        radii: Float32[Array, " slots"],
        attempt_radii: Float32[Array, "rounds slots"] | None,
        geometry: Float32[Array, " d+1"],
    ) -> tuple[UInt32[Array, "d+1 slots"], Int32[Array, " 2"]]:
        """Add spheres until the target count or the round limit is reached.

        Args:
            control: Two key words, the current and the target sphere count, and the round limit.
            grid: The centers in grid units. The existing spheres come first.
            radii: The existing radii and then, with retries, those to insert. NaN never fits.
            attempt_radii: One radius per attempt, or None with retries.
            geometry: The box lengths, and then the extra gap to each wall.

        Returns:
            The new grid, with an extra row for the index of the attempt that filled each slot;
            and the final sphere count with the number of rounds that ran.
        """
        sphere_count, target_count, max_rounds = control[2:].astype(jnp.int32)
        start = rsa.init_deposition(grid)._replace(placed=sphere_count)
        key = wrap_key_data(control[:2])
        lengths = geometry[:-1]
        wall_gap = geometry[-1]
        final, attempt_indices = rsa.deposit_in_draw_order(
            key, start, radii, attempt_radii, target_count, max_rounds, lengths, wall_gap, boundary
        )
        table = jnp.vstack([final.grid, attempt_indices.view(jnp.uint32)])
        return table, jnp.stack([final.placed, final.rounds])

    hint = f"deposit fewer than {slot_count // 2:,} spheres"
    check_memory_fits({hint: 3 * SCRATCH_BYTES_PER_PARTICLE * slot_count})
    attempt_shape = (compute_min_rounds(slot_count), slot_count)
    return compile_for_cpu(
        deposit_chunk,
        jax.ShapeDtypeStruct((5,), np.uint32),
        jax.ShapeDtypeStruct((boundary.dim, slot_count), np.uint32),
        jax.ShapeDtypeStruct((slot_count,), np.float32),
        None if should_retry_radius else jax.ShapeDtypeStruct(attempt_shape, np.float32),
        jax.ShapeDtypeStruct((boundary.dim + 1,), np.float32),
    )
