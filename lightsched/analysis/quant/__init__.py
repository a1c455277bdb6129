"""Weights that are stored as codes of a few bits."""
