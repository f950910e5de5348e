"""A failure as a folder that anyone can run again: writing it, its script, and replaying it."""
