"""The recall and speed of the recommender."""
