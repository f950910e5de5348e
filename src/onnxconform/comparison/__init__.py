"""Judging what a model gave for one input, and what all the judgements together show."""
