"""Raw IDs for generated input."""

# Multiplying by an odd number scatters IDs over all 64 bits and keeps them distinct.
SCATTER = 0x2545F4914F6CDD1D
