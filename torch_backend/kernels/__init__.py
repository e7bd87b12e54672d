"""Triton kernels. Each module has an op of the same name in `cpu` and in the JAX reference."""
