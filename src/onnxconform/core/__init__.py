"""Targets, verdicts, errors and the comparison of arrays."""
