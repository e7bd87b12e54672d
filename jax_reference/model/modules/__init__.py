"""A spec's blocks as Flax NNX modules.

The weights stay whole. Tensor parallelism shows only where it touches the bits: in where a row-parallel K is cut,
and in the order in which the parts meet.
"""
