"""PyTorch's own fused matmuls, as a baseline for `off` mode. This is the only place that calls them.

They take whole shards and would add a bias once a rank, so we pad and add the bias here. Their waits have no deadline,
so the ranks meet on the host before each call.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import padded_rows
from samesum.torch_backend.ops.fused.matmuls import (
    GATHER_ARGUMENTS,
    GATHER_RESULTS,
    SCATTER_ARGUMENTS,
    gathered_product_like,
    scattered_product_like,
)
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.packing import unpack_for


def installed(name: str) -> Callable[..., Any]:
    """Return PyTorch's symmetric-memory op of this name."""
    import_module("torch.distributed._symmetric_memory")  # defines the ops
    return getattr(torch.ops.symm_mem, name).default


def _call(name: str, group: str, description: str, **arguments: object) -> Any:
    """Call one of PyTorch's ops by keyword, so that a renamed or moved argument is an error and not a wrong result."""
    CHANNELS[group].meet(f"PyTorch's {name} {description}")
    return installed(name)(**arguments, group_name=CHANNELS[group].process_group.group_name)


def _rowwise_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values of x, its rows' scales and the weight's scales, as PyTorch's row-wise FP8 takes them."""
    if scales.dim() == 2 or dtype != torch.bfloat16 or bias is not None:
        raise InputError("--fused-ops pytorch takes FP8 only in bfloat16, with no block scales and no bias; drop it")
    values, row_scales = unpack_for(x, weight, scales, 1)
    return values.contiguous(), row_scales.clone(memory_format=torch.contiguous_format), scales.contiguous()[None]


def _all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    rows: int | None,
    group: str,
    dim: int,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    description = f"of {describe(x)}"
    common = {"Bs": [weight.T], "gather_dim": dim % x.dim()}
    if scales is None:
        _, [product] = _call("fused_all_gather_matmul", group, description, A=x, **common, return_A=False)
    else:
        values, row_scales, weight_scales = _rowwise_operands(x, weight, None, scales, dtype)
        _, [product] = _call(
            "fused_all_gather_scaled_matmul",
            group,
            description,
            A=values,
            A_scale=row_scales,
            **common,
            B_scales=[weight_scales],
            biases=[None],
            result_scales=[None],
            out_dtypes=[dtype],
            use_fast_accum=[False],
        )
    product = product.narrow(dim, 0, product.shape[dim] if rows is None else rows)
    gathered = all_gather(x, rows=rows, group=group, dim=dim) if keep else x.new_empty(0)
    return (product if bias is None else product + bias).contiguous(), gathered


def _matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    order: str,
    group: str,
    dim: int,
) -> Tensor:
    x = padded_rows(x, CHANNELS[group].size, dim)
    dim %= x.dim()
    shape = [*x.shape[:-1], len(weight)]
    if scales is not None:
        values, row_scales, weight_scales = _rowwise_operands(x, weight, bias, scales, dtype)
        return _call(
            "fused_scaled_matmul_reduce_scatter",
            group,
            f"to {shape}",
            A=values,
            B=weight.T,
            A_scale=row_scales,
            B_scale=weight_scales,
            reduce_op="sum",
            orig_scatter_dim=dim,
            scatter_dim_after_maybe_reshape=dim,
            output_shape=shape,
            out_dtype=dtype,
        ).contiguous()
    if bias is not None:  # it becomes one more column of K, on the rank that holds it
        x = torch.nn.functional.pad(x, (0, 1), value=1)
        weight = torch.cat([weight, bias[:, None]], dim=1)
    return _call(
        "fused_matmul_reduce_scatter", group, f"to {shape}", A=x, B=weight.T, reduce_op="sum", scatter_dim=dim
    ).contiguous()


# These take the arguments of our ops of the same names, and add in PyTorch's order.
pytorch_all_gather_matmul = define(
    f"pytorch_all_gather_matmul({GATHER_ARGUMENTS}) -> {GATHER_RESULTS}",
    cpu=_all_gather_matmul,
    fake=gathered_product_like,
    collective=True,
)
pytorch_matmul_reduce_scatter = define(
    f"pytorch_matmul_reduce_scatter({SCATTER_ARGUMENTS}) -> Tensor",
    cpu=_matmul_reduce_scatter,
    fake=scattered_product_like,
    collective=True,
)
