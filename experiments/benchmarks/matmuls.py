"""Times our matmuls against cuBLAS and `torch._scaled_mm`, and our fused collective matmuls against PyTorch's."""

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
    """Return how many calls go in a graph: at least one for each copy of the weight, and more for a small matmul."""
    return max(len(weights), 2) * (1 if tokens > 64 else 4)


def matmul_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> tuple[Candidates, int]:
    """Return our bf16 matmul [tokens k] x [n k] and the library's, and the calls for a graph."""
    x = gaussian(tokens, k, seed=0, device=group.device)
    borders = leaf_borders(k, leaves)
    weights = rotated(gaussian(n, k, seed=1, device=group.device))
    candidates: Candidates = {
        "ours": lambda call: ops.linear(x, weights[call % len(weights)], None, borders),
        "cuBLAS" if x.is_cuda else "PyTorch": lambda call: x @ weights[call % len(weights)].T,
    }
    sample = slice(None, None, ceil_div(tokens, CHECKED_ROWS))
    require_close(candidates["ours"](0)[sample], x[sample].double() @ weights[0].double().T, k, roundings=4)
    return candidates, _calls(weights, tokens)


def matmul(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    """Time a bf16 matmul against cuBLAS, or on a CPU against PyTorch."""
    return comparison(group, time_in_graphs(group, *matmul_candidates(group, tokens, n, k, leaves)))


def block_fp8_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> tuple[Candidates, int]:
    """Return our block FP8 matmul and `torch._scaled_mm`, and the calls for a graph.

    The baseline's rows are padded, and its scales laid out, before the timing.
    """
    require_gpu(group)
    weight, scales = quantize_weight(gaussian(n, k, seed=1), scheme=BLOCKWISE)
    values, row_scales = quantize(gaussian(tokens, k, seed=0), scheme=BLOCKWISE)
    packed = ops.pack(values, row_scales)
    weights = rotated(weight)
    padded_rows = tokens + -tokens % ROW_MULTIPLE
    padded = pad_rows(values, padded_rows).contiguous()
    column_major_scales = pad_rows(row_scales, padded_rows).T.contiguous().T
    borders = leaf_borders(k, leaves, BLOCKWISE)
    dtype = torch.bfloat16
    candidates: Candidates = {
        "ours": lambda call: ops.scaled_linear(packed, weights[call % len(weights)], None, borders, scales, dtype),
        "torch._scaled_mm": lambda call: torch._scaled_mm(
            padded, weights[call % len(weights)].T, column_major_scales, scales.T, out_dtype=dtype
        ),
    }
    ours, theirs = (candidate(0)[: tokens : ceil_div(tokens, CHECKED_ROWS)] for candidate in candidates.values())
    require_close(ours, theirs, k, roundings=4 + 1)  # our leaves and tree, and their result
    return candidates, _calls(weights, tokens)


def block_fp8(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    """Time a block FP8 matmul against `torch._scaled_mm`."""
    return comparison(group, time_in_graphs(group, *block_fp8_candidates(group, tokens, n, k, leaves)))


def fused_candidates(group: Group, tokens: int, n: int, k: int, leaves: int) -> Candidates:
    """Return our matmul fused with a collective, and PyTorch's.

    A matmul with several leaves is row-parallel and ends in a reduce-scatter. Any other starts with an all-gather.
    """
    require_gpu(group)
    group_name = group.process_group.group_name
    ranks = group.size
    symmetric_memory.get_symm_mem_workspace(group_name, 2 * tokens * min(n, k))  # It must not grow under a graph.
    candidates: Candidates
    if leaves > 1:
        x = gaussian(tokens, k // ranks, seed=group.rank)
        weight = gaussian(n, k // ranks, seed=10 + group.rank).T
        candidates = {
            "ours": lambda _: group.matmul_reduce_scatter(x, weight, order=FULL, leaves=LEAVES // ranks),
            "PyTorch": lambda _: installed("fused_matmul_reduce_scatter")(x, weight, "sum", 0, group_name),
        }
    else:
        x = gaussian(tokens // ranks, k, seed=group.rank)
        weight = gaussian(n // ranks, k, seed=10 + group.rank).T
        candidates = {
            "ours": lambda _: group.all_gather_matmul(x, weight),
            "PyTorch": lambda _: installed("fused_all_gather_matmul")(x, [weight], 0, group_name, return_A=False)[1][0],
        }
    ours, theirs = (candidate(0)[::CHECKED_ROWS] for candidate in candidates.values())
    require_close(ours, theirs, k, roundings=4 + 2)  # our leaves and tree, and their two
    return candidates


def fused(group: Group, tokens: int, n: int, k: int, leaves: int) -> Row:
    """Time a matmul that is fused with a collective against PyTorch's fused op."""
    return comparison(group, time_in_graphs(group, fused_candidates(group, tokens, n, k, leaves), 4))
