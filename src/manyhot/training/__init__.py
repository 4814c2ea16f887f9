"""Fitting a model to a log, and all its policy: passes, hold-out, order, crosses, resuming."""
