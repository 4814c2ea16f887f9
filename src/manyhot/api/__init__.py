"""Training and scoring: the one path that the commands call."""
