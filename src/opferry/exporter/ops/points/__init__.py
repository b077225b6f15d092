"""Sampling and neighbour search on point clouds, for the packages in ``integrations``."""
