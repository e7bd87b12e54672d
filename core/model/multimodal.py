"""The text part of a multimodal checkpoint: where its config and its tensors are, and what lies beside them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samesum.core.errors import InputError
from samesum.core.model.spec import ModelSpec

ARCHITECTURE_SUFFIX = "ForConditionalGeneration"
# From our names to the modules of transformers' multimodal model.
IN_MODEL = ((r"^model\.", "model.language_model."),)
# From those, and from the older names that its files may have, to ours.
_RENAMINGS = (
    (r"^language_model\.(?=lm_head\.)", ""),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
)
_VISION = r"(model\.)?(vision_tower|multi_modal_projector)\."


def text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a multimodal config's `text_config`, with the outer config's dtype and tying of the head."""
    text_config = fields.get("text_config") or {}
    if not isinstance(text_config, dict):
        raise InputError(f"text_config is {text_config!r:.80}; use an object")
    inherited = ("dtype", "torch_dtype", "tie_word_embeddings")
    return text_config | {name: fields[name] for name in inherited if fields.get(name) is not None}


def as_text_part(spec: ModelSpec) -> ModelSpec:
    """Return a spec that also finds its tensors under `language_model`, and ignores a vision tower and its projector.

    The spec's `ignored` adds any other parts. A trainer copies all ignored tensors into its saves.
    """
    ignored = f"{_VISION}|{spec.ignored}" if spec.ignored else _VISION
    return replace(spec, renamings=(*_RENAMINGS, *spec.renamings), ignored=ignored)
