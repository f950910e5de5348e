"""The way of one check: eager, export, passes, contract, backend, comparison, diagnosis."""
