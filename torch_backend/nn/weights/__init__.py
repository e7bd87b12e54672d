"""Brings whole tensors into the parameters of a rank's layers.

`shards` describes which blocks of which whole tensors each parameter holds, and `readers` read such blocks. `loading`
copies them in, for a first load and for an update alike, and `fp8` does what only FP8 layers need.
"""
