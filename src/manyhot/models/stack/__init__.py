"""The stack: a linear model with crosses, and a small network that corrects it."""
