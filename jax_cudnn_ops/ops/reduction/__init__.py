"""Sums, means and other reductions."""
