"""Vectors for Numba kernels."""
