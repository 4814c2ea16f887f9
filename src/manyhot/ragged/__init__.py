"""Rows of uneven length, and their conversions."""

from manyhot.ragged.core import Ragged

__all__ = ["Ragged"]
