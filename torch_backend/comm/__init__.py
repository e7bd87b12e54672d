"""A group of ranks, and the transports that move its data."""
