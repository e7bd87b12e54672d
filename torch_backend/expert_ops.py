"""The local ops of a mixture of experts. No count reaches the host: buffers have room for the worst routing.

`routes` is int32 [T 2k]: a token's k experts in ascending id, or -1 for none, and then the bits of their fp32 weights.
A rank sorts the (token, expert) pairs of its own experts by expert. `places` [T k] has each pair's sorted row, or -1,
and `bounds` has each expert's first row, and the end.
"""

import torch

from samesum.torch_backend.cpu import experts
from samesum.torch_backend.library import define, triton_form

# fp32 [T E] -> routes. A row where `real` is 0 goes to no expert.
route = define(
    "route(Tensor logits, Tensor real, int chosen, bool normalised, float scale) -> Tensor",
    cpu=experts.route,
    cuda=triton_form("experts", "route"),
    fake=lambda logits, _, chosen, *__: logits.new_empty((logits.shape[0], 2 * chosen), dtype=torch.int32),
)
# -> places and bounds, for the `count` experts from `first` on. With none, `bounds` has one that is empty.
sort_pairs = define(
    "sort_pairs(Tensor routes, int first, int count) -> (Tensor, Tensor)",
    cpu=experts.sort_pairs,
    cuda=triton_form("experts", "sort_pairs"),
    fake=lambda routes, _, count: (
        routes.new_empty((routes.shape[0], routes.shape[1] // 2)),
        routes.new_empty(max(count, 1) + 1),
    ),
)
# [T W] -> the sorted rows [T*most W], where a token has at most `most` pairs here
spread = define(
    "spread(Tensor x, Tensor places, int most) -> Tensor",
    cpu=experts.spread,
    cuda=triton_form("experts", "spread"),
    fake=lambda x, _, most: x.new_empty((x.shape[0] * most, x.shape[1])),
)
# Sorted rows [P K], the experts' weights one below the other [E*N K] -> [P N]. With `scales`, as `scaled_linear`.
grouped_linear = define(
    "grouped_linear(Tensor x, Tensor bounds, Tensor weight, Tensor? scales, ScalarType dtype) -> Tensor",
    cpu=experts.grouped_linear,
    cuda=triton_form("grouped_matmul", "grouped_linear"),
    fake=lambda x, bounds, weight, _, dtype: x.new_empty((x.shape[0], len(weight) // (len(bounds) - 1)), dtype=dtype),
)
# [P D] -> partial [T D], over the leaves between these `borders` of expert ids
sum_experts = define(
    "sum_experts(Tensor outputs, Tensor places, Tensor routes, int[] borders) -> Tensor",
    cpu=experts.sum_experts,
    cuda=triton_form("experts", "sum_experts"),
    fake=lambda outputs, places, *_: outputs.new_empty((places.shape[0], outputs.shape[1])),
)
