"""The public functions: keywords in, a case and a run policy out."""
