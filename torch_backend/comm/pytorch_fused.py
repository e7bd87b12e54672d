"""PyTorch's own fused matmuls, as a peer for `off` mode. This is the only place that calls them.

They take whole shards and would add a bias once a rank, so we pad and add the bias here. Their waits have no deadline,
so the ranks meet on the host before each call.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm import fused_ops
from samesum.torch_backend.comm.collective_ops import GROUPS, padded_rows
from samesum.torch_backend.library import define


def installed(name: str) -> Callable[..., Any]:
    import_module("torch.distributed._symmetric_memory")  # defines the ops
    return getattr(torch.ops.symm_mem, name).default


def _call(name: str, group: str, what: str, **arguments: object) -> Any:
    """By keyword, so that a renamed or moved argument is an error and not a wrong result."""
    GROUPS[group]._meet(f"PyTorch's {name} {what}")
    return installed(name)(**arguments, group_name=GROUPS[group].process_group.group_name)


def _all_gather_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: object, rows: int | None, group: str, dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    whole, [product] = _call(
        "fused_all_gather_matmul",
        group,
        f"of {describe(x)}",
        A=x,
        Bs=[weight.T],
        gather_dim=dim % x.dim(),
        return_A=keep,
    )

    def trimmed(y: Tensor) -> Tensor:
        return y.narrow(dim, 0, y.shape[dim] if rows is None else rows).contiguous()

    return trimmed(product if bias is None else product + bias), trimmed(whole) if keep else x.new_empty(0)


def _matmul_reduce_scatter(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: object, __: str, group: str, dim: int
) -> Tensor:
    if bias is not None:  # as one more column of K, on the rank that holds it
        x, weight = torch.nn.functional.pad(x, (0, 1), value=1), torch.cat([weight, bias[:, None]], dim=1)
    return _call(
        "fused_matmul_reduce_scatter", group, f"to {[*x.shape[:-1], len(weight)]}",
        A=padded_rows(x, GROUPS[group].size, dim), B=weight.T, reduce_op="sum", scatter_dim=dim % x.dim(),
    ).contiguous()  # fmt: skip


def _twin(op: Any, form: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with the arguments of ours."""
    return define(str(op._schema).replace("samesum::", "pytorch_"), cpu=form, fake=fake, collective=True)


all_gather_matmul = _twin(fused_ops.all_gather_matmul, _all_gather_matmul, fused_ops.gathered_product_like)
matmul_reduce_scatter = _twin(fused_ops.matmul_reduce_scatter, _matmul_reduce_scatter, fused_ops.scattered_product_like)
