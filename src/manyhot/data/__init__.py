"""Files to batches of (field, ID, value)."""
