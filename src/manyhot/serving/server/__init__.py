"""`manyhot serve`: a model behind HTTP."""
