"""The kernels of multi-head latent attention, in the absorbed form. `ops.latent` describes the cache and the weight.

`rank` is the width of a token's latent, and `r` the number of rotary dimensions that follow it in the cache.
"""
