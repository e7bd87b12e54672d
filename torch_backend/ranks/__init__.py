"""Starting ranks, and getting functions to them and results back."""
