"""Logprobs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive_number
from samesum.core.model.shards import Shard
from samesum.core.numerics.constants import MAX_VOCABULARY
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.ops.checked.dense import require_shape


def whole_numbers(name: str, given: Tensor | Sequence[int], device: torch.device, rows: int | None = None) -> Tensor:
    """As int64 [rows] on `device`."""
    try:
        x = torch.as_tensor(given, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} are a {type(given).__name__} that is no tensor; give whole numbers") from None
    whole = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool) or not x.numel()
    if not whole or x.dim() != 1 or (rows is not None and x.shape[0] != rows):
        raise InputError(f"{name} are {describe(x)}; give integers [{'tokens' if rows is None else rows}]")
    return x.long().contiguous()


def logprobs(hidden: Tensor, head: Tensor, targets: Tensor | Sequence[int], *, temperature: float = 1.0) -> Tensor:
    """[T D], [V D], [T] -> float32 [T]: each target's logprob under softmax(hidden @ head.T / temperature)."""
    if hidden.dim() != 2 or head.dim() != 2 or not 0 < head.shape[0] <= MAX_VOCABULARY:
        raise InputError(
            f"hidden is {describe(hidden)} and the head {describe(head)}; "
            f"give [T, D] and [V, D], with V from 1 to {MAX_VOCABULARY}"
        )
    require_shape("the head", head, (head.shape[0], hidden.shape[1]), hidden)
    tokens = whole_numbers("the targets", targets, hidden.device, hidden.shape[0])
    tokens = ops.in_range(tokens, head.shape[0], "the targets", "")
    borders, temperature = (
        Shard().vocabulary_cuts(count := int(head.shape[0])).borders,
        require_positive_number("the temperature", temperature),
    )
    return ops.head_logprobs(hidden, head, tokens, temperature, 1.0, None, borders, count, True, "")[0]
