"""Trace branches and loops into regions, and merge what they leave."""
