"""Choose how a new model reads each column, from the column's first real values."""
