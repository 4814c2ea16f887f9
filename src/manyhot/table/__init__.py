"""IDs to rows: the growing table, its entry rules and its eviction."""
