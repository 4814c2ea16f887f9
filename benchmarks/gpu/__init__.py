"""Tables and operators on one GPU."""
