"""The logprobs of given tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive_number
from samesum.core.model.shards import Shard
from samesum.core.numerics.constants import MAX_VOCABULARY
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.ops.checked.dense import require_shape


def whole_numbers(name: str, values: Tensor | Sequence[int], device: torch.device, rows: int | None = None) -> Tensor:
    """Return a user's tokens or positions as int64 [rows] on `device`, or raise `InputError`."""
    try:
        x = torch.as_tensor(values, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} are a {type(values).__name__} that is no tensor; give whole numbers") from None
    is_whole = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool) or not x.numel()
    if not is_whole or x.dim() != 1 or (rows is not None and x.shape[0] != rows):
        raise InputError(f"{name} are {describe(x)}; give integers [{'tokens' if rows is None else rows}]")
    return x.long().contiguous()


def logprobs(hidden: Tensor, head: Tensor, targets: Tensor | Sequence[int], *, temperature: float = 1.0) -> Tensor:
    """Return float32 [T]: each target's logprob under softmax(hidden @ head.T / temperature).

    `hidden` is [T, D], `head` is [V, D] and `targets` is [T]. Raises `InputError` for a target outside the vocabulary.
    """
    if hidden.dim() != 2 or head.dim() != 2 or not 0 < head.shape[0] <= MAX_VOCABULARY:
        raise InputError(
            f"hidden is {describe(hidden)} and the head {describe(head)}; "
            f"give [T, D] and [V, D], with V from 1 to {MAX_VOCABULARY}"
        )
    require_shape("the head", head, (head.shape[0], hidden.shape[1]), hidden)
    tokens = whole_numbers("the targets", targets, hidden.device, hidden.shape[0])
    vocabulary = int(head.shape[0])
    results = ops.head_logprobs(
        hidden,
        head,
        targets=ops.in_range(tokens, stop=vocabulary, name="the targets", group=""),
        temperature=require_positive_number("the temperature", temperature),
        scale=1.0,
        cap=None,
        borders=Shard().vocabulary_cuts(vocabulary).borders,
        vocabulary=vocabulary,
        invariant=True,
        group="",
    )
    return results[0]
