# mypy: disable-error-code="no-untyped-def"
"""The gradient of RoPE, which rotates the other way, and then of the heads' norms. Each rounds once.

It is in Gluon for its fixed layout. After a head's sum, Triton would have each thread compute the whole head.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.norm import norm_gradients
from samesum.torch_backend.kernels.backward.sums import sum_rows
from samesum.torch_backend.kernels.functions import pairwise_sum

TOKENS = 8  # of a program
TILE_ELEMENTS = 1024  # that it takes of each token


class Job(NamedTuple):
    """Holds the kernel's arguments that each token needs."""

    grads: Any
    qkv: Any
    grad_qkv: Any
    positions: Any
    cosines: Any
    sines: Any
    eps: Any
    tokens: Any
    all_heads: Any  # the queries', the keys' and the values'
    rotated_heads: Any  # the queries' and the keys'


@gluon.constexpr_function
def _layout(columns):
    """Return a layout [heads columns] that keeps each head within a warp."""
    per_thread = max(min(columns, 8), columns // 32)
    return gl.BlockedLayout([1, per_thread], [32 * per_thread // columns, columns // per_thread], [4, 1], [1, 0])


@gluon.jit
def _head_sums(x):
    return gl.convert_layout(pairwise_sum(x), x.type.layout)


@gluon.jit
def _process_token(job, heads, columns, weight, token, SIZE: gl.constexpr, ROTARY: gl.constexpr):
    """Store the gradient of these heads of one token, and return their terms for the norms' weights.

    RoPE rotated the first `ROTARY` of a head's `SIZE` columns.
    """
    head_starts = (token * job.all_heads + heads) * SIZE
    inside = (token < job.tokens) & (heads < job.all_heads) & (columns < SIZE)
    is_rotated = inside & (heads < job.rotated_heads)
    grad = gl.load(job.grads + head_starts + columns, inside, other=0.0)
    partner_columns = (columns + ROTARY // 2) % ROTARY
    partner = gl.load(job.grads + head_starts + partner_columns, is_rotated, other=0.0).to(gl.float32)
    if job.qkv is not None:  # It is loaded early, so that the loads wait together.
        x = gl.load(job.qkv + head_starts + columns, is_rotated, other=0.0).to(gl.float32)

    position = gl.load(job.positions + token, token < job.tokens, other=0)
    angle_offsets = position * (ROTARY // 2) + columns % (ROTARY // 2)
    cos_term = grad.to(gl.float32) * gl.load(job.cosines + angle_offsets)
    sin_term = partner * gl.load(job.sines + angle_offsets)
    grad_x = gl.where(columns < ROTARY // 2, cos_term + sin_term, cos_term - sin_term)
    if ROTARY < SIZE:
        grad_x = gl.where(columns < ROTARY, grad_x, grad.to(gl.float32))

    terms = weight  # Without norms it is zeros.
    if job.qkv is not None:
        grad_normed = gl.where(is_rotated, grad_x.to(grad.dtype).to(gl.float32), 0.0)
        grad_x, terms = norm_gradients(grad_normed, x, weight, SIZE, job.eps, _head_sums)
    gl.store(job.grad_qkv + head_starts + columns, gl.where(is_rotated, grad_x.to(grad.dtype), grad), inside)
    return gl.where(is_rotated, terms, 0.0)


@gluon.jit
def _process_tokens(
    job, heads, columns, weight, first_token, SIZE: gl.constexpr, ROTARY: gl.constexpr, TOKENS: gl.constexpr
):
    """Process `TOKENS` tokens, and sum their terms pairwise. A thread keeps its columns, so it adds alone."""
    if TOKENS == 1:
        return _process_token(job, heads, columns, weight, first_token, SIZE, ROTARY)
    else:
        left = _process_tokens(job, heads, columns, weight, first_token, SIZE, ROTARY, TOKENS // 2)
        right = _process_tokens(job, heads, columns, weight, first_token + TOKENS // 2, SIZE, ROTARY, TOKENS // 2)
        return left + right


@gluon.jit(do_not_specialize=["tokens", "query_heads", "all_heads"])
def _rope_backward(
    grads,
    qkv,
    q_norm,
    k_norm,
    eps,
    positions,
    cosines,
    sines,
    grad_qkv,
    partial_sums,
    tokens,
    query_heads,
    all_heads,
    SIZE: gl.constexpr,
    ROTARY: gl.constexpr,
    PADDED: gl.constexpr,
    HEADS: gl.constexpr,
    TOKENS: gl.constexpr,
):
    """Store the gradient of `HEADS` heads of `TOKENS` tokens. With norms, store their fp32 sums for the weights too."""
    chaining.follow_and_lead()
    tile = gl.program_id(0).to(gl.int64)
    rotated_heads = (all_heads + query_heads) // 2
    LAYOUT: gl.constexpr = _layout(PADDED)
    heads = gl.program_id(1) * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, PADDED, gl.SliceLayout(0, LAYOUT))[None, :]
    weight = gl.full([HEADS, PADDED], 0.0, gl.float32, LAYOUT)
    if qkv is not None:
        q_weight = gl.load(q_norm + columns, columns < SIZE, other=0.0)
        k_weight = gl.load(k_norm + columns, columns < SIZE, other=0.0)
        weight = gl.where(heads < query_heads, q_weight, k_weight).to(gl.float32)
    job = Job(
        grads=grads,
        qkv=qkv,
        grad_qkv=grad_qkv,
        positions=positions,
        cosines=cosines,
        sines=sines,
        eps=eps,
        tokens=tokens,
        all_heads=all_heads,
        rotated_heads=rotated_heads,
    )
    total = _process_tokens(job, heads, columns, weight, tile * TOKENS, SIZE, ROTARY, TOKENS)
    if qkv is not None:
        pointers = partial_sums + (tile * rotated_heads + heads) * SIZE + columns
        gl.store(pointers, total, (heads < rotated_heads) & (columns < SIZE))


def rope_backward(
    grad: torch.Tensor,
    qkv: torch.Tensor | None,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    heads: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient of `qkv`, and each head's share of its norm's weight's gradient.

    The shares are fp32 [heads + kv_heads, d], or [0 d] without norms.

    Args:
        grad: [T, heads + 2 kv_heads, d], the gradients of the queries, the keys and the values.
        qkv: [T, (heads + 2 kv_heads) d], the forward pass's input, or None if the heads have no norms.
        q_norm: [d], the weight of the queries' norm.
        k_norm: [d], the weight of the keys' norm.
        eps: The norms' epsilon.
        positions: [T].
        cos: fp32 [positions r/2], where RoPE rotated a head's first r columns.
        sin: fp32 [positions r/2].
        heads: The number of query heads.
    """
    tokens, all_heads, size = grad.shape
    normed_heads = 0 if qkv is None else (all_heads + heads) // 2
    padded = next_power_of_two(size)
    heads_per_program = max(TILE_ELEMENTS // padded, 1)
    tiles = ceil_div(tokens, TOKENS)
    grad_qkv = grad.new_empty(grad.shape)
    partial_sums = grad.new_empty((tiles, normed_heads * size), dtype=torch.float32)
    launcher.run(
        _rope_backward,
        (tiles, ceil_div(all_heads, heads_per_program)),
        grad.contiguous(),
        None if qkv is None else qkv.contiguous(),
        q_norm,
        k_norm,
        eps,
        positions,
        cos,
        sin,
        grad_qkv,
        partial_sums,
        tokens,
        heads,
        all_heads,
        size,
        2 * cos.shape[1],
        padded,
        heads_per_program,
        TOKENS,
        **chaining.early(),
    )
    grad_norms = sum_rows(partial_sums, None, GRADIENT_ROWS // TOKENS, torch.float32)
    return grad_qkv.flatten(1), grad_norms.view(normed_heads, size)
