"""Engines: interchangeable algorithms that decide a sweep of single-particle moves.

Each one has a `compute_acceptance`, and all give the same bits. `all_pairs` is the definition.
"""
