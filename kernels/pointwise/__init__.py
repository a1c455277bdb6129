"""Kernels in which threads work alone."""
