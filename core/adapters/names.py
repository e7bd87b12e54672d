"""The projections that an adapter can apply to, and the names of its matrices."""

import re
from functools import lru_cache

from samesum.core.model.spec import BlockSpec, ModelSpec
from samesum.core.model.spec.token_mixers.latent import ABSORBED
from samesum.core.model.tensors import block_shapes, layer_prefix

LORA_A = ".lora_A.weight"  # follows a projection's name, for its A of [rank K]
LORA_B = ".lora_B.weight"  # and for its B of [N rank]


@lru_cache(maxsize=16)
def _adaptable_in_block(block: BlockSpec, width: int) -> dict[str, tuple[int, int]]:
    """Return the [N K] of a block's projections, by their names without the layer's prefix."""
    return {
        name.removesuffix(".weight"): (shape[0], shape[1])
        for name, shape in block_shapes(block, width).items()
        if len(shape) == 2 and not name.endswith(f".{ABSORBED}.weight")
    }


def adaptable(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Return the [N K] of each projection that can take an adapter, by name, in the order of the model's tensors.

    Those are all the matrices in the blocks, the routers among them, except latent attention's absorbed one.
    """
    return {
        layer_prefix(layer) + name: shape
        for layer, block in enumerate(spec.blocks)
        for name, shape in _adaptable_in_block(block, spec.width).items()
    }


def why_not_adaptable(name: str) -> str | None:
    """Return the reason why a module of this name takes no adapter in any model, or None if there is none."""
    if re.search(rf"(^|\.){ABSORBED}($|\.)", name):
        return f"an adapter on {ABSORBED} is not supported, since latent attention absorbs it into queries and results"
    if re.search(r"(^|\.)(embed_tokens|lm_head)($|\.)", name):
        return "an adapter on the embedding or the head is not supported"
    return None


def projection_of(tensor: str) -> str | None:
    """Return the projection whose A or B has this name, or None for a tensor of the base model."""
    return tensor[: -len(LORA_A)] if tensor.endswith((LORA_A, LORA_B)) else None
