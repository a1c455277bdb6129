"""The functions that are measured."""
