"""The options of a check: as keywords, as flags, and as the parts that they stand for."""
