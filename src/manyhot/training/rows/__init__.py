"""The rows that training takes from a log: which of them, in what order, and on which rank."""
