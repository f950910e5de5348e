"""Results files: their records, reading and writing them, and what a resumed run must match."""
