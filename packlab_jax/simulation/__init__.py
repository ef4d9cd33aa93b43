"""The calls that run jobs on the host: checks, chunks, workers and progress."""
