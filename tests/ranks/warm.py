"""Imported by the server that ranks fork from, so that they start with the common kernels."""

from ranks.models import build, train

train(*build(), range(1))
