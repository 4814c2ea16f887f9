"""Recommend from a log of positives.

Items' neighbours propose candidates, and a small network orders them. A user is only a history, so
new users and fresh histories need no training.
"""
