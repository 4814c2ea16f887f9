"""The growing table in the host's memory."""
