"""The forward pass of each patched module: it lends its parameters to the engine's own layer, and calls that.

It lends them anew at each call, because FSDP swaps them. They may be wider than the activations, as under autocast:
they are then rounded as the engine rounds them when it loads them, and their gradients are not.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from samesum.core.model.spec import BlockSpec, ModelSpec
from samesum.core.numerics.formats import dtype_name
from samesum.integrations.transformers.peft import (
    base_layer,
    gate_and_up_terms,
    is_lora_layer,
    lent_lora,
    split_term,
    term_of,
)
from samesum.integrations.transformers.precision import hidden_from_casts
from samesum.torch_backend import ops
from samesum.torch_backend.nn import Embedding, Experts, Head, Layout, RMSNorm
from samesum.torch_backend.nn.block import feed_forward_layer, token_mixer_layer
from samesum.torch_backend.nn.experts import Router
from samesum.torch_backend.nn.gated_delta import GatedDelta, InputLinear
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.ops.rows.times import scaled

Module = TypeVar("Module", bound=nn.Module)


class _WeightlessLayout(Layout):
    """The layout of layers that borrow all their parameters, and so need no memory for their own."""

    def parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=dtype or self.dtype, device="meta"))


@lru_cache(maxsize=256)
def _made_once(
    make: Callable[..., nn.Module], dtype: torch.dtype, device: torch.device, bits_version: int | None, *args: Any
) -> nn.Module:
    return make(*args, layout=_WeightlessLayout(device=device, dtype=dtype, checked=False, bits_version=bits_version))


def _weightless(make: Callable[..., Module], *args: Any, like: Tensor, bits_version: int | None = None) -> Module:
    """Return the layer `make(*args)` without weights, for inputs of the dtype and device of `like`."""
    return cast(Module, _made_once(make, like.dtype, like.device, bits_version, *args))


def _replaced(layer: Module, **attributes: Any) -> Module:
    """Return a shallow copy of a layer, in which these attributes hide its parameters or modules of the same names."""
    copy = object.__new__(type(layer))
    object.__setattr__(copy, "__dict__", vars(layer) | attributes)
    return copy


def _lent_linear(layer: Linear, modules: list[Any]) -> Linear:
    """Give a linear layer the parameters of the `nn.Linear` of each of its projections, and their adapters.

    A single module may also hold all of the projections, joined.
    """
    lora = None
    if any(map(is_lora_layer, modules)):
        outputs = [projection.outputs for projection in layer.projections]
        is_joined = len(modules) < len(outputs)
        terms = split_term(term_of(modules[0]), outputs) if is_joined else [term_of(module) for module in modules]
        lora = lent_lora(terms, outputs)
        modules = [base_layer(module) for module in modules]
    weights = [module.weight for module in modules]
    bias = None
    if layer.has_bias:
        # Under autocast `torch.cat` takes only that dtype, or float32.
        is_ready = layer.bias_scale == 1 and modules[0].bias.dtype == layer.layout.dtype
        bias = torch.cat([module.bias if is_ready else module.bias.float() for module in modules])
        bias = scaled(bias, layer.bias_scale)
    return _replaced(layer, weight=weights if len(weights) > 1 else weights[0], bias=bias, lora=lora)


def _with_rounded_values(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a weight's values to `dtype`. One of another dtype comes in float32, so its gradient is not rounded."""
    if weight.dtype == dtype:
        return weight
    return weight.float() + (weight.to(dtype).float() - weight).detach()  # both steps are exact


def _lent_norm(layer: RMSNorm, module: Any) -> RMSNorm:
    """Give a norm a module's weight, rounded to the layer's dtype and with the layer's offset added."""
    weight = _with_rounded_values(module.weight, layer.layout.dtype)
    if layer.offset:
        return _replaced(layer, weight_plus_offset=weight.float() + layer.offset)
    return _replaced(layer, weight=weight)


class _Parts(NamedTuple):
    """What a layer borrows, by name."""

    parameters: dict[str, nn.Parameter]  # attention's sinks
    norms: dict[str, RMSNorm]
    linears: dict[str, Linear]


@lru_cache(maxsize=256)
def _parts_of(layer: nn.Module) -> _Parts:
    """List the parts of a layer from `_weightless`. They are cached, as the GPU can be waiting for the host."""
    children = dict(layer.named_children())
    return _Parts(
        parameters=dict(layer.named_parameters(recurse=False)),
        norms={name: cast(RMSNorm, child) for name, child in children.items() if not isinstance(child, Linear)},
        linears={name: child for name, child in children.items() if isinstance(child, Linear)},
    )


