"""`State`: its validation, updates, conversion and pair sums."""
