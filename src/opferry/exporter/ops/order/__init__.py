"""Sorting, searching, selecting and scanning along an axis."""
