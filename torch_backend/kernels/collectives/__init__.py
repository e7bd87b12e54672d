"""Kernels that talk to other ranks through symmetric memory.

`workspace` describes that memory, and defines a stage, an epoch and a twin.
"""
