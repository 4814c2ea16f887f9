"""The models' loss and calibration on later or held-out rows."""
