"""From cells to features: each column's role, and the IDs that it gives."""
