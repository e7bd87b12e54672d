"""Sums the kept sampling weights in each tile of the vocabulary, so that a draw needs the weights of one tile alone."""

from functools import partial

from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary import sampling_weights
from samesum.torch_backend.ops.vocabulary.softmax_terms import in_few_rows

TILE = 2048  # tokens of the vocabulary


def _sums_of_rows(logits: Tensor, best: Tensor, scales: Tensor, lightest: Tensor, tile: int) -> Tensor:
    weights = sampling_weights.on_cpu(logits, best, scales)
    weights.masked_fill_(weights < lightest[:, None], 0)
    padded = pad(weights, (0, -logits.shape[1] % tile))
    return padded.view(len(padded), padded.shape[1] // tile, tile).sum(2)


def on_cpu(logits: Tensor, best: Tensor, scales: Tensor, lightest: Tensor, tile: int) -> Tensor:
    """Compute `kept_sums`, a few rows at a time."""
    return in_few_rows(partial(_sums_of_rows, tile=tile), logits, best, scales, lightest)


def _fake(logits: Tensor, best: Tensor, scales: Tensor, lightest: Tensor, tile: int) -> Tensor:
    return best.new_empty((logits.shape[0], ceil_div(logits.shape[1], tile)))


# Sums the `sampling_weights` of each `tile` columns: fp32 [T V] -> int64 [T ceil(V / tile)]. It leaves out the weights
# that are below their row's entry in `lightest`, int64 [T]. `tile` is a power of two.
kept_sums = define(
    "kept_sums(Tensor logits, Tensor best, Tensor scales, Tensor lightest, int tile) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "kept_sums"),
    fake=_fake,
)


def total_weight(logits: Tensor, best: Tensor, scales: Tensor) -> Tensor:
    """Return the sum of all of each row's `sampling_weights`, as int64 [T]."""
    return kept_sums(logits, best=best, scales=scales, lightest=best.new_zeros(len(best)), tile=TILE).sum(1)
