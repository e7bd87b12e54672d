"""Remembers the context that an adapter was trained in, which for LongRoPE says which angles it has learned.

adapter_config.json has no field for it. A trainer's run has it in its manifest, and a patched model saves it in a file
beside the adapter. In memory it is an attribute of the state dict or of the patched model.
"""

import json
from pathlib import Path

from samesum.core.errors import require_positive, warn
from samesum.core.model.context import takes_long_angles
from samesum.core.model.source import Source
from samesum.core.model.spec import ModelSpec
from samesum.core.training.folder import MANIFEST
from samesum.core.training.saved import options_in

CONTEXT_FILE = "samesum_context.json"
CONTEXT_ATTRIBUTE = "samesum_context"


def save_context(folder: Path, spec: ModelSpec) -> None:
    """Write the spec's context into an adapter's folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONTEXT_FILE).write_text(json.dumps({"max_model_len": spec.context}))


def saved_context(adapter: Source, spec: ModelSpec) -> int | None:
    """Return the context that a saved adapter was trained in, or None if that is unknown or chooses no angles."""
    if spec.long_context is None:
        return None
    if adapter.find(MANIFEST) and (options := options_in(adapter.folder)):
        return options.get("max_model_len") or spec.long_context.above
    if fields := adapter.json(CONTEXT_FILE):
        return require_positive(f"max_model_len in {CONTEXT_FILE}", fields.get("max_model_len"))
    return None


def warn_of_other_angles(adapter_name: str, trained_context: int | None, spec: ModelSpec) -> None:
    """Warn if the spec has other angles than those of the context that an adapter was trained in."""
    was_long = takes_long_angles(spec, trained_context)
    if trained_context and was_long != takes_long_angles(spec, spec.context):
        warn(
            f"{adapter_name} was trained with the angles of LongRoPE's {'long' if was_long else 'short'} context, "
            f"and a max_model_len of {spec.context} chooses the others; give max_model_len={trained_context}"
        )
