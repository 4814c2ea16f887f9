"""Every public feature, on a small and a large input."""
