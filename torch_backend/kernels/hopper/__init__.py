"""Warp-specialised kernels in Gluon, for sm_90 alone. Each has the bits of the Triton kernel that it stands in for.

Start with `ring`, which explains the producer and the consumers that all of them are made of.
"""
