"""Reads TRL's settings for the sampler, and refuses those that would not be honoured."""

from collections.abc import Mapping
from typing import Any

from trl import GRPOConfig

from samesum.core.errors import InputError, require_positive_number
from samesum.core.settings.sampling_params import PROCESSED, SamplingParams

_OUR_SAMPLER = "samesum's engine samples"
_OUR_LAYERS = "the model computes with the engine's layers"

# These fields of `GRPOConfig` must keep their defaults, each for this reason.
REFUSED_FIELDS = {
    "cache_implementation": _OUR_SAMPLER,
    "use_transformers_paged": _OUR_SAMPLER,
    "use_transformers_continuous_batching": _OUR_SAMPLER,
    "transformers_continuous_batching_config": _OUR_SAMPLER,
    "vllm_mode": "each process has an engine of its own, and there is no server",
    "vllm_model_impl": _OUR_SAMPLER,
    "vllm_enable_sleep_mode": "the engine keeps its memory, which vllm_gpu_memory_utilization limits",
    "vllm_structured_outputs_regex": "the engine has no structured outputs",
    "vllm_tensor_parallel_size": "each process has an engine of its own, whose tp is among the engine_options",
    "cast_lm_head_to_fp32": "the head multiplies in the sampler's dtype, and its logits are float32 already",
    "use_liger_kernel": _OUR_LAYERS,
    "torch_compile": _OUR_LAYERS,
    "neftune_noise_alpha": "the sampler adds no noise",
}
_REFUSED_ARGUMENTS = {
    "quantization_config": "a quantised model cannot be patched",
    "rollout_func": f"{_OUR_SAMPLER}, and tools and environment_factory give it several turns",
}

FILTERS = ("top_k", "top_p", "min_p", "repetition_penalty")
# The field of `SamplingParams` for each of the `generation_kwargs`, under transformers' names and vLLM's.
_GENERATION_KEYWORDS = {name: name for name in ("temperature", *FILTERS, "max_tokens", "stop", "stop_token_ids")} | {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
}


def require_supported_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise `InputError` for an argument of TRL's trainer that would not be honoured."""
    for name, reason in _REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise InputError(f"{name} is not supported, as {reason}; drop it")


def require_supported_config(config: GRPOConfig) -> None:
    """Raise `InputError` for a field of the config that would not be honoured."""
    for name, reason in REFUSED_FIELDS.items():
        value = getattr(config, name)
        if value and value != getattr(GRPOConfig, name):
            raise InputError(f"{name}={value!r:.40} is not supported, as {reason}; drop it")
    if config.deepspeed or config.deepspeed_plugin:
        raise InputError("deepspeed is not supported; use DDP")
    if config.fsdp or config.distributed_state.distributed_type == "FSDP":
        raise InputError("fsdp is not supported; use DDP, and for a large model PEFT")
    if config.parallelism_config and config.parallelism_config.non_data_parallel_size > 1:
        raise InputError("a parallelism_config that splits the model is not supported; use DDP")
    sampling_params(config, end_tokens=[], context=1)


def sampling_params(config: GRPOConfig, *, end_tokens: list[int], context: int) -> SamplingParams:
    """Return the settings that the config samples with. As in TRL, its `generation_kwargs` go before its fields.

    Args:
        config: TRL's settings.
        end_tokens: The tokens that end a completion.
        context: The model's longest sequence, which limits a completion if the config does not.
    """
    settings = {name: getattr(config, name) for name in ("temperature", *FILTERS)}
    settings |= {"max_tokens": config.max_completion_length, "stop_token_ids": end_tokens}
    for keyword, value in (config.generation_kwargs or {}).items():
        if keyword in _GENERATION_KEYWORDS:
            settings[_GENERATION_KEYWORDS[keyword]] = value
        elif not (keyword == "do_sample" and value):
            raise InputError(
                f"{keyword}={value!r:.40} in generation_kwargs is not supported; use {', '.join(_GENERATION_KEYWORDS)}"
            )
    require_positive_number("the temperature", settings["temperature"])
    settings = {name: value for name, value in settings.items() if value is not None}
    settings.setdefault("max_tokens", context)
    return SamplingParams(**settings, ignore_eos=True, logprobs_mode=PROCESSED)


def sampler_dtype(config: GRPOConfig, mixed_precision: str, weights_dtype: str) -> str:
    """Return the dtype that the model computes in, under accelerate's `mixed_precision`."""
    if mixed_precision == "fp8":
        raise InputError("mixed_precision='fp8' is not supported; use bf16")
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(mixed_precision, weights_dtype)
    for name, eval_dtype in (("bf16_full_eval", "bfloat16"), ("fp16_full_eval", "float16")):
        if getattr(config, name) and eval_dtype != dtype:
            raise InputError(f"{name} is not supported, as the sampler computes in {dtype}; drop it")
    return dtype
