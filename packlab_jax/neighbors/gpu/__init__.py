"""Neighbor searches inside GPU kernels."""
