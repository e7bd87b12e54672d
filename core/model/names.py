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
from samesum.core.model.tensors import Shape, block_shapes, expert_prefix, layer_prefix, tensor_shape, tensor_shapes
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE

_RENAMINGS = (
    # What torch.compile, DDP, FSDP and activation checkpointing put before a module.
    (r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    # transformers adds or drops the base model's prefix as it loads.
    (r"^(model\.)*(?=(embed_tokens|layers|norm)\.)", "model."),
    (r"^model\.(?=lm_head\.)", ""),
)
# Tensors of a layer that hold several of ours, stacked along their rows.
STACKED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}
# Tensors that hold these projections for all experts, as transformers keeps them in memory.
ALL_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def apply_renamings(name: str, renamings: Renamings) -> str:
    """Return a name after each of the `renamings` in turn."""
    for pattern, replacement in renamings:
        name = re.sub(pattern, replacement, name)
    return name


def our_name(name: str, renamings: Renamings) -> str:
    """Return our name for a saved tensor, after the common renamings and a family's `renamings`."""
    return apply_renamings(name, (*_RENAMINGS, *renamings))


def parts_of_joined(name: str) -> list[str]:
    """Return our names for what a stacked module or its tensor holds, in order. Any other name stands for itself."""
    for joined, parts in STACKED.items():
        if f".{joined}." in f"{name}.":
            return [name.replace(joined, part) for part in parts]
    return [name]


def joined_name(spec: ModelSpec, name: str) -> str:
    """Return the name of the stacked module or tensor that holds this one in transformers, or else `name` itself."""
    if spec.joined_projections:
        for joined, parts in STACKED.items():
            for part in parts:
                if f".{part}." in f"{name}.":
                    return name.replace(part, joined)
    return name


def joined_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Return the shapes of a model's tensors, with those stacked that its spec says transformers holds joined."""
    shapes: dict[str, Shape] = {}
    for name, shape in tensor_shapes(spec):
        joined = joined_name(spec, name)
        earlier_rows = shapes[joined][0] if joined in shapes else 0
        shapes[joined] = (earlier_rows + shape[0], *shape[1:])
    return shapes


def _renamed(tensors: dict[str, Stored], renamings: Renamings) -> dict[str, Stored]:
    """Return the tensors under our names. Each keeps its old name in `saved_as`, for error messages."""
    renamed: dict[str, Stored] = {}
    for saved_name, tensor in tensors.items():
        name = our_name(saved_name, renamings)
        if name in renamed:
            raise InputError(f"tensors {renamed[name].saved_as} and {saved_name} both stand for {name}")
        renamed[name] = tensor._replace(saved_as=saved_name)
    return renamed


