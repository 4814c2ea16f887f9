"""Saved state: safetensors files and a JSON manifest, in a folder."""
