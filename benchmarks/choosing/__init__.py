"""The rewards of `choose`, and the honesty of `eval --chance`."""
