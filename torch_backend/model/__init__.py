"""The tensor-parallel transformer."""
