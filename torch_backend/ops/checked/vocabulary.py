"""The logprobs of given tokens, and the entropy in their places."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive_number
from samesum.core.model.attention_arguments import checked_lengths
from samesum.core.model.shards import Shard
from samesum.core.numerics.constants import MAX_VOCABULARY
from samesum.core.settings.filters import Filters, checked_entropy, checked_filters, require_inputs
from samesum.core.training.packs import Sharing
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


def logprobs_and_entropies(
    hidden: Tensor,
    head: Tensor,
    *,
    filters: Filters,
    inputs: Tensor | None,
    lengths: Sequence[int] | None,
    entropy: bool,
    sharing: Sharing | None = None,
    **arguments: Any,
) -> Any:
    """Return the logprobs, or with `entropy` a pair of them and the entropies.

    `arguments` are those of `ops.head_logprobs`. `inputs` are checked tokens, or None if there is no penalty.
    """
    entropy = checked_entropy(entropy)
    logprobs, entropies, _ = ops.head_logprobs(
        hidden,
        head,
        inputs=inputs,
        lengths=[] if inputs is None else checked_lengths(lengths, hidden.shape[0]),
        starts=[] if sharing is None else list(sharing.starts),
        fork_rows=[] if sharing is None else sharing.fork_rows.tolist(),
        top_k=min(filters.top_k, MAX_VOCABULARY),
        top_p=filters.top_p,
        min_p=filters.min_p,
        repetition_penalty=filters.repetition_penalty,
        entropy=entropy,
        **arguments,
    )
    return (logprobs, entropies) if entropy else logprobs


def logprobs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor | Sequence[int],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    inputs: Tensor | Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    entropy: bool = False,
) -> Any:
    """Return float32 [T]: each target's logprob under softmax(hidden @ head.T / temperature).

    `hidden` is [T, D], `head` is [V, D] and `targets` is [T]. Raises `InputError` for a target outside the vocabulary.

    `top_k`, `top_p`, `min_p` and `repetition_penalty` act as in sampling, but never drop the target. The penalty needs
    `inputs` [T], the token that each row reads, and applies to those of the row's sequence so far. The rows are one
    sequence, or sequences of these `lengths`. With `entropy` the result is a pair: the logprobs, and the entropies [T]
    at the temperature, which none of the other four changes.
    """
    filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
    if hidden.dim() != 2 or head.dim() != 2 or not 0 < head.shape[0] <= MAX_VOCABULARY:
        raise InputError(
            f"hidden is {describe(hidden)} and the head {describe(head)}; "
            f"give [T, D] and [V, D], with V from 1 to {MAX_VOCABULARY}"
        )
    require_shape("the head", head, (head.shape[0], hidden.shape[1]), hidden)
    vocabulary = int(head.shape[0])

    def checked_tokens(name: str, tokens: Tensor | Sequence[int]) -> Tensor:
        tokens = whole_numbers(name, tokens, hidden.device, hidden.shape[0])
        return ops.in_range(tokens, stop=vocabulary, name=name, group="")

    return logprobs_and_entropies(
        hidden,
        head,
        targets=checked_tokens("the targets", targets),
        filters=filters,
        inputs=checked_tokens("the inputs", require_inputs(inputs)) if filters.penalises else None,
        lengths=lengths,
        entropy=entropy,
        temperature=require_positive_number("the temperature", temperature),
        scale=1.0,
        cap=None,
        borders=Shard().vocabulary_cuts(vocabulary).borders,
        vocabulary=vocabulary,
        invariant=True,
        group="",
    )
