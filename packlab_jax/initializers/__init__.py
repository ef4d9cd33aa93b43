"""Algorithms that generate initial configurations without overlaps."""
