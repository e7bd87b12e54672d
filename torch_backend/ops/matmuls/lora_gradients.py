"""The part of a matmul's backward pass that belongs to an adapter. docs/numerics.md has the order of each sum.

It is made of the forward pass's ops: dh is `lora_shrink` of the gradient with B^T, and the gradient of x continues its
chains over dh A as the product did over h B^T.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.gradients import Gradients, Wanted, refusal
from samesum.torch_backend.ops.matmuls.gradients import transposed, weight_gradient
from samesum.torch_backend.ops.matmuls.lora_shrink import lora_shrink
from samesum.torch_backend.ops.matmuls.products import flat_rows

# The arguments that only the backward pass reads. `lora_group` names the ranks that have the other leaves of K.
LORA_BACKWARD_ARGUMENTS = 'Tensor? lora_a=None, Tensor? lora_scales=None, str lora_group=""'


class SavedLora(NamedTuple):
    """A matmul's `lora_` arguments, as its backward pass reads them. Without an adapter the tensors are None."""

    h: Any
    b: Any
    slots: Tensor | None
    cuts: Sequence[int]
    a: Any
    scales: Any
    group: str


def unsaved_input(arguments: Mapping[str, Any]) -> list[str]:
    """Name x unless the weight or A is trained, as only their gradients read it."""
    factors = [arguments.get("weight"), *arguments.get("weights", ()), arguments.get("lora_a")]
    return [] if any(factor is not None and factor.requires_grad for factor in factors) else ["x"]


def _experts(bounds: Tensor | None) -> int:
    return 1 if bounds is None else len(bounds) - 1


def h_gradient(
    grad: Tensor, lora: SavedLora, cuts: Sequence[int] | None = None, leaves: int = 1, bounds: Tensor | None = None
) -> Tensor | None:
    """Return dh [... leaves*P*R] for the product's gradient [... N], or None if there is no adapter.

    `cuts` and `leaves` are those of `input_gradient`. Without `cuts`, each projection is one leaf.
    """
    if lora.h is None:
        return None
    if lora.slots is not None or lora.a is None:
        raise refusal("matmul whose rows choose among adapters")
    b_transposed = transposed([lora.b[0]], groups=_experts(bounds), dtype=grad.dtype)
    by_projection = lora_shrink(grad, b_transposed[None], lora.scales, None, cuts or lora.cuts, bounds)
    by_leaf = by_projection.unflatten(-1, (len(lora.cuts) - 1, leaves, lora.b.shape[2])).transpose(-3, -2)
    return by_leaf.flatten(-3).contiguous()


def input_term(grad_h: Tensor | None, lora: SavedLora, bounds: Tensor | None = None) -> dict[str, Any]:
    """Return the `lora_` keywords with which the matmul for the gradient of x goes on over dh A."""
    if grad_h is None:
        return {}
    a_transposed = transposed([lora.a[0]], groups=_experts(bounds), dtype=grad_h.dtype)
    return {"lora_h": grad_h, "lora_b": a_transposed[None], "lora_cuts": [0, lora.a.shape[2]]}


def _sum_of_leaves(by_leaf: Tensor, group: str) -> Tensor:
    """Add fp32 terms [leaves ...] pairwise, and go on over the ranks of `group`."""
    while by_leaf.shape[0] > 1:  # The number of leaves is a power of two.
        left, right = by_leaf.unflatten(0, (-1, 2)).unbind(1)
        by_leaf = left + right
    return finish_wide_sum(by_leaf[0], group)


def _a_gradient(grad_h: Tensor, x: Tensor, lora: SavedLora, group: str, bounds: Tensor | None) -> Tensor:
    """Return dA in fp32. Each leaf of the outputs has a term, and `group` has the ranks with the other leaves."""
    terms = weight_gradient(flat_rows(grad_h), flat_rows(x), bounds=bounds, dtype=torch.float32)
    return _sum_of_leaves(terms.unflatten(0, (-1, lora.a.shape[1])), group)


def _b_gradient(grad: Tensor, lora: SavedLora, bounds: Tensor | None) -> Tensor:
    """Return dB in fp32. Each leaf of K has a term.

    One product takes every output with every projection's h, which reads the gradient once and copies none of it.
    Each output then keeps its own projection's columns.
    """
    rank = lora.b.shape[2]
    projections = len(lora.cuts) - 1
    leaves = lora.h.shape[-1] // (projections * rank)
    products = weight_gradient(flat_rows(grad), flat_rows(lora.h), bounds=bounds, dtype=torch.float32)
    products = products.view(_experts(bounds), grad.shape[-1], leaves, projections, rank)
    by_projection = [products[:, start:stop, :, index] for index, (start, stop) in enumerate(pairwise(lora.cuts))]
    by_output = torch.cat(by_projection, dim=1) if projections > 1 else by_projection[0]
    return _sum_of_leaves(by_output.flatten(0, 1).movedim(1, 0), lora.group)


def adapter_gradients(
    grad: Tensor,
    grad_h: Tensor | None,
    x: Tensor | None,
    lora: SavedLora,
    wanted: Wanted,
    *,
    output_group: str = "",
    bounds: Tensor | None = None,
) -> Gradients:
    """Return those that are wanted of the gradients of A and B. `grad_h` is the result of `h_gradient`."""
    gradients = {}
    if "lora_a" in wanted:
        assert grad_h is not None and x is not None
        gradients["lora_a"] = _a_gradient(grad_h, x, lora, output_group, bounds)[None].to(wanted["lora_a"])
    if "lora_b" in wanted:
        gradients["lora_b"] = _b_gradient(grad, lora, bounds)[None].to(wanted["lora_b"])
    return gradients
