"""A spec's blocks as Flax NNX modules.

Without a mesh the weights stay whole. Tensor parallelism then shows only where it touches the bits: in where a
row-parallel K is cut, and in the order in which the parts meet. On a mesh the same modules hold a device's leaves, and
`Pass.group` moves what the devices exchange.
"""
