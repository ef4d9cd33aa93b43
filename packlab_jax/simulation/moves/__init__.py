"""The kernel of a run: built-in moves and the caller's own, behind one interface."""
