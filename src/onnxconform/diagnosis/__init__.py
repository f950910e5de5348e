"""Whose fault a failure is and where it starts, found by experiments on its check."""