def _lent(layer: Module, module: nn.Module) -> Module:
    """Give an attention layer or an MLP the parameters of `module`, by the names of its projections and norms."""
    parts = _parts_of(layer)
    lenders = module._modules
    children: dict[str, nn.Module | Tensor] = {}
    for name, parameter in parts.parameters.items():
        children[name] = _with_rounded_values(getattr(module, name), parameter.dtype)
    for name, norm_layer in parts.norms.items():
        children[name] = _lent_norm(norm_layer, lenders[name])
    for name, linear in parts.linears.items():
        names = [projection.name or name for projection in linear.projections]
        if names[0] not in lenders:  # it holds them joined, under the name that the engine has too
            names = [name]
        children[name] = _lent_linear(linear, [lenders[saved_name] for saved_name in names])
    return _replaced(layer, **children)


def _lent_inputs(layer: InputLinear, module: nn.Module) -> InputLinear:
    """Give a delta layer's joined projections a module's weights and adapters, with their rows in the layer's order."""
    weights = []
    terms = []
    for name, shards in groupby(layer.projections, key=lambda shard: str(shard.name)):
        blocks = tuple(shard.rows for shard in shards)
        weight = base_layer(getattr(module, name)).weight
        term = term_of(getattr(module, name))
        if any(earlier.stop != later.start for earlier, later in pairwise(blocks)):
            rows = _rows_on(weight.device, blocks)
            weight = weight.index_select(0, rows)
            term = None if term is None else term._replace(b=term.b.index_select(1, rows))
        weights.append(weight)
        terms.append(term)
    return _replaced(layer, weight=weights, lora=lent_lora(terms, [len(weight) for weight in weights]))


@lru_cache(maxsize=16)
def _rows_on(device: torch.device, blocks: tuple[range, ...]) -> Tensor:
    """Return the rows of these blocks. They are cached, because a copy from the host would wait for the GPU."""
    with torch.inference_mode(False):  # a later call may be in grad mode
        return torch.tensor([row for block in blocks for row in block], device=device)


def _lent_delta(layer: GatedDelta, module: Any) -> GatedDelta:
    """Give a gated delta layer the parameters of `module`."""
    return _replaced(
        layer,
        in_proj=_lent_inputs(layer.in_proj, module),
        conv1d=_replaced(layer.conv1d, weight=module.conv1d.weight),
        A_log=module.A_log,
        dt_bias=module.dt_bias,
        norm=_replaced(layer.norm, weight=module.norm.weight),
        out_proj=_lent_linear(layer.out_proj, [module.out_proj]),
    )


def _lent_router(layer: Router, module: Any) -> Router:
    """Give a router a module's weight and biases. What the engine holds in float32 is widened to that."""
    spec = layer.spec.router
    router = base_layer(module)
    return _replaced(
        layer,
        weight=router.weight.float() if spec.float32 else router.weight,
        bias=router.bias if layer.spec.bias else None,
        e_score_correction_bias=router.e_score_correction_bias.float() if spec.sigmoid else None,
        lora=lent_lora([term_of(module)]),
    )


def _stacked_tensors(experts: Any, name: str, parts: int, *, interleaved: bool) -> dict[str, Tensor]:
    """Return the `weight` [E*N K] of all experts' matmul `name`, and any `bias` [E*N]. It joins so many projections.

    Interleaved weights are [E K N], and the projections' outputs alternate. They are copied into the engine's order.
    """
    if not interleaved:
        return {"weight": getattr(experts, name).flatten(0, 1)}
    weight = getattr(experts, name).unflatten(2, (-1, parts)).permute(0, 3, 2, 1)
    bias = getattr(experts, f"{name}_bias").unflatten(1, (-1, parts)).mT
    return {"weight": weight.contiguous().flatten(0, 2), "bias": bias.flatten()}


def _lent_experts(layer: Experts, module: Any, *, interleaved: bool = False) -> Experts:
    """Give experts the parameters of a module, which holds all experts' weights in one tensor for each projection."""
    router = module.gate if hasattr(module, "gate") else module.router
    experts = base_layer(module.experts)
    gate_up = _stacked_tensors(experts, "gate_up_proj", parts=2, interleaved=interleaved)
    down = _stacked_tensors(experts, "down_proj", parts=1, interleaved=interleaved)
    gate_up_lora = lent_lora(gate_and_up_terms(module.experts, interleaved=interleaved))
    down_lora = lent_lora([term_of(module.experts, "down_proj")])
    shared_parts: dict[str, nn.Module] = {}
    if layer.shared is not None:
        shared_parts[layer.shared_name] = _lent(layer.shared, getattr(module, layer.shared_name))
    if layer.shared_expert_gate is not None:
        gate = module.shared_expert_gate
        shared_parts["shared_expert_gate"] = _replaced(
            layer.shared_expert_gate, weight=base_layer(gate).weight, lora=lent_lora([term_of(gate)])
        )
    return _replaced(
        layer,
        **shared_parts,
        gate=_lent_router(layer.gate, router),
        gate_up_proj=_replaced(layer.gate_up_proj, **gate_up, lora=gate_up_lora),
        down_proj=_replaced(layer.down_proj, **down, lora=down_lora),
    )


