"""Kernels that talk to other ranks through symmetric memory."""
