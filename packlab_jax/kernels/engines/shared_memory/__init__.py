"""The "shared_memory" engine: GPU kernels that decide all moves at once, one thread for each.

As in the "parallel" engine, a decision depends only on those of earlier moves. `decisions` finds
the one consistent solution. `fused_sweeps` uses it to run whole sweeps of a chain in shared memory,
and `single_pass` to decide one given set of moves of any size.
"""
