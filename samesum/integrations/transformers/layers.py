"""What a patched module computes. It reads its parameters at each call, because FSDP swaps them.

Parameters may be wider than the activations, as under autocast: they are rounded as the engine rounds them when it
loads them, and their gradients are not.
"""

from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from samesum.core.model.shards import Shard, cut_points
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import dtype_name
from samesum.integrations.transformers.precision import hidden_from_casts
from samesum.torch_backend import ops
from samesum.torch_backend.nn.differentiable import Heads, routed_arguments, side_by_side
from samesum.torch_backend.nn.layout import times
from samesum.torch_backend.nn.mlp import activated
from samesum.torch_backend.ops.library import directly

WHOLE = Shard()


def in_autocast_dtype(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def _factors(weight: Tensor, dtype: torch.dtype, offset: float) -> Tensor:
    """A norm's."""
    if weight.dtype != dtype:
        weight = weight.float() + (weight.to(dtype).float() - weight).detach()  # both steps are exact
    return weight.float() + offset if offset else weight


def _biases(x: Tensor, *layers: nn.Linear) -> list[Tensor]:
    """Under autocast `torch.cat` takes only its dtype, or float32."""
    return [bias if bias.dtype == x.dtype else bias.float() for layer in layers if (bias := layer.bias) is not None]


def _row_parallel(layer: nn.Linear, x: Tensor, borders: tuple[int, ...], scale: float) -> Tensor:
    bias = layer.bias if layer.bias is None or scale == 1 else layer.bias.float() * scale
    backward = ([0, layer.out_features], 1, "")
    return directly(ops.projection, times(x, scale), [layer.weight], bias, borders, "linear", *backward)


@lru_cache(maxsize=16)
def _heads(spec: AttentionSpec) -> tuple[Heads, tuple[int, ...]]:
    """And the leaves' borders in their results."""
    return Heads(spec, WHOLE, ""), WHOLE.head_cuts(spec).borders


@lru_cache(maxsize=16)
def _mlp_leaves(width: int) -> tuple[tuple[int, ...], list[int]]:
    """Their borders, and those in the gate and the up projection."""
    return (borders := WHOLE.cuts(width).borders), side_by_side(borders, 2)


def scales_itself(embedding: nn.Module) -> bool:
    """Otherwise the model scales the embeddings, those that it is given too."""
    return hasattr(embedding, "embed_scale")


def scaled(x: Tensor, spec: ModelSpec) -> Tensor:
    return times(x, spec.embedding_scale_in(dtype_name(x.dtype)))


def embedding(module: nn.Embedding, spec: ModelSpec, input_ids: Tensor) -> Tensor:
    tokens = ops.in_range(input_ids.flatten().long(), spec.vocabulary, "input_ids", "")
    x = in_autocast_dtype(ops.embed(tokens, module.weight, 0))
    if module.padding_idx is not None and x.requires_grad:  # as in torch, looking that row up does not train it
        x = torch.where(tokens[:, None] == module.padding_idx, x.detach(), x)
    return (scaled(x, spec) if scales_itself(module) else x).unflatten(0, input_ids.shape)


def norm(module: Any, spec: BlockSpec | ModelSpec, x: Tensor) -> Tensor:
    return directly(ops.norm, x, _factors(module.weight, x.dtype, spec.norm_offset), spec.norm_eps)


def attention(
    module: Any, block: BlockSpec, hidden_states: Tensor, position_embeddings: Any, **_: object
) -> tuple[Tensor, None]:
    """The layer passes on `position_embeddings`, so that is where the batch travels."""
    spec, x, projections = block.attention, hidden_states.squeeze(0), (module.q_proj, module.k_proj, module.v_proj)
    norms = (module.q_norm, module.k_norm) if spec.qk_norm_eps else (None, None)
    q_norm, k_norm = (own and _factors(own.weight, x.dtype, spec.qk_norm_offset) for own in norms)
    position_embeddings.layer_dtype.dtype = x.dtype
    heads, borders = _heads(spec)
    qkv = heads.project(x, [layer.weight for layer in projections], _biases(x, *projections))
    results = heads.attend(qkv, q_norm, k_norm, position_embeddings.batch, position_embeddings.bits_version)
    return _row_parallel(module.o_proj, results, borders, block.residual_scale)[None], None


def mlp(module: Any, block: BlockSpec, x: Tensor) -> Tensor:
    spec = cast(MlpSpec, block.mixer)
    both, (borders, cuts) = (module.gate_proj, module.up_proj), _mlp_leaves(spec.width)
    bias, backward = torch.cat(_biases(x, *both)) if spec.bias else None, (cuts, LEAVES, "")
    gate_up = directly(ops.projection, x, [layer.weight for layer in both], bias, [0, x.shape[-1]], "linear", *backward)
    return _row_parallel(module.down_proj, activated(gate_up, spec.activation), borders, block.residual_scale)


def experts(module: Any, block: BlockSpec, x: Tensor) -> Tensor:
    spec = cast(ExpertsSpec, block.mixer)
    router, own = module.gate if hasattr(module, "gate") else module.router, module.experts
    weights = (router.weight, None, own.gate_up_proj.flatten(0, 1), None, own.down_proj.flatten(0, 1), None, None)
    rows, borders = x.flatten(0, -2), list(cut_points(spec.count, 1, spec.leaves))
    real = rows.new_ones(len(rows), dtype=torch.int64)
    given = routed_arguments(rows, weights, real, spec, spec.weight_scale(block.residual_scale), borders, "")
    return ops.routed_experts(*given)[0].view(x.shape)


def head(
    module: nn.Linear,
    spec: ModelSpec,
    x: Tensor,
    targets: Tensor | None = None,
    temperature: float = 1.0,
    *,
    as_complex: bool = False,
) -> Tensor:
    """Return the product in float32, or the logprobs of `targets`, which `as_complex` hides from FSDP2's cast."""
    x = in_autocast_dtype(x)
    borders = WHOLE.vocabulary_cuts(spec.vocabulary).borders
    if targets is None:
        return ops.projection(x, [module.weight], None, [], "logits", borders, LEAVES, "")
    softmax = (temperature, spec.logit_scale, spec.logit_cap)
    logprobs = ops.head_logprobs(x, module.weight, targets, *softmax, borders, spec.vocabulary, True, "")[0]
    return hidden_from_casts(logprobs) if as_complex else logprobs
