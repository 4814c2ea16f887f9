"""Faults that the user can mend. The command line prints each as one line."""


class InputError(ValueError):
    """A file or an option cannot be used as given."""


class CheckpointError(ValueError):
    """A saved model cannot be read, or cannot be written where asked."""
