"""Fills the skeletons of reductions, scans and sorts, in include/reduce."""
