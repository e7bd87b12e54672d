"""The other names and layouts under which transformers, trainers and quantisers hand over a model's tensors."""

import math
import re
from collections.abc import Iterator
from itertools import accumulate, product

from samesum.core.errors import InputError
from samesum.core.model.fp8_formats import INPUT_SCALES, WEIGHT_SCALES
from samesum.core.model.interleaved import take_interleaved
from samesum.core.model.spec import ExpertsSpec, ModelSpec, Renamings
from samesum.core.model.storage import Stored, require_tensor
from samesum.core.model.tensors import block_shapes, expert_prefix, layer_prefix, tensor_shape
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE

_RENAMINGS = (
    # What torch.compile, DDP, FSDP and activation checkpointing put before a module.
    (r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    # transformers adds or drops the base model's prefix as it loads.
    (r"^(model\.)*(?=(embed_tokens|layers|norm)\.)", "model."),
    (r"^model\.(?=lm_head\.)", ""),
)
# Tensors of a layer that hold several of ours, one below the other.
_STACKED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}
# And those that hold them for every expert, as transformers does in memory.
ALL_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def our_name(name: str, renamings: Renamings) -> str:
    for pattern, replacement in (*_RENAMINGS, *renamings):
        name = re.sub(pattern, replacement, name)
    return name


def _renamed(found: dict[str, Stored], renamings: Renamings) -> dict[str, Stored]:
    given: dict[str, str] = {}
    for name in found:
        if given.setdefault(ours := our_name(name, renamings), name) != name:
            raise InputError(f"tensors {given[ours]} and {name} both stand for {ours}")
    return {ours: found[name]._replace(saved_as=name) for ours, name in given.items()}


def _scales_apart(name: str, whole: Stored, experts: int, parts: int) -> list[Stored]:
    """Scales for the whole tensor, for each expert, for each part, or for rows and blocks."""
    if (size := math.prod(whole.shape)) in (1, experts, parts):
        return [whole.part(index * size // parts, ()) for index in range(parts)]
    if len(whole.shape) < 2 or whole.shape[0] != experts or whole.shape[1] % (each := parts // experts):
        raise InputError(f"tensor {name} has shape {list(whole.shape)}, which does not fit {experts} experts")
    shape = (whole.shape[1] // each, *whole.shape[2:])
    return [whole.part(index * math.prod(shape), shape) for index in range(parts)]


def _apart(whole: Stored, parts: list[str], spec: ModelSpec) -> dict[str, Stored]:
    shapes = [tensor_shape(spec, part) for part in parts]
    starts = accumulate(map(math.prod, shapes), initial=0)
    return {part: whole.part(start, shape) for part, start, shape in zip(parts, starts, shapes, strict=False)}


def _take_stacked(found: dict[str, Stored], name: str, parts: list[str], spec: ModelSpec) -> dict[str, Stored]:
    shapes = [tensor_shape(spec, part) for part in parts]
    require_tensor(found, name, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
    return _apart(found.pop(name), parts, spec)


def _take_experts(
    found: dict[str, Stored], name: str, parts: list[str], experts: int, spec: ModelSpec
) -> dict[str, Stored]:
    """With their scales."""
    outputs, inputs = tensor_shape(spec, parts[0])
    require_tensor(found, name, (experts, len(parts) // experts * outputs, inputs), may_be_fp8=bool(spec.quantization))
    views = _apart(whole := found.pop(name), parts, spec)
    for kind in (*WEIGHT_SCALES, *INPUT_SCALES):
        for scale in {f"{name}_{kind}", name + kind.removeprefix("weight")} & found.keys():
            stored = require_tensor(found, scale)
            scales = _scales_apart(stored.saved_as, stored, experts, len(parts))
            by_block = spec.quantization == BLOCKWISE and stored.shape[1:2] != whole.shape[1:2]
            del found[scale]
            if by_block and kind in WEIGHT_SCALES and len(parts) > experts and outputs % BLOCK:
                raise InputError(
                    f"tensor {stored.saved_as} has blocks that span gate_proj and up_proj; save the experts apart"
                )
            views |= {part.removesuffix("weight") + kind: view for part, view in zip(parts, scales, strict=True)}
    return views


def _take_joined(found: dict[str, Stored], layer: int, spec: ModelSpec) -> Iterator[dict[str, Stored]]:
    """Takes each tensor that holds several of ours out of `found`, and yields views of its parts."""
    prefix, block = layer_prefix(layer), spec.blocks[layer]
    for (joined, own), kind in product(_STACKED.items(), ("weight", "bias")):
        if (name := f"{prefix}{joined}.{kind}") in found and f"{own[0]}.{kind}" in block_shapes(block, spec.width):
            yield _take_stacked(found, name, [f"{prefix}{part}.{kind}" for part in own], spec)
    if not isinstance(mixer := block.mixer, ExpertsSpec):
        return
    for joined, own in ALL_EXPERTS.items():
        name = f"{prefix}mlp.experts.{joined}"
        parts = [expert_prefix(layer, expert) + part for expert in range(mixer.count) for part in own]
        if spec.interleaved_experts:
            yield from take_interleaved(found, name, parts, mixer.count, tensor_shape(spec, f"{parts[0]}.weight"))
        elif name in found:
            yield _take_experts(found, name, [f"{part}.weight" for part in parts], mixer.count, spec)


def under_our_names(found: dict[str, Stored], spec: ModelSpec) -> dict[str, Stored]:
    kept = {name: x for name, x in found.items() if not (spec.ignored and re.match(spec.ignored, our_name(name, ())))}
    found = _renamed(kept, spec.renamings)
    for layer in range(spec.layers):
        for views in _take_joined(found, layer, spec):
            if twice := min(views.keys() & found.keys(), default=None):
                raise InputError(f"tensor {twice} is given twice: alone, and as a part of {views[twice].saved_as}")
            found |= views
    return found
