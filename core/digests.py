"""Digests of a job's inputs, which stay the same when a later version adds fields to the records among them.

Version 0.1.0 hashed each input's `repr`, and its journals must still resume. So a record is written as it was there,
followed by those of its newer fields that are not at their default. Hence a new field's default must mean what the
record meant without it, and must never change.
"""

import hashlib
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any

# The fields that each record had in 0.1.0, in their order there. Never add one: it would change every digest.
_ALWAYS_WRITTEN = {
    "ModelSpec": (
        "blocks width vocabulary context norm_eps norm_offset tied_head embedding_scale rounds_embedding_scale "
        "logit_scale logit_cap dtype quantization renamings ignored interleaved_experts"
    ),
    "BlockSpec": "attention mixer norm_eps residual_scale output_norms norm_offset",
    "AttentionSpec": (
        "heads kv_heads head_size rope scale qkv_bias out_bias qk_norm_eps qk_norm_offset window sinks latent"
    ),
    "LatentSpec": "kv_rank query_rank rope_size value_size norm_eps interleaved",
    "MlpSpec": "width bias activation",
    "ActivationSpec": "kind alpha limit",
    "ExpertsSpec": "count chosen width normalised shared bias activation leaves router",
    "RouterSpec": "sigmoid groups chosen_groups scale float32",
    "Rope": "theta scaling",
    "LinearScaling": "factor",
    "Llama3Scaling": "factor low_freq_factor high_freq_factor original_context",
    "YarnScaling": "factor original_context attention_factor beta_fast beta_slow truncate",
    "Settings": (
        "device dtype predicted bits_version tp dp enable_expert_parallel invariance order transport passes tuning "
        "enforce_eager cudagraph_capture_sizes enable_dbo dbo_decode_token_threshold dbo_prefill_token_threshold "
        "max_num_batched_tokens max_num_seqs kv_cache_tokens gpu_memory_utilization enable_prefix_caching timeout "
        "launcher"
    ),
    "Passes": "enable_sp sp_min_token_num fuse_gemm_comms fuse_allreduce_rms fusion_max_token_num prefer fused_ops",
    "Tuning": "comm_sms one_round_bytes two_round_bytes",
    "Order": "name size_limit above",
    "Request": (
        "prompt max_tokens end_tokens sampling stop_tokens stop_texts stops_as_transformers top_logprobs context"
    ),
    "Sampling": "shared stream",
    "Draw": "uniform scale inverse penalty lightest top_k top_p processed top",
}
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


def _defaults(record_class: Any) -> dict[str, Any]:
    """Map each field in the `repr` of a dataclass or a named tuple to its default, or to `MISSING`."""
    if not is_dataclass(record_class):
        return {name: record_class._field_defaults.get(name, MISSING) for name in record_class._fields}
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(record_class)
        if field.repr
    }


@cache
def _old_and_new_fields(record_class: type) -> tuple[list[str], dict[str, Any]]:
    """Return the fields that are always written, and the defaults of the others, sorted by name."""
    old_fields = _ALWAYS_WRITTEN.get(record_class.__name__, "").split()
    defaults = _defaults(record_class)
    return old_fields, {name: defaults[name] for name in sorted(defaults) if name not in old_fields}


def _record_text(record: Any) -> str:
    """Write a dataclass or a named tuple as its `repr` does, without the new fields that are at their default."""
    record_class: type = type(record)
    old_fields, new_defaults = _old_and_new_fields(record_class)
    changed = [name for name, default in new_defaults.items() if getattr(record, name) != default]
    parts = [f"{name}={stable_repr(getattr(record, name))}" for name in old_fields + changed]
    return f"{record_class.__name__}({', '.join(parts)})"


def stable_repr(value: Any) -> str:
    """Return a value's `repr`, but with the records in it, and in its lists, tuples and dicts, in their stable form."""
    value_type = type(value)
    if value_type in _SCALARS:
        return repr(value)
    if value_type is dict:
        return "{" + ", ".join(f"{key!r}: {stable_repr(item)}" for key, item in value.items()) + "}"
    if value_type in (list, tuple):
        if _SCALARS.issuperset(map(type, value)):  # a job may have millions of tokens, for which `repr` is faster
            return repr(value)
        items = ", ".join(map(stable_repr, value))
        if value_type is list:
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return _record_text(value) if is_named_tuple or is_dataclass(value) else repr(value)


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's `stable_repr`, in hexadecimal."""
    return hashlib.sha256(stable_repr(value).encode()).hexdigest()
