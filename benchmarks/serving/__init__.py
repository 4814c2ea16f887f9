"""The speed of scoring files and requests."""
