"""Embedding tables in PyTorch, on the CPU."""
