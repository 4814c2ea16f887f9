"""The compiled part of reading: splitting text, and hashing cells to features."""