def _split_scales(name: str, whole: Stored, experts: int, parts: int) -> list[Stored]:
    """Split the scales of a tensor that holds all experts into a view for each of its `parts`.

    There may be one scale for the whole tensor, one for each expert, one for each part, or scales by row or block.
    """
    size = math.prod(whole.shape)
    if size in (1, experts, parts):
        return [whole.part(index * size // parts, ()) for index in range(parts)]
    parts_per_expert = parts // experts
    if len(whole.shape) < 2 or whole.shape[0] != experts or whole.shape[1] % parts_per_expert:
        raise InputError(f"tensor {name} has shape {list(whole.shape)}, which does not fit {experts} experts")
    shape = (whole.shape[1] // parts_per_expert, *whole.shape[2:])
    return [whole.part(index * math.prod(shape), shape) for index in range(parts)]


def _split(whole: Stored, parts: list[str], spec: ModelSpec) -> dict[str, Stored]:
    """Return views of the tensors named in `parts`, which lie one after the other in `whole`."""
    shapes = [tensor_shape(spec, part) for part in parts]
    starts = accumulate(map(math.prod, shapes), initial=0)
    return {part: whole.part(start, shape) for part, start, shape in zip(parts, starts, shapes, strict=False)}


def _split_stacked_scales(scales: Stored, outputs: list[int]) -> list[Stored]:
    """Split the scales of a stacked FP8 weight into a view for each of its parts, which have so many `outputs`.

    There may be one scale for the whole weight, or scales by row or block.
    """
    if math.prod(scales.shape) == 1:
        return [scales] * len(outputs)
    rows_per_scale = 1 if scales.shape[0] == sum(outputs) else BLOCK
    if any(size % rows_per_scale for size in outputs) or scales.shape[0] * rows_per_scale != sum(outputs):
        raise InputError(
            f"tensor {scales.saved_as} has shape {list(scales.shape)}, which does not split into projections with "
            f"{outputs} outputs; save them apart"
        )
    shapes = [(size // rows_per_scale, *scales.shape[1:]) for size in outputs]
    starts = accumulate(map(math.prod, shapes), initial=0)
    return [scales.part(start, shape) for start, shape in zip(starts, shapes, strict=False)]


def _take_stacked(tensors: dict[str, Stored], name: str, parts: list[str], spec: ModelSpec) -> dict[str, Stored]:
    """Remove a stacked tensor from `tensors`, with any FP8 scales, and return views of its `parts` and of theirs."""
    shapes = [tensor_shape(spec, part) for part in parts]
    outputs = [shape[0] for shape in shapes]
    may_be_fp8 = bool(spec.quantization) and name.endswith(".weight")
    require_tensor(tensors, name, (sum(outputs), *shapes[0][1:]), may_be_fp8=may_be_fp8)
    views = _split(tensors.pop(name), parts, spec)
    for kind in (*WEIGHT_SCALES, *INPUT_SCALES) if may_be_fp8 else ():
        if (scale_name := name.removesuffix("weight") + kind) in tensors:
            scales = _split_stacked_scales(tensors.pop(scale_name), outputs)
            views |= {part.removesuffix("weight") + kind: view for part, view in zip(parts, scales, strict=True)}
    return views


def _take_experts(
    tensors: dict[str, Stored], name: str, parts: list[str], experts: int, spec: ModelSpec
) -> dict[str, Stored]:
    """Remove a tensor that holds all experts from `tensors`, with its FP8 scales, and return views of their parts."""
    outputs, inputs = tensor_shape(spec, parts[0])
    parts_per_expert = len(parts) // experts
    require_tensor(tensors, name, (experts, parts_per_expert * outputs, inputs), may_be_fp8=bool(spec.quantization))
    whole = tensors.pop(name)
    views = _split(whole, parts, spec)
    for kind in (*WEIGHT_SCALES, *INPUT_SCALES):
        spellings = {f"{name}_{kind}", name + kind.removeprefix("weight")}
        for scale_name in spellings & tensors.keys():
            stored = require_tensor(tensors, scale_name)
            scales = _split_scales(stored.saved_as, stored, experts, len(parts))
            by_block = spec.quantization == BLOCKWISE and stored.shape[1:2] != whole.shape[1:2]
            del tensors[scale_name]
            if by_block and kind in WEIGHT_SCALES and len(parts) > experts and outputs % BLOCK:
                raise InputError(
                    f"tensor {stored.saved_as} has blocks that span gate_proj and up_proj; save the experts apart"
                )
            views |= {part.removesuffix("weight") + kind: view for part, view in zip(parts, scales, strict=True)}
    return views


def stacked_experts(spec: ModelSpec) -> Iterator[tuple[str, Shape, list[str]]]:
    """Yield the name and shape of each tensor in which transformers holds all of a layer's experts, and its parts."""
    for layer, block in enumerate(spec.blocks):
        if not isinstance(block.mixer, ExpertsSpec):
            continue
        experts = block.mixer.count
        for joined, kinds in ALL_EXPERTS.items():
            name = f"{layer_prefix(layer)}mlp.experts.{joined}"
            projections = [expert_prefix(layer, expert) + kind for expert in range(experts) for kind in kinds]
            part_outputs, inputs = tensor_shape(spec, f"{projections[0]}.weight")
            outputs = len(kinds) * part_outputs
            shape = (experts, inputs, outputs) if spec.interleaved_experts else (experts, outputs, inputs)
            yield name, shape, [f"{projection}.weight" for projection in projections]
            if block.mixer.bias:
                yield f"{name}_bias", (experts, outputs), [f"{projection}.bias" for projection in projections]


def _take_joined(tensors: dict[str, Stored], layer: int, spec: ModelSpec) -> Iterator[dict[str, Stored]]:
    """Remove each tensor of a layer that holds several of ours from `tensors`, and yield views of its parts."""
    prefix = layer_prefix(layer)
    block = spec.blocks[layer]
    for (joined, projections), kind in product(STACKED.items(), ("weight", "bias")):
        name = f"{prefix}{joined}.{kind}"
        if name in tensors and f"{projections[0]}.{kind}" in block_shapes(block, spec.width):
            yield _take_stacked(tensors, name, [f"{prefix}{part}.{kind}" for part in projections], spec)
    if not isinstance(block.mixer, ExpertsSpec):
        return
    experts = block.mixer.count
    for joined, expert_projections in ALL_EXPERTS.items():
        name = f"{prefix}mlp.experts.{joined}"
        parts = [expert_prefix(layer, expert) + part for expert in range(experts) for part in expert_projections]
        if spec.interleaved_experts:
            yield from take_interleaved(tensors, name, parts, experts, tensor_shape(spec, f"{parts[0]}.weight"))
        elif name in tensors:
            yield _take_experts(tensors, name, [f"{part}.weight" for part in parts], experts, spec)


def under_our_names(tensors: dict[str, Stored], spec: ModelSpec) -> dict[str, Stored]:
    """Return the tensors under our names, with joined ones split into views, and without those the spec ignores."""
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if not (spec.ignored and re.match(spec.ignored, our_name(name, ())))
    }
    tensors = _renamed(kept, spec.renamings)
    for layer in range(spec.layers):
        for views in _take_joined(tensors, layer, spec):
            if repeated := min(views.keys() & tensors.keys(), default=None):
                raise InputError(
                    f"tensor {repeated} is given twice: alone, and as a part of {views[repeated].saved_as}"
                )
            tensors |= views
    return tensors
