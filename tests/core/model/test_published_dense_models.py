"""The published sizes of Phi, SmolLM3, Granite and Ministral give the tensors that transformers has."""

import copy

import pytest
import torch
import transformers

from samesum.core.model.family import read_spec
from samesum.core.model.names import joined_shapes, our_name
from samesum.core.model.tensors import parameter_count


def sizes(layers, width, hidden, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


LONG_ROPE = {
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
}
PHI_4_MINI = sizes(32, 3072, 8192, 24, 8, 200064) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}
GRANITE_8B = sizes(40, 4096, 12800, 32, 8, 49155) | {"tie_word_embeddings": True, "max_position_embeddings": 131072}
MINISTRAL_8B = sizes(36, 4096, 12288, 32, 8, 131072) | {"head_dim": 128, "max_position_embeddings": 32768}
MISTRAL_SMALL = sizes(40, 5120, 32768, 32, 8, 131072) | {"head_dim": 128, "sliding_window": None}
UNTIED_MISTRAL_3 = {"model_type": "mistral3", "tie_word_embeddings": False}
# Each model's config, the parameters of its text part, and its default context.
MODELS = {
    "Phi-3.5-mini": ({"model_type": "phi3"} | LONG_ROPE, 3_821_079_552, 4096),
    "Phi-4-mini": ({"model_type": "phi3"} | PHI_4_MINI | LONG_ROPE, 3_836_021_760, 4096),
    "phi-4": (
        {"model_type": "phi3", "max_position_embeddings": 16384} | sizes(40, 5120, 17920, 40, 10, 100352),
        14_659_507_200,
        16384,
    ),
    "SmolLM3-3B": ({"model_type": "smollm3", "max_position_embeddings": 65536}, 3_075_098_624, 65536),
    "granite-3.1-8b": ({"model_type": "granite"} | GRANITE_8B, 8_170_848_256, 131072),
    "Ministral-8B": ({"model_type": "ministral"} | MINISTRAL_8B, 8_019_808_256, 32768),
    "Mistral-Small-3.1": (UNTIED_MISTRAL_3 | {"text_config": MISTRAL_SMALL}, 23_572_403_200, 131072),
    "Ministral-3-8B": (UNTIED_MISTRAL_3 | {"text_config": {"model_type": "ministral3"}}, 8_489_553_920, 262144),
}


@pytest.mark.parametrize("name", MODELS)
def test_parameters_and_context(name):
    fields, parameters, context = MODELS[name]
    spec = read_spec(fields)
    assert (parameter_count(spec), spec.context) == (parameters, context)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_names_and_shapes_are_those_of_transformers(name):
    fields, _, _ = MODELS[name]
    spec = read_spec(fields)
    auto_model = transformers.AutoModelForImageTextToText if spec.ignored else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_model.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(fields)))
    assert joined_shapes(spec) == {
        our_name(name, spec.renamings): parameter.shape
        for name, parameter in model.named_parameters()
        if not name.startswith(("model.vision_tower.", "model.multi_modal_projector."))
    }
