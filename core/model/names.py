"""The other names and layouts under which transformers, trainers and quantisers hand over a model's tensors."""

import math
import re

from samesum.core.errors import InputError
from samesum.core.model.config import ModelConfig
from samesum.core.model.fp8_formats import INPUT_SCALES, WEIGHT_SCALES
from samesum.core.model.storage import Stored, require_tensor
from samesum.core.model.tensors import fused_experts, tensor_shape
from samesum.core.numerics.fp8 import BLOCK, BLOCKWISE

_RENAMINGS = (
    # What torch.compile, DDP, FSDP and activation checkpointing put before a module.
    (r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    # transformers adds or drops the base model's prefix as it loads.
    (r"^(model\.)*(?=(embed_tokens|layers|norm)\.)", "model."),
    (r"^model\.(?=lm_head\.)", ""),
    (r"\.block_sparse_moe\.(?=experts\.\d)", ".mlp."),
)


def _renamed(found: dict[str, Stored]) -> dict[str, Stored]:
    given: dict[str, str] = {}
    for name in found:
        ours = name
        for pattern, replacement in _RENAMINGS:
            ours = re.sub(pattern, replacement, ours)
        if given.setdefault(ours, name) != name:
            raise InputError(f"tensors {given[ours]} and {name} both stand for {ours}")
    return {ours: found[name] for ours, name in given.items()}


def _scales_apart(name: str, whole: Stored, experts: int, parts: int) -> list[Stored]:
    """Scales for the whole tensor, for each expert, for each part, or for rows and blocks."""
    if (size := math.prod(whole.shape)) in (1, experts, parts):
        return [whole.part(index * size // parts, ()) for index in range(parts)]
    if len(whole.shape) < 2 or whole.shape[0] != experts or whole.shape[1] % (each := parts // experts):
        raise InputError(f"tensor {name} has shape {list(whole.shape)}, which does not fit {experts} experts")
    return [whole.part(index, (whole.shape[1] // each, *whole.shape[2:])) for index in range(parts)]


def _parts(found: dict[str, Stored], name: str, parts: list[str], config: ModelConfig) -> dict[str, Stored]:
    """Takes a tensor of all experts out of `found`, with its scales, and gives views of its parts."""
    whole, each = found.pop(name), tensor_shape(config, parts[0])
    views = {part: whole.part(index, each) for index, part in enumerate(parts)}
    if len(whole.shape) < 3:  # the router
        return views
    experts, stem = whole.shape[0], name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    for kind in (*WEIGHT_SCALES, *INPUT_SCALES):
        for scale in {stem + kind, name + kind.removeprefix("weight")} & found.keys():
            scales = _scales_apart(scale, require_tensor(found, scale), experts, len(parts))
            rows = found.pop(scale).shape[1:2]
            by_block = config.quantization == BLOCKWISE and rows != whole.shape[1:2]
            if by_block and kind in WEIGHT_SCALES and len(parts) > experts and each[0] % BLOCK:
                raise InputError(f"tensor {scale} has blocks that span gate_proj and up_proj; save the experts apart")
            views |= {part.removesuffix("weight") + kind: view for part, view in zip(parts, scales, strict=True)}
    return views


def under_our_names(found: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    found = _renamed(found)
    for name, shape, parts in fused_experts(config):
        if name in found:
            require_tensor(found, name, shape, may_be_fp8=bool(config.quantization))
            views = _parts(found, name, parts, config)
            if both := views.keys() & found.keys():
                raise InputError(f"tensor {min(both)} is given twice: alone, and as a part of {name}")
            found |= views
    return found
