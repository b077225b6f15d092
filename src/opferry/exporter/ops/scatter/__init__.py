"""Scatters, gathers, segments and sparse products."""
