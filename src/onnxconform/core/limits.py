"""How large and how deeply nested input may be. Each is far above any real use."""

MIB = 1 << 20
LARGEST_TEXT = 64 * MIB
"""A baseline, a list of cases, a `meta.json` or `data.json`, or one line of a results file."""
LARGEST_INDEX = 256 * MIB
LONGEST_MESSAGE = 1 * MIB
"""In characters. With that, a result always fits into a line."""
DEEPEST_NESTING = 100
MOST_ARGUMENTS = 100_000
"""Counting every value in the containers among them."""
MOST_GENERATED = 500_000_000
"""Values in the inputs that `compare` makes up."""
