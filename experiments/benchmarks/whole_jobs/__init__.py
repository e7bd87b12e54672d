"""Whole jobs of inference and of RL, which each engine runs in a process of its own."""
