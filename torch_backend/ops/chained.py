"""Two or three ops in one kernel, with each of their roundings. On a CPU each is its ops in turn.

The `epilogues` pass puts them into the engine's graphs. An argument has the name that it has in the op it belongs to.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samesum.torch_backend.lora import lora_term
from samesum.torch_backend.ops.experts.grouped_linear import grouped_linear
from samesum.torch_backend.ops.experts.route import route
from samesum.torch_backend.ops.experts.sort_pairs import sort_pairs
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.experts.sum_experts import sum_experts
from samesum.torch_backend.ops.fused.operands import local_norm
from samesum.torch_backend.ops.library import Form, define, triton_form
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.matmuls.products import LORA_ARGUMENTS
from samesum.torch_backend.ops.matmuls.quantize import quantize
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.glu import swiglu
from samesum.torch_backend.ops.softmax_attention.paged import PAGED_ARGUMENTS, paged_attention
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_to_cache

IN_TURN: dict[Any, Form] = {}  # for each op of this file, the function that runs its ops in turn


def _chained(schema: str, in_turn: Form, kernel: Form) -> Any:
    op = define(schema, cpu=in_turn, cuda=kernel, fake=in_turn)
    IN_TURN[op] = in_turn
    return op


def _chained_matmul(schema: str, in_turn: Form, kernel: Form) -> Any:
    """Define an op that starts with a matmul, and give it `LORA_ARGUMENTS`. Its kernel gets them as one term."""
    argument_count = schema.count(",") + 1

    def on_gpu(*arguments: Any) -> Tensor:
        return kernel(*arguments[:argument_count], lora_term(*arguments[argument_count:]))

    return _chained(schema.replace(") ->", f", {LORA_ARGUMENTS}) ->"), in_turn, on_gpu)


def _linear_swiglu(x: Tensor, weight: Tensor, bias: Tensor | None, *lora: Any) -> Tensor:
    return swiglu(linear(x, weight, bias, [0, weight.shape[1]], *lora))


def _linear_rope(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: Tensor,
    *lora: Any,
) -> Tensor:
    borders = [0, weight.shape[1]]
    if scales is None:
        qkv = linear(x, weight, bias, borders, *lora)
    else:
        qkv = scaled_linear(x, weight, bias, borders, scales, cache.dtype, *lora)
    return rope_to_cache(qkv, positions, slots, cos, sin, q_norm=None, k_norm=None, eps=0.0, cache=cache)


def _grouped_swiglu(x: Tensor, bounds: Tensor, weight: Tensor, *lora: Any) -> Tensor:
    scales = bias = None
    return swiglu(grouped_linear(x, bounds, weight, scales, x.dtype, bias, *lora))


def _swiglu_quantize(x: Tensor, scheme: str, borders: Sequence[int], scale: Tensor | None) -> Tensor:
    return quantize(swiglu(x), scheme, borders, scale)


def _attention_quantize(*arguments: Any) -> Tensor:
    *attention_arguments, scheme, borders, static_scale = arguments
    return quantize(paged_attention(*attention_arguments), scheme, borders, static_scale)


def _sum_experts_norm(
    outputs: Tensor, places: Tensor, routes: Tensor, borders: Sequence[int], *norm_arguments: Any
) -> tuple[Tensor, Tensor]:
    return local_norm(sum_experts(outputs, places, routes, borders), *norm_arguments)


def _route_and_spread(x: Tensor, first: int, count: int, *route_arguments: Any) -> tuple[Tensor, ...]:
    routes = route(*route_arguments)
    places, bounds = sort_pairs(routes, first, count)
    return routes, places, bounds, spread(x, places, rows_per_token=min(places.shape[1], count))


# The matmuls take [T K], and have one chain.
linear_swiglu = _chained_matmul(
    "linear_swiglu(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _linear_swiglu,
    triton_form("epilogues", "linear_swiglu"),
)
linear_rope = _chained_matmul(
    "linear_rope(Tensor x, Tensor weight, Tensor? bias, Tensor? scales, Tensor positions, Tensor slots, Tensor cos, "
    "Tensor sin, Tensor(a!) cache) -> Tensor",
    _linear_rope,
    triton_form("epilogues", "linear_rope"),
)
grouped_swiglu = _chained_matmul(
    "grouped_swiglu(Tensor x, Tensor bounds, Tensor weight) -> Tensor",
    _grouped_swiglu,
    triton_form("grouped_matmul", "grouped_swiglu"),
)
add_norm_quantize = _chained(
    "add_norm_quantize(Tensor x, Tensor residual, Tensor weight, float eps, str scheme, Tensor? scale) "
    "-> (Tensor normed, Tensor total)",
    local_norm,
    triton_form("norm", "add_norm"),
)
swiglu_quantize = _chained(
    "swiglu_quantize(Tensor x, str scheme, int[] borders, Tensor? scale) -> Tensor",
    _swiglu_quantize,
    triton_form("quantize", "swiglu_quantize"),
)
# `static_scale` is the `scale` of `quantize`, as attention has one of its own.
attention_quantize = _chained(
    f"attention_quantize({PAGED_ARGUMENTS}, int version, int? window, Tensor? sinks, Tensor? plan, str scheme, "
    "int[] borders, Tensor? static_scale) -> Tensor",
    _attention_quantize,
    triton_form("attention", "attention"),
)
sum_experts_norm = _chained(
    "sum_experts_norm(Tensor outputs, Tensor places, Tensor routes, int[] borders, Tensor residual, Tensor weight, "
    "float eps, str? scheme, Tensor? scale) -> (Tensor normed, Tensor total)",
    _sum_experts_norm,
    triton_form("experts", "sum_experts_norm"),
)
route_and_spread = _chained(
    "route_and_spread(Tensor x, int first, int count, Tensor logits, Tensor real, int chosen, bool normalised, "
    "float scale, Tensor? bias, int groups, int chosen_groups) "
    "-> (Tensor routes, Tensor places, Tensor bounds, Tensor rows)",
    _route_and_spread,
    triton_form("routing", "route_and_spread"),
)
