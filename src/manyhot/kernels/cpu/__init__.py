"""Numba kernels on NumPy arrays."""
