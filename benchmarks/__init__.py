"""Benchmarks, in a folder for each subject. `python -m benchmarks` lists them."""
