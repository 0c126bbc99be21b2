"""Numba kernels for the operations that TensorFlow runs slowly on a CPU."""
