# mypy: disable-error-code="no-untyped-def"
"""Fuses a matmul with the op after it: SwiGLU, or RoPE and the write to the cache. Both keep their roundings.

Each op combines a column with one that lies further on, so the matmul has the paired tiles of `products`. Where the
shapes do not allow those, the two kernels run one after the other.
"""

import torch
import triton
import triton.language as tl

from samesum.torch_backend.kernels import activation, chaining, device, launcher, matmul, products, rope
from samesum.torch_backend.kernels.hopper import matmul as specialised
from samesum.torch_backend.kernels.products import halves, paired, store_rows, tile_position, tile_product
from samesum.torch_backend.kernels.rope import RopeTensors
from samesum.torch_backend.kernels.tiles import specialised_tile
from samesum.torch_backend.lora import LoraTerm

MAX_FUSED_ROPE_ROWS = 16  # with more, the Triton kernel waits longer for the angles than a separate kernel takes


@triton.jit
def _rope_and_store(tile, rope_tensors, rows, row_mask, column, heads, kv_heads, HEAD_SIZE: tl.constexpr):
    """Store a paired tile of one head in the queries or the cache, after RoPE unless it holds values."""
    head = column // HEAD_SIZE
    columns = column % HEAD_SIZE + tl.arange(0, tile.shape[1] // 2)[None, :]
    low, high = halves(tile)
    if head < heads + kv_heads:
        cos, sin = rope.angles(rope_tensors, rows, row_mask, columns, HEAD_SIZE)
        low, high = rope.rotated(low, high, cos, sin)
    head_pointers, is_stored = rope.destinations(rope_tensors, rows, row_mask, head, heads, kv_heads, HEAD_SIZE)
    tl.store(head_pointers + columns, low, is_stored)
    tl.store(head_pointers + HEAD_SIZE // 2 + columns, high, is_stored)


@triton.jit(do_not_specialize=["m", "steps", "heads", "kv_heads"])
def _paired_matmul(
    x,
    w,
    extras,
    prefetch,
    out,
    m,
    n,
    borders,
    steps,
    rope_tensors,
    heads,
    kv_heads,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Compute a paired tile and round it to the dtype. Then apply RoPE, or SwiGLU if there is no `HEAD_SIZE`."""
    HALF: tl.constexpr = TILE.columns // 2
    if prefetch is not None:
        products.prefetch_weight(prefetch, n, lanes=tl.arange(0, 128), m=m, apart=extras.apart, TILE=TILE)
    products.start_block(extras)
    row, column = tile_position(tl.program_id(0), m, n, first_row=0, TILE=TILE)
    column = paired(column, extras.apart) // HALF * HALF  # shows the compiler the alignment, so that stores are vectors
    rows = row + tl.arange(0, TILE.rows)
    tile = tile_product(x, w, extras, row, column, m, n, borders, steps, TILE, DTYPE=out.dtype.element_ty)
    if HEAD_SIZE is None:
        gate, up = halves(tile)
        row_pointers = out + rows.to(tl.int64) * extras.apart
        store_rows(row_pointers, activation.gated(gate, up), rows < m, column, extras.apart)
    else:
        _rope_and_store(tile, rope_tensors, rows[:, None], rows[:, None] < m, column, heads, kv_heads, HEAD_SIZE)


def _try_fused(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    out: torch.Tensor,
    rope_tensors: RopeTensors | None,
    lora: LoraTerm | None,
) -> bool:
    """Fill `out` from one kernel: the matmul with RoPE, or with SwiGLU if there are no `rope_tensors`.

    Return False, and do nothing, where two kernels are needed or are faster.
    """
    if not (out.numel() and weight.numel() and device.is_hopper()):
        return False
    m = x.shape[0]
    n, k = weight.shape
    head_size = rope_tensors.q.shape[2] if rope_tensors else None
    apart = (head_size or n) // 2
    borders = (0, k)
    x = x.contiguous()
    weight = weight.contiguous()
    if bias is None and (tile := specialised_tile(m, n, leaves=1, itemsize=weight.itemsize, may_transpose=not lora)):
        if tile.transposed:
            return False
        return specialised.multiply(
            x, weight, None, borders, scales, [out.flatten(1)], apart=apart, rope_tensors=rope_tensors, lora=lora
        )
    if rope_tensors and m > MAX_FUSED_ROPE_ROWS:
        return False
    unpaired, tile, steps = products.operands(x, weight, bias, borders, scales, lora=lora)
    unpaired, tile = products.beside_shrink(unpaired, tile, x, lora)
    factors = products.in_pairs(unpaired, tile, apart)
    if factors is None:
        return False
    heads = rope_tensors.q.shape[1] if rope_tensors else 0
    kv_heads = rope_tensors.cache.shape[2] if rope_tensors else 0
    prefetch = products.prefetched(weight, tile)
    launcher.run(
        _paired_matmul,
        (tile.grid(m, n),),
        *factors,
        prefetch,
        out,
        m,
        n,
        borders,
        steps,
        rope_tensors,
        heads,
        kv_heads,
        head_size,
        **tile.options,
        **chaining.early(),
    )
    return True


def linear_swiglu(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, lora: LoraTerm | None = None
) -> torch.Tensor:
    """Multiply x [T K] by a weight [2F K] in one chain, and apply SwiGLU, giving [T F]."""
    out = x.new_empty((x.shape[0], weight.shape[0] // 2))
    if _try_fused(x, weight, bias, scales=None, out=out, rope_tensors=None, lora=lora):
        return out
    return activation.swiglu(matmul.linear(x, weight, bias, borders=(0, weight.shape[1]), lora=lora))


def linear_rope(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cache: torch.Tensor,
    lora: LoraTerm | None = None,
) -> torch.Tensor:
    """Multiply x [T K] by a weight [(heads + 2 kv) d, K] in one chain, and then do as `rope.rope` without its norms.

    Return the queries [T heads d]. With the weight's FP8 `scales`, x holds packed rows.
    """
    _, _, kv_heads, _, head_size = cache.shape
    heads = weight.shape[0] // head_size - 2 * kv_heads
    q = cache.new_empty((x.shape[0], heads, head_size))
    rotates_whole_heads = 2 * cos.shape[1] == head_size  # a tile pairs each column with that half a head further on
    if rotates_whole_heads and _try_fused(
        x, weight, bias, scales, out=q, rope_tensors=RopeTensors(positions, slots, cos, sin, q, cache), lora=lora
    ):
        return q
    qkv = matmul.multiply(x, weight, bias, borders=(0, weight.shape[1]), scales=scales, dtype=q.dtype, lora=lora)
    return rope.rope(qkv, positions, slots, cos, sin, q_norm=None, k_norm=None, eps=0.0, cache=cache)
