"""Latent attention in the absorbed form. A layer's cache is [pages 64 rank+r]: the normed latent, and the turned part.

`weight` has, for each of this rank's heads, the rows of its key projection and then those of its value projection.
RoPE gives the first of every pair, and then the second. The other arguments are as in `cache`.
"""
