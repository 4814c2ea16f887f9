"""From a rule written on whole arrays to the source of one kernel."""
