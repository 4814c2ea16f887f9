"""The speed and memory of `manyhot train`."""
