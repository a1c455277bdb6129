"""Accesses that a tensor map can describe."""
