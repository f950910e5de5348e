"""Files of known failures: their entries, matching results against them, and recording them."""
