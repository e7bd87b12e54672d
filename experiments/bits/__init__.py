"""Studies of what changes a model's bits, and of how far its results then move."""
