"""Moves, each a pure function (key, state) -> (state, info) of one chain."""
