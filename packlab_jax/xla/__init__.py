"""Workarounds for the compiler: fast scalar loops, batching rules and reproducible arithmetic."""
