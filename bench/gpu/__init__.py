"""Checking and timing on a GPU."""
