"""Neighbor searches that cannot overflow, and the sums and histograms built on them."""
