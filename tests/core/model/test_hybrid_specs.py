"""The configs of the families with gated delta layers, their shards, and what `plan` says of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from samesum import InputError
from samesum.core.model.family import read_spec
from samesum.core.model.names import under_our_names
from samesum.core.model.presets import PRESETS, preset
from samesum.core.model.shards import Shard
from samesum.core.model.spec import GatedDeltaSpec
from samesum.core.model.storage import Stored
from samesum.core.model.tensors import parameter_count, tensor_shapes
from tests.hybrids import HYBRIDS

ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
TEXT = {
    "attn_output_gate": True,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 16,
    "rope_parameters": ROPE,
    "vocab_size": 248320,
}
DENSE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
SPARSE = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
SPARSE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
PUBLISHED = {
    "qwen3.5-9b": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": TEXT | DENSE,
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": TEXT | SPARSE,
    },
    "qwen3-next-80b": {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], "rope_theta": 1e7},
}


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("qwen3.5-9b", 8_953_803_264), ("qwen3.5-35b-a3b", 34_660_610_688), ("qwen3-next-80b", 79_674_391_296)],
)
def test_published_configs_give_the_published_sizes_and_the_presets(model, parameters):
    spec = read_spec(PUBLISHED[model])
    assert parameter_count(spec) == parameters
    assert spec == PRESETS.get(model, spec)


@pytest.mark.slow
@pytest.mark.parametrize("model", PUBLISHED)
def test_the_tensors_of_transformers_at_the_published_sizes_resolve_to_ours(model):
    fields = json.loads(json.dumps(PUBLISHED[model]))
    fields.get("text_config", fields)["num_hidden_layers"] = 4
    spec = read_spec(fields)
    with torch.device("meta"):
        theirs = getattr(transformers, fields["architectures"][0])(transformers.AutoConfig.for_model(**fields))
    shapes = {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
    shapes["mtp.layers.0.input_layernorm.weight"] = (spec.width,)
    tensors = under_our_names({name: Stored(Path(), 0, "BF16", shape) for name, shape in shapes.items()}, spec)
    assert {name: stored.shape for name, stored in tensors.items()} == dict(tensor_shapes(spec))


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_field_that_is_left_out_means_what_it_does_in_transformers(family):
    model_type = HYBRIDS[family]["model_type"]
    assert read_spec({"model_type": model_type}) == read_spec(transformers.AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim is 3; only 4"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim is 256; it must be a multiple of 8 and at most 128"),
        ({"linear_num_key_heads": 2}, "9 linear value heads are no multiple of 2"),
        ({"layer_types": ["sliding_attention"]}, "layer_types: 'sliding_attention'"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        read_spec(HYBRIDS["qwen3_5"] | change)


def test_a_deeper_preset_keeps_the_pattern_of_its_layers():
    blocks = preset("qwen3.5-9b", 38).blocks
    assert [isinstance(block.attention, GatedDeltaSpec) for block in blocks[-6:]] == [True] * 3 + [False, True, True]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_ranks_hold_each_row_once_besides_the_copies_of_key_heads(family, ranks):
    mixer = read_spec(HYBRIDS[family]).blocks[0].token_mixer
    by_rank = [mixer.input_rows(Shard(ranks, rank)) for rank in range(ranks)]
    assert any(block.copied for rows in by_rank for blocks in rows.values() for block in blocks)
    for name in by_rank[0]:
        held = [row for rows in by_rank for block in rows[name] for row in block.rows[block.copied :]]
        outputs, _ = mixer.tensor_shapes(8, Shard())[f"linear_attn.{name}.weight"]
        assert np.array_equal(np.sort(held), np.arange(outputs))


def test_plan_shows_both_kinds_of_heads_and_counts_the_states(samesum):
    plan = json.loads(samesum("plan", "--model", "qwen3.5-9b", "--tp", 2, "--train", "--json").out)
    row = plan["ranks"][1]
    assert (row["heads"], row["delta_heads"], row["delta_key_heads"]) == ([8, 16], [16, 32], [8, 16])
    assert row["kv_bytes_per_token"] == 8 * 2 * 2 * 256 * 2
    assert row["state_bytes_per_sequence"] == 24 * (16 * 128 * 128 * 4 + 3 * 4096 * 2)
    assert plan["predictions"]["sequences_that_fit"] < 80 * 2**30 // (2 * row["state_bytes_per_sequence"])
    assert plan["predictions"]["steps"] and plan["training"]["ranks"]
    _, out, err = samesum("plan", "--model", "qwen3.5-35b-a3b", "--kv-cache-tokens", 4096)
    assert "delta heads" in out and "A sequence's states take" in out and "lower --max-num-seqs" in err
