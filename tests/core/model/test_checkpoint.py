import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samesum import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.presets import PRESETS
from samesum.core.model.tensors import parameter_count
from samesum.testing import assert_same_bits
from tests.checkpoints import FIELDS, save_small

UP = "model.layers.1.mlp.up_proj.weight"


def test_the_presets_have_the_published_parameter_counts():
    assert parameter_count(PRESETS["llama-3.1-8b"]) == 8_030_261_248
    assert parameter_count(PRESETS["llama-3.3-70b"]) == 70_553_706_496


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4}}, "rope_type 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": -1}}, "factor is -1"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_type": "linear"}}, "by layer type"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"sliding_window": 127}, "sliding_window of 127"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_key_value_heads": 2}, "no multiple"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_by_name(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(FIELDS | change))
    with pytest.raises(InputError, match=cause):
        open_checkpoint(tmp_path, load_format="dummy")


def test_a_slice_of_dummy_weights_is_a_slice_of_the_whole():
    checkpoint = open_checkpoint("tiny")
    whole = checkpoint.read(UP, "bfloat16")
    assert_same_bits(checkpoint.read(UP, "bfloat16", slice(5, 70), slice(3, 40)), whole[5:70, 3:40])
    assert len(np.unique(whole.astype(np.float32), axis=0)) == len(whole)
    assert (open_checkpoint("tiny", seed=1).read(UP, "bfloat16") != whole).any()


def test_weights_in_several_files_are_found_by_their_index(tmp_path):
    weights = load_file(single := save_small(tmp_path) / "model.safetensors")
    single.unlink()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_bits(open_checkpoint(tmp_path).read(UP, "float32", columns=slice(2, 9)), weights[UP][:, 2:9])


def test_a_config_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(tmp_path):
    clean = open_checkpoint(save_small(tmp_path)).spec
    (tmp_path / "config.json").write_text(json.dumps(FIELDS, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(tmp_path).spec == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({UP: None}, f"tensor {UP} is missing"),
        ({"lm_head.weight": None}, "tensor lm_head.weight is missing"),
        ({UP: np.zeros((3, 3), np.float32)}, rf"tensor {UP} has shape \[3, 3\]"),
        ({"model.norm.weight": np.zeros(FIELDS["hidden_size"], np.int8)}, "model.norm.weight: dtype 'I8'"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        open_checkpoint(save_small(tmp_path, change))


def test_pickled_weights_are_not_read(tmp_path):
    (save_small(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled"):
        open_checkpoint(tmp_path)
    assert open_checkpoint(tmp_path, load_format="dummy", layers=5).spec.layers == 5
