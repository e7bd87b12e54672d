"""The kernels of the backward pass and the optimiser. None adds with atomics, so every sum has a fixed order."""
