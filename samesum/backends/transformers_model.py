"""A checkpoint as a model of transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.names import ALL_EXPERTS, our_name
from samesum.core.model.spec import MlpSpec, ModelSpec
from samesum.core.model.tensors import HEAD, tensor_shapes
from samesum.core.numerics.formats import dtype_name
from samesum.torch_backend.arrays import to_torch


def preset_config(spec: ModelSpec) -> Any:
    """A preset computes what Llama does, or with experts, Mixtral, or with a norm of each head too, Qwen3-MoE."""
    attention, mixer = spec.blocks[0].attention, spec.blocks[0].mixer
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": attention.rope.theta}
    if attention.rope.scaling:
        rope |= asdict(attention.rope.scaling) | {"rope_type": "llama3"}
        rope["original_max_position_embeddings"] = int(rope.pop("original_context"))
    fields = {
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.width,
        "intermediate_size": mixer.width,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "vocab_size": spec.vocabulary,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "rope_parameters": rope,
        "attn_implementation": "sdpa",
    }
    if isinstance(mixer, MlpSpec):
        config = transformers.LlamaConfig(**fields | {"hidden_size": attention.heads})
        config.hidden_size = spec.width  # it would refuse one that the heads do not divide, though it runs it
        return config
    if attention.qk_norm_eps:
        sizes = {"num_experts": mixer.count, "num_experts_per_tok": mixer.chosen, "moe_intermediate_size": mixer.width}
        return transformers.Qwen3MoeConfig(**fields | sizes, norm_topk_prob=True)
    return transformers.MixtralConfig(**fields, num_local_experts=mixer.count, num_experts_per_tok=mixer.chosen)


@contextmanager
def _quietly() -> Iterator[None]:
    """We have already said what there is to say about the checkpoint."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@torch.no_grad()
def _with_dummy_weights(model: Any, checkpoint: Checkpoint) -> Any:
    known = dict(tensor_shapes(checkpoint.spec))
    for theirs, parameter in model.state_dict(keep_vars=True).items():
        if theirs == HEAD and checkpoint.spec.tied_head:
            continue
        parent, _, last = (name := our_name(theirs, checkpoint.spec.renamings)).rpartition(".")
        names = [name]
        if parameter.dim() == 3:
            names = [f"{parent}.{e}.{part}.weight" for e in range(len(parameter)) for part in ALL_EXPERTS.get(last, ())]
        if not (names and known.keys() >= set(names)):
            raise InputError(f"there are no dummy weights for transformers' {theirs}; use a checkpoint")
        values = np.concatenate([checkpoint.read(x, dtype_name(parameter.dtype)) for x in names])
        parameter.copy_(to_torch(values).view_as(parameter))
    return model


def load_model(checkpoint: Checkpoint, dtype: str) -> Any:
    """transformers reads the files by itself, so a fault of our own reader shows too."""
    spec, fields, kind = checkpoint.spec, checkpoint.fields, transformers.AutoModelForCausalLM
    if fields and fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no model_type {fields['model_type']!r}")
    attention = "eager" if any(block.attention.sinks for block in spec.block_counts) else "sdpa"
    options = {"dtype": getattr(torch, dtype), "attn_implementation": attention, "trust_remote_code": False}
    with _quietly():
        try:
            config = transformers.AutoConfig.for_model(**_with_layers(fields, spec)) if fields else preset_config(spec)
        except (StrictDataclassError, ValueError) as error:
            raise InputError(f"transformers refuses the config: {' '.join(str(error).split())}") from None
        if checkpoint.files:
            return kind.from_pretrained(checkpoint.folder, config=config, use_safetensors=True, **options).eval()
        return _with_dummy_weights(kind.from_config(config, **options), checkpoint).eval()


def _with_layers(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """For `--layers`."""
    if text := fields.get("text_config"):
        return fields | {"text_config": _with_layers(text, spec)}
    cut = fields | {"num_hidden_layers": spec.layers}
    if kinds := fields.get("layer_types"):
        cut["layer_types"] = (kinds * spec.layers)[: spec.layers]
    return cut
