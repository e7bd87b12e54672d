"""Latent attention in the absorbed form, where the key and value projections act on the queries and the results.

A layer runs `compress`, `absorb`, `latent_attention` and `head_values`, in that order. Its cache is [pages 64 rank+r]:
each token has a normed latent of `rank` columns, and then the r rotary dimensions of its key, after RoPE.

Training runs all four as `attend_to_latents`, whose backward pass takes the expanded form.

`weight` has, for each of this rank's heads, the rows of its key projection and then those of its value projection.
RoPE's result has the first element of every pair, and then the second of every pair, even if its input is
`interleaved`. `extents`, `pages` and `slots` mean what they do for ordinary attention.
"""
