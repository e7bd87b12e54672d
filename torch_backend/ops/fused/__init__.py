"""Collectives joined with a matmul or a norm.

On symmetric memory each runs our kernels, on chunks that fit the workspace. On the other transports it is the ops that
it stands for, one after the other. The bits are the same.
"""
