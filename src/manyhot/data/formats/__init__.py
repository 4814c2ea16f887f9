"""Input formats. Each reads bytes into blocks of text cells."""
