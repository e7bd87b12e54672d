"""The sampling weights that are kept, summed by tile. A draw then needs the weights of one tile alone."""

from functools import partial

from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary import sampling_weights
from samesum.torch_backend.ops.vocabulary.softmax_terms import in_few_rows

TILE = 2048


def _of_rows(logits: Tensor, best: Tensor, scales: Tensor, lightest: Tensor, tile: int) -> Tensor:
    weights = sampling_weights.on_cpu(logits, best, scales)
    kept = pad(weights.masked_fill_(weights < lightest[:, None], 0), (0, -logits.shape[1] % tile))
    return kept.view(len(kept), kept.shape[1] // tile, tile).sum(2)


def on_cpu(logits: Tensor, best: Tensor, scales: Tensor, lightest: Tensor, tile: int) -> Tensor:
    return in_few_rows(partial(_of_rows, tile=tile), logits, best, scales, lightest)


# As for `sampling_weights`, int64 [T], and a power of two -> int64 [T ceil(V / tile)], of those at least `lightest`
kept_sums = define(
    "kept_sums(Tensor logits, Tensor best, Tensor scales, Tensor lightest, int tile) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "kept_sums"),
    fake=lambda logits, best, _, __, tile: best.new_empty((logits.shape[0], ceil_div(logits.shape[1], tile))),
)


def total_weight(logits: Tensor, best: Tensor, scales: Tensor) -> Tensor:
    return kept_sums(logits, best, scales, best.new_zeros(len(best)), TILE).sum(1)
