"""PyTorch's own fused matmuls, as a peer for `off` mode. This is the only place that calls them.

They take whole shards and would add a bias once a rank, so we pad and add the bias here. Their waits have no deadline,
so the ranks meet on the host before each call.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import padded_rows
from samesum.torch_backend.ops.fused.all_gather_matmul import all_gather_matmul, gathered_product_like
from samesum.torch_backend.ops.fused.matmul_reduce_scatter import matmul_reduce_scatter, scattered_product_like
from samesum.torch_backend.ops.fused.operands import Factors, taking_factors
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.packing import unpack_for


def installed(name: str) -> Callable[..., Any]:
    import_module("torch.distributed._symmetric_memory")  # defines the ops
    return getattr(torch.ops.symm_mem, name).default


def _call(name: str, group: str, what: str, **arguments: object) -> Any:
    """By keyword, so that a renamed or moved argument is an error and not a wrong result."""
    CHANNELS[group].meet(f"PyTorch's {name} {what}")
    return installed(name)(**arguments, group_name=CHANNELS[group].process_group.group_name)


def _by_row(x: Tensor, factors: Factors) -> tuple[Tensor, Tensor, Tensor]:
    """The values and the two scales, as PyTorch's row-wise FP8 takes them."""
    assert factors.scales is not None
    if factors.scales.dim() == 2 or factors.dtype != torch.bfloat16 or factors.bias is not None:
        raise InputError("--fused-ops pytorch takes FP8 only in bfloat16, with no block scales and no bias; drop it")
    values, scales = unpack_for(x, factors.weight, factors.scales, 1)
    return values.contiguous(), scales.clone(memory_format=torch.contiguous_format), factors.scales.contiguous()[None]


@taking_factors
def _all_gather_matmul(
    x: Tensor, factors: Factors, rows: int | None, group: str, dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    shared = {"Bs": [factors.weight.T], "gather_dim": dim % x.dim()}
    if factors.scales is None:
        _, [product] = _call("fused_all_gather_matmul", group, f"of {describe(x)}", A=x, **shared, return_A=False)
    else:
        values, row_scales, scales = _by_row(x, factors._replace(bias=None))
        _, [product] = _call(
            "fused_all_gather_scaled_matmul", group, f"of {describe(x)}", A=values, A_scale=row_scales, **shared,
            B_scales=[scales], biases=[None], result_scales=[None], out_dtypes=[factors.dtype], use_fast_accum=[False],
        )  # fmt: skip
    product = product.narrow(dim, 0, product.shape[dim] if rows is None else rows)
    whole = all_gather(x, rows, group, dim) if keep else x.new_empty(0)
    return (product if factors.bias is None else product + factors.bias).contiguous(), whole


@taking_factors
def _matmul_reduce_scatter(x: Tensor, factors: Factors, _order: str, group: str, dim: int) -> Tensor:
    x, weight, dim = padded_rows(x, CHANNELS[group].size, dim), factors.weight, dim % x.dim()
    shape = [*x.shape[:-1], len(weight)]
    if factors.scales is not None:
        values, row_scales, scales = _by_row(x, factors)
        return _call(
            "fused_scaled_matmul_reduce_scatter", group, f"to {shape}", A=values, B=weight.T, A_scale=row_scales,
            B_scale=scales, reduce_op="sum", orig_scatter_dim=dim, scatter_dim_after_maybe_reshape=dim,
            output_shape=shape, out_dtype=factors.dtype,
        ).contiguous()  # fmt: skip
    if factors.bias is not None:  # as one more column of K, on the rank that holds it
        x, weight = torch.nn.functional.pad(x, (0, 1), value=1), torch.cat([weight, factors.bias[:, None]], dim=1)
    return _call(
        "fused_matmul_reduce_scatter", group, f"to {shape}", A=x, B=weight.T, reduce_op="sum", scatter_dim=dim
    ).contiguous()


def _twin(op: Any, form: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with the arguments of ours."""
    return define(str(op._schema).replace("samesum::", "pytorch_"), cpu=form, fake=fake, collective=True)


pytorch_all_gather_matmul = _twin(all_gather_matmul, _all_gather_matmul, gathered_product_like)
pytorch_matmul_reduce_scatter = _twin(matmul_reduce_scatter, _matmul_reduce_scatter, scattered_product_like)
