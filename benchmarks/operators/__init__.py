"""Sparse operators and fused expressions, on the CPU."""
