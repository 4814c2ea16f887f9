"""Using a trained model: predictions for files and requests, and exports."""
