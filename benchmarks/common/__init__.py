"""What the scripts of several subjects share."""
