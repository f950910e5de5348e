"""What a run could change: the model, what it shares, and the process."""
