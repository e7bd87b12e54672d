# mypy: disable-error-code="no-untyped-def"
"""What the kernels share that take a tile of rows at a time."""

import triton
import triton.language as tl

from samesum.torch_backend.kernels.functions import LOG2_E, exp2

TILE_ROWS = 16
_FEW_ROWS = 256


def tile_rows(rows: int) -> int:
    """Return the rows of a tile in the forward pass. Few rows take small tiles, which end sooner."""
    return TILE_ROWS if rows > _FEW_ROWS else 4


@triton.jit
def tile_of(count, PARTS: tl.constexpr, ROWS: tl.constexpr):
    """Return a block's rows [ROWS 1], which of them are among the `count`, and which of their `PARTS` it takes."""
    rows = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < count, tl.program_id(0) % PARTS


@triton.jit
def load_wide(pointers, mask):
    """Load values as fp32, with +0 where they are masked."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def exp(x):
    """Compute e^x, as 2^(x log2 e)."""
    return exp2(x * LOG2_E, CUBIC=False)


@triton.jit
def silu(x):
    """Compute x / (1 + e^-x)."""
    return tl.div_rn(x, 1.0 + exp2(x * -LOG2_E, CUBIC=False))


@triton.jit
def silu_slope(x, gate):
    """Compute SiLU's derivative at x, whose sigmoid is `gate`."""
    return gate * (1.0 + x * (1.0 - gate))
