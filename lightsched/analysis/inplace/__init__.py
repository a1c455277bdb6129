"""Writes to a part of a buffer."""
