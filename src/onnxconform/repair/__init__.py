"""`fix`: the remedies for a failing export, and the search over them."""
