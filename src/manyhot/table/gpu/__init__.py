"""The growing table in a GPU's memory. Importing any module here imports Triton."""
