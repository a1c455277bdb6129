"""Fills the skeletons of matrix products, in include/gemm."""
