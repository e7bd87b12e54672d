"""The gated delta layer between its projections. `torch_backend.delta` has the shapes, and docs/numerics.md the rules.

Over a cache, a layer runs `delta_convolution`, `delta_rule` and `gated_norm`. `delta_attention` runs the same three on
whole sequences, and has a backward pass. The ops learn a rank's heads from the arguments of `heads_of`.
"""
