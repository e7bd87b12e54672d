"""Matmuls against cuBLAS and `torch._scaled_mm`, and fused with a collective against PyTorch's fused ops."""

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from samesum.core.model.shards import leaf_borders
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCKWISE
from samesum.experiments.benchmarks.collectives import FULL
from samesum.experiments.benchmarks.suite import Row, gaussian, require_close, require_gpu, rotated
from samesum.experiments.harness.timing import Candidates, comparison, time_in_graphs
from samesum.torch_backend import Group, ops, quantize, quantize_weight
from samesum.torch_backend.ops.fused.pytorch import installed
from samesum.torch_backend.ops.matmuls.library_scaled_linear import ROW_MULTIPLE, pad_rows

CHECKED_ROWS = 61


def _calls(weights: list[torch.Tensor], tokens: int) -> int:
    return max(len(weights), 2) * (1 if tokens > 64 else 4)


def matmul_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> tuple[Candidates, int]:
    """And the calls in a graph."""
    x, borders = gaussian(tokens, k, seed=0, device=group.device), leaf_borders(k, leaves)
    weights = rotated(gaussian(n, k, seed=1, device=group.device))
    candidates: Candidates = {
        "ours": lambda call: ops.linear(x, weights[call % len(weights)], None, borders),
        "cuBLAS" if x.is_cuda else "PyTorch": lambda call: x @ weights[call % len(weights)].T,
    }
    sample = slice(None, None, ceil_div(tokens, CHECKED_ROWS))
    require_close(candidates["ours"](0)[sample], x[sample].double() @ weights[0].double().T, k, roundings=4)
    return candidates, _calls(weights, tokens)


def matmul(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    return comparison(group, time_in_graphs(group, *matmul_candidates(group, tokens, n, k, leaves)))


def block_fp8_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> tuple[Candidates, int]:
    """The peer's rows are padded, and its scales laid out, before the timing."""
    require_gpu(group)
    weight, scales = quantize_weight(gaussian(n, k, seed=1), scheme=BLOCKWISE)
    values, row_scales = quantize(gaussian(tokens, k, seed=0), scheme=BLOCKWISE)
    packed, rows, weights = ops.pack(values, row_scales), tokens + -tokens % ROW_MULTIPLE, rotated(weight)
    padded, by_column = pad_rows(values, rows).contiguous(), pad_rows(row_scales, rows).T.contiguous().T
    borders, dtype = leaf_borders(k, leaves, BLOCKWISE), torch.bfloat16
    candidates: Candidates = {
        "ours": lambda call: ops.scaled_linear(packed, weights[call % len(weights)], None, borders, scales, dtype),
        "torch._scaled_mm": lambda call: torch._scaled_mm(
            padded, weights[call % len(weights)].T, by_column, scales.T, out_dtype=dtype
        ),
    }
    ours, theirs = (candidate(0)[: tokens : ceil_div(tokens, CHECKED_ROWS)] for candidate in candidates.values())
    require_close(ours, theirs, k, roundings=4 + 1)  # our leaves and tree, and their result
    return candidates, _calls(weights, tokens)


def block_fp8(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    return comparison(group, time_in_graphs(group, *block_fp8_candidates(group, tokens, n, k, leaves)))


def fused_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> Candidates:
    """A matmul with leaves is row-parallel and ends in a reduce-scatter. Any other starts with an all-gather."""
    require_gpu(group)
    name, ranks = group.process_group.group_name, group.size
    symmetric_memory.get_symm_mem_workspace(name, 2 * tokens * min(n, k))  # it must not grow under a graph
    candidates: Candidates
    if leaves > 1:
        x, b = gaussian(tokens, k // ranks, seed=group.rank), gaussian(n, k // ranks, seed=10 + group.rank).T
        candidates = {
            "ours": lambda _: group.matmul_reduce_scatter(x, b, order=FULL, leaves=LEAVES // ranks),
            "PyTorch": lambda _: installed("fused_matmul_reduce_scatter")(x, b, "sum", 0, name),
        }
    else:
        x, b = gaussian(tokens // ranks, k, seed=group.rank), gaussian(n // ranks, k, seed=10 + group.rank).T
        candidates = {
            "ours": lambda _: group.all_gather_matmul(x, b),
            "PyTorch": lambda _: installed("fused_all_gather_matmul")(x, [b], 0, name, return_A=False)[1][0],
        }
    ours, theirs = (candidate(0)[::CHECKED_ROWS] for candidate in candidates.values())
    require_close(ours, theirs, k, roundings=4 + 2)  # our leaves and tree, and their two
    return candidates


def fused(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    return comparison(group, time_in_graphs(group, fused_candidates(group, tokens, n, k, leaves), 4))
