"""Bring what earlier format versions saved into the present one, as it is read."""
