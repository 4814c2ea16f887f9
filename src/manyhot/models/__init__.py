"""The kinds of model, their losses and metrics, and the folder that they are saved in."""
