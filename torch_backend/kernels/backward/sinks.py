# mypy: disable-error-code="no-untyped-def"
"""Each token's term of the gradient of attention's sinks, as `ops.sink_terms` defines it."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div, dtype_name, next_power_of_two
from samesum.core.numerics.versions import softmax_power
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, log, pairwise_sum
from samesum.torch_backend.kernels.online_softmax import raw_weights

ROWS = 64  # the pairs of a token and a head that a program takes


@triton.jit(do_not_specialize=["pairs", "heads"])
def _sink_terms(
    grads,
    results,
    softmax_stats,
    sinks,
    out,
    pairs,
    heads,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    POWER: tl.constexpr,
):
    """Store the sink's fp32 weight times minus the pairwise sum of grad * result, for `ROWS` pairs."""
    chaining.follow_and_lead()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    exists = rows < pairs
    grad = tl.load(grads + rows * SIZE + columns, exists & (columns < SIZE), other=0).to(tl.float32)
    result = tl.load(results + rows * SIZE + columns, exists & (columns < SIZE), other=0).to(tl.float32)
    top = tl.load(softmax_stats + 2 * rows, exists, other=0.0)
    total = tl.load(softmax_stats + 2 * rows + 1, exists, other=1.0)
    sink = tl.load(sinks + rows % heads, exists, other=0).to(tl.float32)
    scale = tl.full((ROWS, 1), LOG2_E, tl.float32)
    weight = raw_weights(sink, scale, top + log(total) * LOG2_E, POWER)
    tl.store(out + rows, weight * (pairwise_sum(grad * result) * -1.0), exists)


def sink_terms(
    grad: torch.Tensor, results: torch.Tensor, softmax_stats: torch.Tensor, sinks: torch.Tensor, version: int
) -> torch.Tensor:
    """Return fp32 [T heads], each token's term of the gradient of the `sinks` [heads].

    Args:
        grad: [T heads d], the gradient of `results`.
        results: [T heads d], from the forward pass.
        softmax_stats: fp32 [T heads 2], each row's largest score and sum of weights, both with its sink.
        sinks: [heads].
        version: The bits version.
    """
    tokens, heads, head_size = grad.shape
    out = softmax_stats.new_empty((tokens, heads))
    launcher.run(
        _sink_terms,
        (ceil_div(out.numel(), ROWS),),
        grad.contiguous(),
        results.contiguous(),
        softmax_stats,
        sinks.contiguous(),
        out,
        out.numel(),
        heads,
        head_size,
        max(next_power_of_two(head_size), 16),
        ROWS,
        softmax_power(dtype_name(grad.dtype), version),
        num_warps=8,
        **chaining.early(),
    )
    return out
