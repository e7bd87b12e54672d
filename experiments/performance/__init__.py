"""Studies of how fast kernels, steps and whole jobs run."""
