"""The kernels of the backward pass. None adds with atomics."""
