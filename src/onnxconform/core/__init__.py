"""Targets, verdicts, failures, samples and the comparison of arrays."""