def in_autocast_dtype(x: Tensor) -> Tensor:
    """Round x to autocast's dtype, if that is on."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def scales_itself(embedding: nn.Module) -> bool:
    """Say whether an embedding applies its scale. Otherwise the model does, also to embeddings that it is given."""
    return hasattr(embedding, "embed_scale")


def with_embedding_scale(x: Tensor, spec: ModelSpec) -> Tensor:
    """Multiply embeddings by the model's scale."""
    return scaled(x, spec.embedding_scale_in(dtype_name(x.dtype)))


def embedding(module: nn.Embedding, spec: ModelSpec, input_ids: Tensor) -> Tensor:
    """Look up tokens of any shape."""
    tokens = ops.in_range(input_ids.flatten().long(), stop=spec.vocabulary, name="input_ids", group="")
    layer = _weightless(Embedding, spec.vocabulary, spec.width, like=in_autocast_dtype(module.weight[:0]))
    x = in_autocast_dtype(_replaced(layer, weight=module.weight)(tokens))
    if module.padding_idx is not None and x.requires_grad:  # as in torch, looking that row up does not train it
        x = torch.where(tokens[:, None] == module.padding_idx, x.detach(), x)
    if scales_itself(module):
        x = with_embedding_scale(x, spec)
    return x.unflatten(0, input_ids.shape)


def _make_norm(width: int, eps: float, offset: float, layout: Layout) -> RMSNorm:
    return RMSNorm(width, eps=eps, offset=offset, layout=layout)


def norm(module: nn.Module, spec: BlockSpec | ModelSpec, x: Tensor) -> Tensor:
    """Run a norm of a block, or the final one."""
    layer = _weightless(_make_norm, x.shape[-1], spec.norm_eps, spec.norm_offset, like=x)
    return _lent_norm(layer, module).forward(x)


def attention(
    module: nn.Module, block: BlockSpec, hidden_states: Tensor, position_embeddings: Any, **_: object
) -> tuple[Tensor, None]:
    """Run a block's attention. The block passes on `position_embeddings`, so that is where the batch travels."""
    x = hidden_states.squeeze(0)
    position_embeddings.layer_dtype.dtype = x.dtype
    layer = _weightless(token_mixer_layer, x.shape[-1], block, like=x, bits_version=position_embeddings.bits_version)
    return _lent(layer, module).forward(x, position_embeddings.batch).unsqueeze(0), None


def gated_delta(module: nn.Module, block: BlockSpec, hidden_states: Tensor, samesum_batch: Any, **_: object) -> Tensor:
    """Run a block's gated delta layer. The block gives it no `position_embeddings`, so those come as a keyword."""
    x = hidden_states.squeeze(0)
    samesum_batch.layer_dtype.dtype = x.dtype
    layer = cast(GatedDelta, _weightless(token_mixer_layer, x.shape[-1], block, like=x))
    return _lent_delta(layer, module)(x, samesum_batch.batch)[None]


def feed_forward(module: nn.Module, block: BlockSpec, x: Tensor) -> Tensor:
    """Run a block's MLP or experts."""
    layer = _weightless(feed_forward_layer, x.shape[-1], block, like=x)
    if isinstance(layer, Experts):
        return _lent_experts(layer, module)(x.flatten(0, -2)).view(x.shape)
    return _lent(layer, module).forward(x)


def interleaved_experts(module: nn.Module, block: BlockSpec, x: Tensor) -> tuple[Tensor, None]:
    """Run the experts of gpt-oss. Its block also expects the router's scores, and drops them."""
    layer = cast(Experts, _weightless(feed_forward_layer, x.shape[-1], block, like=x))
    return _lent_experts(layer, module, interleaved=True)(x.flatten(0, -2)).view(x.shape), None


def _make_head(vocabulary: int, width: int, scale: float, cap: float | None, layout: Layout) -> Head:
    return Head(vocabulary, width, scale=scale, cap=cap, layout=layout)


def head(
    module: nn.Linear,
    spec: ModelSpec,
    x: Tensor,
    targets: Tensor | None = None,
    *,
    as_complex: bool = False,
    **options: Any,
) -> Tensor:
    """Return the plain product in float32, or the logprobs of `targets`, which `as_complex` hides from FSDP2's cast.

    `options` are those of `Head.logprobs`. With `entropy`, the logprobs and the entropies come stacked, as [2 T].
    """
    x = in_autocast_dtype(x)
    layer = _weightless(_make_head, spec.vocabulary, spec.width, spec.logit_scale, spec.logit_cap, like=x)
    if targets is None:
        return _replaced(layer, weight=module.weight, scale=1.0, cap=None)(x)
    scores = _replaced(layer, weight=module.weight).logprobs(x, targets, **options)
    if options.get("entropy"):
        scores = torch.stack(scores)
    return hidden_from_casts(scores) if as_complex else scores
