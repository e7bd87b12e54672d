"""The main job: runs the PyTorch path in each schedule and compares it with JAX."""
