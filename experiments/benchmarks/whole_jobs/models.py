"""The shapes of the models that whole jobs run on, and the folders from which engines load them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.lora import LoRA
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.adapters.peft_export import PeftExport
from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.model.checkpoint import ANY_FP8, open_checkpoint
from samesum.core.model.families import deepseek_v2, qwen3_5_moe_text, qwen3_5_text
from samesum.core.model.presets import CONFIGS
from samesum.core.model.source import ADAPTER_CONFIG
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import EMBEDDING, FINAL_NORM, tensor_shapes

ADAPTER = "adapter"  # its name, and that of its folder
LORA = LoRA(r=16)
END_TOKEN = "<end>"  # the token 0

_COMMON = {
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}
_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
}
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
_GEMMA3 = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "num_hidden_layers": 34,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "query_pre_attn_scalar": 256,
    "vocab_size": 262208,
}
_V2_LITE = {"architectures": ["DeepseekV2ForCausalLM"], "torch_dtype": "bfloat16", "moe_layer_freq": 1}
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 256}

MODELS: dict[str, dict[str, Any]] = {
    "llama8b": _COMMON | _LLAMA,
    "llama8b-fp8": _COMMON | _LLAMA,
    "qwen3moe": _COMMON | _QWEN3_MOE,
    "qwen3-1.7b": _COMMON | _QWEN3,
    "gemma3-4b": _COMMON | _GEMMA3,
    "deepseek-v2-lite": dict(deepseek_v2.FAMILY.defaults) | CONFIGS["deepseek-v2-lite"] | _V2_LITE,
    "qwen3.5-9b": dict(qwen3_5_text.FAMILY.defaults) | CONFIGS["qwen3.5-9b"],
    "qwen3.5-35b-a3b": dict(qwen3_5_moe_text.FAMILY.defaults) | CONFIGS["qwen3.5-35b-a3b"],
}
TINY = "tiny"  # It stands in for any of those on a CPU.


def quantization_of(model: str) -> str | None:
    """Return the `quantization` option of a model, which is the same for our engine and for vLLM."""
    return ANY_FP8 if model.endswith("-fp8") else None


def write_config(parent: Path, model: str) -> Path:
    """Make a folder in `parent` that has the model's name and its config.json, and return it."""
    folder = parent / model
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_COMMON | _QWEN3 | _TINY if model == TINY else MODELS[model]))
    return folder


def spec_of(model: str) -> ModelSpec:
    """Return the spec of the model with this name."""
    with tempfile.TemporaryDirectory() as parent:
        folder = write_config(Path(parent), model)
        return open_checkpoint(folder, load_format="dummy", quantization=quantization_of(model)).spec


def write_adapter(folder: Path, seed: int) -> None:
    """Add a random PEFT adapter, whose B is not zero, to the model in `folder`."""
    checkpoint = open_checkpoint(folder, load_format="dummy")
    adapted = LORA.resolve(checkpoint.spec)
    matrices = {}
    for name, term in dummy_adapter(checkpoint.spec, adapted, seed).items():
        matrices[name + LORA_A] = term.a
        matrices[name + LORA_B] = term.b
    export = PeftExport(checkpoint, checkpoint.fields["model_type"], adapted)
    (folder / ADAPTER).mkdir()
    (folder / ADAPTER / ADAPTER_CONFIG).write_text(json.dumps(export.config(use_rslora=LORA.use_rslora)))
    save_file(export.tensors(matrices), folder / ADAPTER / ADAPTER_WEIGHTS)


def write_weights(folder: Path, seed: int) -> None:
    """Add dummy weights to the model in `folder`, whose head is tied. Its logits have a deviation of about 1.

    The logits of the plain dummy weights are so far apart that a prompt's samples could agree for many tokens. We would
    then share those too, and do less work than on real answers.
    """
    checkpoint = open_checkpoint(folder, load_format="dummy", seed=seed)
    tensors = {name: checkpoint.read(name, "bfloat16") for name, _ in tensor_shapes(checkpoint.spec)}
    row_norm = np.linalg.norm(tensors[EMBEDDING][0].astype(np.float32))
    tensors[FINAL_NORM] = np.full_like(tensors[FINAL_NORM], 1 / row_norm)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def word_of(token: int) -> str:
    """Return the word for which the tokenizer of `write_tokenizer` gives this token."""
    return f"w{token}" if token else END_TOKEN


def write_tokenizer(folder: Path) -> None:
    """Add a tokenizer to the model in `folder`, which splits a text at its spaces and has a word for each token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word_of(token): token for token in range(spec_of(folder.name).vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=END_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN, "pad_token": END_TOKEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
