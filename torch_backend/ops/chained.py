"""Two or three ops in one kernel, with each of their roundings. On a CPU each is its ops in turn.

The `epilogues` pass puts them into the engine's graphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from samesum.torch_backend.ops.cache.attention import ARGUMENTS, attention
from samesum.torch_backend.ops.cache.rope import rope
from samesum.torch_backend.ops.experts.grouped_linear import grouped_linear
from samesum.torch_backend.ops.experts.route import route
from samesum.torch_backend.ops.experts.sort_pairs import sort_pairs
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.experts.sum_experts import sum_experts
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import linear
from samesum.torch_backend.ops.matmuls.quantize import quantize
from samesum.torch_backend.ops.matmuls.scaled_linear import scaled_linear
from samesum.torch_backend.ops.rows.norm import add_norm
from samesum.torch_backend.ops.rows.swiglu import swiglu

IN_TURN: dict[Any, Callable[..., Any]] = {}  # by op


def _chained(schema: str, module: str, in_turn: Callable[..., Any], launcher: str = "") -> Any:
    op = define(schema, cpu=in_turn, cuda=triton_form(module, launcher or schema.partition("(")[0]), fake=in_turn)
    IN_TURN[op] = in_turn
    return op


def _linear_rope(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, *rest: Tensor) -> Tensor:
    (*places, cache), factors = rest, (x, weight, bias, [0, weight.shape[1]])
    qkv = linear(*factors) if scales is None else scaled_linear(*factors, scales, cache.dtype)
    return rope(qkv, *places, None, None, 0.0, cache)


def _add_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scheme: str | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    normed, sums = add_norm(x, residual, weight, eps)
    return quantize(normed, scheme, [0, x.shape[-1]], scale) if scheme else normed, sums


def _swiglu_quantize(x: Tensor, scheme: str, borders: Sequence[int], scale: Tensor | None) -> Tensor:
    return quantize(swiglu(x), scheme, borders, scale)


def _route_and_spread(x: Tensor, first: int, count: int, logits: Tensor, real: Tensor, *how: Any) -> tuple[Tensor, ...]:
    places, bounds = sort_pairs(routes := route(logits, real, *how), first, count)
    return routes, places, bounds, spread(x, places, min(places.shape[1], count))


# The matmuls take [T K], and have one chain.
linear_swiglu = _chained(
    "linear_swiglu(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    "epilogues",
    lambda x, weight, bias: swiglu(linear(x, weight, bias, [0, weight.shape[1]])),
)
linear_rope = _chained(
    "linear_rope(Tensor x, Tensor weight, Tensor? bias, Tensor? scales, Tensor positions, Tensor slots, Tensor cos, "
    "Tensor sin, Tensor(a!) cache) -> Tensor",
    "epilogues",
    _linear_rope,
)
grouped_swiglu = _chained(
    "grouped_swiglu(Tensor x, Tensor bounds, Tensor weight) -> Tensor",
    "grouped_matmul",
    lambda x, bounds, weight: swiglu(grouped_linear(x, bounds, weight, None, x.dtype)),
)
add_norm_quantize = _chained(
    "add_norm_quantize(Tensor x, Tensor residual, Tensor weight, float eps, str scheme, Tensor? scale) "
    "-> (Tensor, Tensor)",
    "norm",
    _add_norm_quantize,
    "add_norm",
)
swiglu_quantize = _chained(
    "swiglu_quantize(Tensor x, str scheme, int[] borders, Tensor? scale) -> Tensor", "quantize", _swiglu_quantize
)
attention_quantize = _chained(
    f"attention_quantize({ARGUMENTS}, int version, int? window, Tensor? sinks, str scheme, int[] borders, "
    "Tensor? static) -> Tensor",
    "attention",
    lambda *given: quantize(attention(*given[:-3]), *given[-3:]),
    "attention",
)
sum_experts_norm = _chained(
    "sum_experts_norm(Tensor outputs, Tensor places, Tensor routes, int[] borders, Tensor residual, Tensor weight, "
    "float eps, str? scheme, Tensor? scale) -> (Tensor, Tensor)",
    "experts",
    lambda *given: _add_norm_quantize(sum_experts(*given[:4]), *given[4:]),
)
# -> routes, places, bounds and the sorted rows
route_and_spread = _chained(
    "route_and_spread(Tensor x, int first, int count, Tensor logits, Tensor real, int chosen, bool normalised, "
    "float scale, Tensor? bias, int groups, int chosen_groups) -> (Tensor, Tensor, Tensor, Tensor)",
    "routing",
    _route_and_spread,
)
