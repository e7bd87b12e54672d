"""Copies each token to its sorted rows."""

from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form


def on_cpu(x: Tensor, places: Tensor, most: int) -> Tensor:
    out, ours = x.new_empty((len(x) * most, x.shape[1])).zero_(), places >= 0
    out[places[ours]] = x[ours.nonzero()[:, 0]]
    return out


# [T W] -> the sorted rows [T*most W], where a token has at most `most` pairs here
spread = define(
    "spread(Tensor x, Tensor places, int most) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("routing", "spread"),
    fake=lambda x, _, most: x.new_empty((x.shape[0] * most, x.shape[1])),
)
