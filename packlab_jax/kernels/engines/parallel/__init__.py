"""The "parallel" engine: decide all moves of a sweep at once, with array operations.

Move i is blocked by the old position of a later sphere, and by the old or the new position of an
earlier sphere, according to the outcome of that sphere's move. So each decision depends only on
earlier ones, and the decisions have one consistent solution: that of the serial sweep. Iteration
reaches it in as many rounds as the longest sequence of dependent moves.
"""
