"""Relax functions, read as the one function that their calls make."""
