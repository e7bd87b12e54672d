"""The model's local ops: a Triton kernel on the GPU, and the `exact` arithmetic on the CPU.

The KV cache of a layer is [pages 2 kv 64 d]. `extents` is int32 [S 3]: a sequence's first row in the step, its rows,
and its length with them. `pages` is int32 [S n]. The `library_` ops are PyTorch's, for `off` mode.
"""

from typing import Any

import torch
from torch import Tensor

from samesum.torch_backend import baseline, packing, padded_scaled_mm
from samesum.torch_backend.cpu import attention as cpu_attention
from samesum.torch_backend.cpu import layers, scaled, softmax
from samesum.torch_backend.library import define, triton_form


def _embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    if not len(table):
        return table.new_full((len(tokens), table.shape[1]), -0.0)
    rows = (tokens - first).clamp(0, len(table) - 1)
    return table[rows].masked_fill_((rows + first != tokens)[:, None], -0.0)


def product_like(x: Tensor, weight: Tensor, *factors: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=factors[3] if len(factors) > 3 else None)


def _fp32_product(x: Tensor, weight: Tensor) -> Tensor:
    return product_like(x, weight).float()


def _queries(qkv: Tensor, *arguments: Tensor) -> Tensor:
    kv_heads, _, size = arguments[-1].shape[2:]
    return qkv.new_empty((qkv.shape[0], qkv.shape[1] // size - 2 * kv_heads, size))


def _heads(q: Tensor, *_: object) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] * q.shape[2]))


# [T] -> partial [T D]. The table starts at token `first`; other tokens get -0.0, which changes no sum.
embed = define(
    "embed(Tensor tokens, Tensor table, int first) -> Tensor",
    cpu=_embed,
    fake=lambda tokens, table, _: table.new_empty((tokens.shape[0], table.shape[1])),
)
# [... K], [N K] -> [... N], with a chain between each two of 2, 3, 5 or 9 `borders`.
linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, int[] borders) -> Tensor",
    cpu=layers.linear,
    cuda=triton_form("matmul", "linear"),
    fake=product_like,
)
library_linear = define(
    "library_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", cpu=torch.nn.functional.linear, fake=product_like
)
# [... K] -> uint8 rows, as `packing` lays them out. `scale` is the static one of fp8-tensor.
quantize = define(
    "quantize(Tensor x, str scheme, int[] borders, Tensor? scale) -> Tensor",
    cpu=scaled.quantize,
    cuda=triton_form("quantize", "quantize"),
    fake=lambda x, scheme, borders, _: packing.packed_like(x, scheme, len(borders) - 1),
)
pack = define("pack(Tensor values, Tensor scales) -> Tensor", cpu=packing.pack, fake=packing.pack)
# `linear` of packed rows and an e4m3 weight, whose scales are [N] or, by block, [N K/128] or [N/128 K/128].
FACTORS = "Tensor weight, Tensor? bias, int[] borders, Tensor? scales, ScalarType? dtype"
scaled_linear = define(
    f"scaled_linear(Tensor x, {FACTORS}) -> Tensor",
    cpu=scaled.scaled_linear,
    cuda=triton_form("matmul", "multiply"),
    fake=product_like,
)
library_scaled_linear = define(
    f"library_scaled_linear(Tensor x, {FACTORS}) -> Tensor", cpu=padded_scaled_mm.scaled_linear, fake=product_like
)
# x times an fp32 number, rounded once
times = define(
    "times(Tensor x, float factor) -> Tensor",
    cpu=lambda x, factor: (x.float() * factor).to(x.dtype),
    cuda=torch.mul,
    fake=lambda x, _: x.new_empty(x.shape),
)
norm = define(
    "norm(Tensor x, Tensor weight, float eps) -> Tensor",
    cpu=layers.norm,
    cuda=triton_form("norm", "norm"),
    fake=lambda x, *_: x.new_empty(x.shape),
)
# -> the norm of x + residual, and that sum
add_norm = define(
    "add_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    cpu=layers.add_norm,
    cuda=triton_form("norm", "add_norm"),
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
# [... 2F], the gate first -> [... F]
swiglu = define(
    "swiglu(Tensor x) -> Tensor",
    cpu=layers.swiglu,
    cuda=triton_form("activation", "swiglu"),
    fake=lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
)
# [T (heads + 2 kv) d] -> queries [T heads d]. Keys and values go to `slots` (page * 64 + row; nowhere if negative).
# `norms` is [2 d], for the queries and the keys.
rope = define(
    "rope(Tensor qkv, Tensor positions, Tensor slots, Tensor cos, Tensor sin, Tensor? norms, float eps, "
    "Tensor(a!) cache) -> Tensor",
    cpu=layers.rope,
    cuda=triton_form("rope", "rope"),
    fake=_queries,
)
# [T heads d] -> [T (heads d)]. A KV head serves `group` queries, and other ranks hold the first `skipped` of those.
# `scale` turns q.k into an exponent of 2. A sequence of length 0 is padding, and its rows may come out as anything.
_ATTENTION = (
    "(Tensor q, Tensor cache, Tensor extents, Tensor host_extents, Tensor pages, int group, int skipped, float scale)"
)
attention = define(
    f"attention{_ATTENTION} -> Tensor",
    cpu=cpu_attention.attention,
    cuda=triton_form("attention", "attention"),
    fake=_heads,
)
library_attention = define(f"library_attention{_ATTENTION} -> Tensor", cpu=baseline.attention, fake=_heads)
# [T D], [V/r D] -> fp32 [T V/r]
logits = define(
    "logits(Tensor x, Tensor head) -> Tensor",
    cpu=layers.logits,
    cuda=triton_form("matmul", "logits"),
    fake=_fp32_product,
)
library_logits = define("library_logits(Tensor x, Tensor head) -> Tensor", cpu=baseline.logits, fake=_fp32_product)
# [T V/r] -> int64 [T], to be maximised over the ranks: the logit's ordered bits, above 2^31 - 1 - token.
best_logit = define(
    "best_logit(Tensor logits, int first) -> Tensor",
    cpu=softmax.best_logit,
    cuda=triton_form("softmax", "best_logit"),
    fake=lambda logits, _: logits.new_empty(logits.shape[0], dtype=torch.int64),
)
# -> int64 [T 2], to be summed over the ranks: e^(logit - best) in fixed point, and the token's logit - best as bits.
softmax_terms = define(
    "softmax_terms(Tensor logits, Tensor best, Tensor tokens, int first) -> Tensor",
    cpu=softmax.softmax_terms,
    cuda=triton_form("softmax", "softmax_terms"),
    fake=lambda _, best, *__: best.new_empty((best.shape[0], 2)),
)
# [T V], `best_logit`'s maximum, fp32 [T] -> int64 [T V]: 2^((logit - best) * scale) in fixed point
sampling_weights = define(
    "sampling_weights(Tensor logits, Tensor best, Tensor scales) -> Tensor",
    cpu=softmax.sampling_weights,
    cuda=triton_form("softmax", "sampling_weights"),
    fake=lambda logits, best, _: best.new_empty(logits.shape),
)
logprobs = define(
    "logprobs(Tensor terms) -> Tensor",
    cpu=softmax.logprobs,
    cuda=triton_form("softmax", "logprobs"),
    fake=lambda terms: terms.new_empty(terms.shape[0], dtype=torch.float32),
)
