"""Judging a trained model: metrics on a log, its description, and the report."""
