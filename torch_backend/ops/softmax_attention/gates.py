"""Gated attention, in which `q_proj` gives each head a query and then a gate for each element of its result."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.functions import sigmoid
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define, triton_form


def _queries_and_gates(qkv: Tensor, heads: int, head_size: int) -> Tensor:
    """Return the first columns of the joined projection as a view [T heads 2 d]."""
    return qkv.narrow(1, 0, 2 * heads * head_size).unflatten(1, (heads, 2, head_size))


def gates_in(qkv: Tensor, heads: int, head_size: int) -> Tensor:
    """Return the gates in the joined projection [T (2 heads + 2 kv_heads) d], as a view [T heads d]."""
    return _queries_and_gates(qkv, heads, head_size).select(2, 1)


def without_gates(qkv: Tensor, heads: int, head_size: int) -> Tensor:
    """Copy the queries, keys and values of the joined projection into [T (heads + 2 kv_heads) d]."""
    queries = _queries_and_gates(qkv, heads, head_size).select(2, 0)
    keys_and_values = qkv[:, 2 * heads * head_size :]
    kv_heads = keys_and_values.shape[1] // head_size
    return torch.cat([queries, keys_and_values.unflatten(1, (kv_heads, head_size))], dim=1).flatten(1)


def _split_gates(qkv: Tensor, heads: int, head_size: int) -> tuple[Tensor, Tensor]:
    gates = gates_in(qkv, heads, head_size).clone(memory_format=torch.contiguous_format)
    return without_gates(qkv, heads, head_size), gates


def _split_backward(
    grad_ungated: Tensor | None, grad_gates: Tensor | None, qkv_shape: torch.Size, heads: int, head_size: int
) -> Gradients:
    """Put the two gradients back into the order of the projection's columns. One that has not arrived is zero."""
    tokens, width = qkv_shape
    query_width = heads * head_size
    if grad_ungated is None:
        assert grad_gates is not None
        grad_ungated = grad_gates.new_zeros((tokens, width - query_width))
    if grad_gates is None:
        grad_gates = grad_ungated.new_zeros((tokens, heads, head_size))
    grad_queries = grad_ungated[:, :query_width].unflatten(1, (heads, head_size))
    grad_q_proj = torch.cat([grad_queries, grad_gates], dim=2).flatten(1)
    return {"qkv": torch.cat([grad_q_proj, grad_ungated[:, query_width:]], dim=1)}


# Gives `without_gates` and a copy of `gates_in`. Autograd would add the gradients of two views, each padded with zeros,
# which takes longer and turns -0.0 into +0.0.
split_gates = define(
    "split_gates(Tensor qkv, int heads, int head_size) -> (Tensor ungated, Tensor gates)",
    cpu=_split_gates,
    fake=_split_gates,
    backward=Backward(_split_backward),
)


def _gate_heads(heads: Tensor, gates: Tensor) -> Tensor:
    return (heads.float() * sigmoid(gates.flatten(1))).to(heads.dtype).contiguous()


def _gate_heads_backward(grad: Tensor, heads: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    factors = sigmoid(gates.flatten(1))
    grad_heads = grad.float() * factors
    grad_gates = grad.float() * heads.float() * (factors * (1 - factors))
    return grad_heads.to(heads.dtype).contiguous(), grad_gates.to(gates.dtype).contiguous().view(gates.shape)


# Takes the gradient of `gate_heads`' result, and gives those of its two inputs.
gate_heads_backward = define(
    "gate_heads_backward(Tensor grad, Tensor heads, Tensor gates) -> (Tensor grad_heads, Tensor grad_gates)",
    cpu=_gate_heads_backward,
    cuda=triton_form("backward.sigmoid_gates", "gate_heads_backward"),
    fake=lambda grad, heads, gates: (heads.new_empty(heads.shape), gates.new_empty(gates.shape)),
)


def _backward(grad: Tensor, heads: Tensor, gates: Tensor) -> Gradients:
    grad_heads, grad_gates = gate_heads_backward(grad, heads, gates)
    return {"heads": grad_heads, "gates": grad_gates}


# Multiplies attention's result [T (heads d)] by the sigmoids of the gates [T heads d] in fp32, and rounds once.
gate_heads = define(
    "gate_heads(Tensor heads, Tensor gates) -> Tensor",
    cpu=_gate_heads,
    cuda=triton_form("sigmoid_gates", "gate_heads"),
    fake=lambda heads, gates: heads.new_empty(heads.shape),
    backward=Backward(_backward),
)
