"""Fills the skeletons of attention, in include/attention."""
