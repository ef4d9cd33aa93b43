"""Advancing chains through one phase of a run, in chunks, on all cores and devices."""
