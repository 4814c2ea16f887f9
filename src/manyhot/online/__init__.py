"""The linear model, which learns after every example."""
