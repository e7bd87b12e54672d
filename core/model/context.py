"""Sets a model's context from `max_model_len`, which for LongRoPE also chooses the angles.

transformers changes LongRoPE's angles once any sequence of a batch outgrows the short context. A token's result would
then depend on the tokens after it and on its batch. So here the angles are chosen once, as the model is opened.
"""

from dataclasses import replace
from typing import Any

from samesum.core.errors import InputError, require_positive
from samesum.core.model.spec import AttentionSpec, BlockSpec, ModelSpec
from samesum.core.numerics.rope import LongRopeScaling

_ROPE_FIELDS = ("rope_scaling", "rope_parameters")  # the two names of a config's RoPE parameters


def takes_long_angles(spec: ModelSpec, max_model_len: int | None) -> bool:
    """Say whether this `max_model_len` gives the model the angles of its long context."""
    return bool(spec.long_context and max_model_len and max_model_len > spec.long_context.above)


def _with_scaling(block: BlockSpec, scaling: LongRopeScaling) -> BlockSpec:
    """Return the block with this scaling in place of its own, if it has LongRoPE."""
    attention = block.attention
    if isinstance(attention, AttentionSpec) and isinstance(attention.rope.scaling, LongRopeScaling):
        return replace(block, attention=replace(attention, rope=replace(attention.rope, scaling=scaling)))
    return block


def with_context(spec: ModelSpec, max_model_len: int | None) -> ModelSpec:
    """Return a family's spec with a context of `max_model_len`, if that is given, and with the angles for it."""
    if max_model_len is None:
        return spec
    context = require_positive("--max-model-len", max_model_len)
    long_context = spec.long_context
    longest = long_context.up_to if long_context else spec.context
    if context > longest:
        raise InputError(f"--max-model-len is {context}; use 1 to the model's {longest}")
    if long_context and takes_long_angles(spec, context):
        blocks = {block: _with_scaling(block, long_context.scaling) for block in spec.block_counts}
        spec = replace(spec, blocks=tuple(blocks[block] for block in spec.blocks))
    return replace(spec, context=context)


def longer_context_advice(spec: ModelSpec) -> str:
    """Return words for the end of an error about a sequence's length, if a long context is there but not in use."""
    if spec.long_context is None or takes_long_angles(spec, spec.context):
        return ""
    return f"; a max_model_len of up to {spec.long_context.up_to} chooses the model's long context"


def with_chosen_angles(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of a config.json, changed so that any reader gives every sequence the spec's angles.

    In the long context, the long factors replace the short ones. In the short context nothing needs to change.
    """
    if not takes_long_angles(spec, spec.context):
        return fields
    changed = dict(fields)
    for name in _ROPE_FIELDS:
        if isinstance(parameters := fields.get(name), dict) and "long_factor" in parameters:
            changed[name] = parameters | {"short_factor": parameters["long_factor"]}
    return changed
