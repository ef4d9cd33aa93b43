"""Argument checks, fixed-point coordinates, boundaries and the overlap predicate."""
