# mypy: disable-error-code="no-untyped-def"
"""Records what Hopper's tensor cores and real NCCL compute, for the tests of the reference. Needs a GPU.

python -m samesum.experiments.record_hardware tests/data
"""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import triton
import triton.language as tl
import typer

from samesum.core.files import write_whole
from samesum.core.model.dummy import bell_curve
from samesum.core.numerics.formats import DTYPES, as_bits, finfo
from samesum.core.records import record_text
from samesum.torch_backend import Group, Ranks, launch
from samesum.torch_backend.arrays import to_numpy, to_torch

ROWS, DEPTH = 64, 256  # tiles of fewer rows would not use wgmma
DOT_DTYPES = ("bfloat16", "float16", "float8_e4m3fn", "float32")
DOT_KINDS = ("gaussian", "spread", "cancelling", "tiny", "huge", "special")
NCCL_SETTINGS = {"PROTO": "Simple", "MIN_NCHANNELS": "1", "MAX_NCHANNELS": "1", "NVLS_ENABLE": "0"}


def digest(x: np.ndarray) -> str:
    """Return a short hash of an array's bits, in which all NaNs are alike."""
    with np.errstate(invalid="ignore"):
        return hashlib.sha256(np.where(x != x, 1, as_bits(x)).tobytes()).hexdigest()[:24]


def dot_operand(dtype: str, kind: str, side: str) -> np.ndarray:
    """Return operand "a" or "b" [ROWS, DEPTH] of a dot, of a kind that reaches a corner of the arithmetic."""
    info = finfo(dtype)
    values, spread = (bell_curve(seed, kind + side, ROWS * DEPTH).reshape(ROWS, DEPTH) for seed in (0, 1))
    if kind == "spread":
        values = np.ldexp(values, (spread * min(info.maxexp / 4, 8)).astype(int))
    elif kind == "cancelling":  # each product is nearly undone by the next
        values[:, 1::2] = values[:, ::2] * (1 if side == "a" else spread[:, ::2] * float(info.eps) - 1)
    elif kind == "tiny":  # subnormal inputs, and for the wide formats subnormal results
        values = np.ldexp(values, info.minexp - 1 if side == "a" else -(np.arange(ROWS)[:, None] % 16))
    elif kind == "huge":  # the wide formats overflow on the way
        values = np.ldexp(values, info.maxexp - 4 if side == "a" else np.arange(ROWS)[:, None] % 4 - 1)
    values = values.clip(-float(info.max), float(info.max))
    if kind == "special":
        values[:8], values[8:16, ::2] = -0.0, 0.0
        values[16:19, 5] = (np.inf, -np.inf, np.nan)
    return values.astype(np.float32).astype(dtype)


@triton.jit
def _one_chain(a, b, out, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    rows, acc = tl.arange(0, ROWS), tl.zeros((ROWS, ROWS), tl.float32)
    for k in range(0, DEPTH, 32):
        place = rows[:, None] * DEPTH + k + tl.arange(0, 32)[None, :]
        acc = tl.dot(tl.load(a + place), tl.load(b + place).T, acc, input_precision="ieee")
    tl.store(out + rows[:, None] * ROWS + rows[None, :], acc)


def _record_dots(_: Group) -> tuple[str, dict[str, np.ndarray]]:
    """Return the card's name, and a corner of the tensor cores' result for each dtype and kind."""
    results = {}
    for dtype in DOT_DTYPES:
        for kind in DOT_KINDS:
            a, b = (to_torch(dot_operand(dtype, kind, side), "cuda") for side in "ab")
            out = torch.empty((ROWS, ROWS), device="cuda")
            compiled = _one_chain[(1,)](a, b, out, ROWS, DEPTH)
            assert dtype == "float32" or "wgmma" in compiled.asm["ptx"]
            results[f"{dtype}-{kind}"] = to_numpy(out[:32, :32])
    return torch.cuda.get_device_name(), results


def nccl_term(rank: int, elements: int, dtype: str) -> np.ndarray:
    """Return one rank's input to a recorded collective."""
    return bell_curve(rank, "nccl", elements).astype(np.float32).astype(dtype)


def _record_nccl(group: Group, order: str) -> list[dict[str, Any]]:
    """Run NCCL's collectives, and return a row with the digest of each result."""
    cases = [("all_reduce", dtype, elements) for dtype in DTYPES for elements in (37, 4099)]
    if order == "nccl-ring":
        cases += [("reduce_scatter", dtype, 840 * 3) for dtype in DTYPES]
        if group.size == 3:
            cases.append(("all_reduce", "float32", 1_700_001))  # It takes more than one round.
    rows = []
    for op, dtype, elements in cases:
        x = to_torch(nccl_term(group.rank, elements, dtype), group.device)
        if op == "all_reduce":
            dist.all_reduce(x, group=group.process_group)
        else:
            shard = x.new_empty(elements // group.size)
            dist.reduce_scatter_tensor(shard, x, group=group.process_group)
            x = group.all_gather(shard)
        case = {"order": order, "op": op, "ranks": group.size, "dtype": dtype, "elements": elements}
        rows.append(case | {"digest": digest(to_numpy(x))})
    return rows


def main(folder: Path) -> None:
    card, dots = launch(_record_dots, 1, device="cuda")[0]
    np.savez_compressed(folder / "tensor_cores.npz", allow_pickle=False, **dots)
    rows = []
    for algorithm in ("ring", "tree"):
        os.environ.update({f"NCCL_{name}": value for name, value in (NCCL_SETTINGS | {"ALGO": algorithm}).items()})
        with Ranks(8, device="cuda", transport="gloo") as ranks:
            for size in (3, 4, 7, 8):
                rows += ranks.run(partial(_record_nccl, order=f"nccl-{algorithm}"), world_size=size)[0]
    write_whole(folder / "nccl.json", record_text("nccl", card, rows, settings=NCCL_SETTINGS))


if __name__ == "__main__":
    typer.run(main)
