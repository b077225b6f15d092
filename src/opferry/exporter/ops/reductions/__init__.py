"""Sums, extremes and moments."""
