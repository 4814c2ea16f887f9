"""What a training notices about its columns, for the summary to point out."""
