"""Compiled loops. Callers check arguments; kernels trust them."""
