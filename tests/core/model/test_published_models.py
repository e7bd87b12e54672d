"""The sizes in published configs give the parameter counts and tensor shapes of the published files."""

from pathlib import Path

import pytest

from samesum.core.model.family import read_spec
from samesum.core.model.names import under_our_names
from samesum.core.model.presets import PRESETS
from samesum.core.model.storage import Stored
from samesum.core.model.tensors import parameter_count, tensor_shape, tensor_shapes
from tests.checkpoints import FIELDS, GEMMA_3_27B, GPT_OSS_20B


@pytest.mark.parametrize(
    ("fields", "parameters", "windows"),
    [
        (GPT_OSS_20B, 20_914_757_184, [128, None] * 12),
        ({"model_type": "gpt_oss"}, 116_829_156_672, [128, None] * 18),
        (GEMMA_3_27B, 27_009_346_304, ([1024] * 5 + [None]) * 10 + [1024] * 2),
    ],
)
def test_parameters_and_windows(fields, parameters, windows):
    spec = read_spec(fields)
    assert (parameter_count(spec), [block.attention.window for block in spec.blocks]) == (parameters, windows)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.5}, 320),
        ({"rope_type": "linear", "factor": 0.5}, 128),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 128),
    ],
)
def test_linear_scaling_and_yarn_lengthen_a_context_of_128(scaling, context):
    assert read_spec(FIELDS | {"rope_scaling": scaling}).context == context


def test_gemmas_config_already_has_the_scaled_context():
    assert read_spec(GEMMA_3_27B).context == 131072


def test_the_preset_of_qwen3():
    assert parameter_count(PRESETS["qwen3-30b-a3b"]) == 30_532_122_624


def test_the_experts_of_gpt_oss():
    shapes = {"router.weight": (32, 2880), "router.bias": (32,)}
    for joined, outputs in (("gate_up_proj", 5760), ("down_proj", 2880)):
        ends = {"blocks": (90, 16), "scales": (90,), "bias": ()}
        shapes |= {f"experts.{joined}_{kind}": (32, outputs, *end) for kind, end in ends.items()}
    found = {
        f"model.layers.0.mlp.{name}": Stored(Path(), 0, "U8" if len(shape) > 2 else "BF16", shape)
        for name, shape in shapes.items()
    }
    spec = read_spec(GPT_OSS_20B, layers=1)
    expected = {name: shape for name, shape in tensor_shapes(spec) if ".mlp." in name}
    assert {name: stored.shape for name, stored in under_our_names(found, spec).items()} == expected


def test_the_presets_of_deepseek():
    lite, r1 = PRESETS["deepseek-v2-lite"], PRESETS["deepseek-r1"]
    assert (parameter_count(lite), parameter_count(r1)) == (15_706_484_224, 671_026_419_200)
    assert [block.attention.scale for block in (lite.blocks[0], r1.blocks[0])] == pytest.approx([0.1147214, 0.1352338])
    assert (lite.context, lite.blocks[0].attention.rope.magnitude) == (163840, 1)
    published = {
        "self_attn.q_a_proj.weight": (1536, 7168),
        "self_attn.q_b_proj.weight": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa.weight": (576, 7168),
        "self_attn.kv_b_proj.weight": (32768, 512),
        "self_attn.o_proj.weight": (7168, 16384),
        "mlp.gate.e_score_correction_bias": (256,),
        "mlp.shared_experts.down_proj.weight": (7168, 2048),
        "mlp.experts.255.up_proj.weight": (2048, 7168),
    }
    assert {name: tensor_shape(r1, f"model.layers.3.{name}") for name in published} == published


@pytest.mark.parametrize(
    ("fields", "parameters", "shapes"),
    [
        pytest.param(
            {"model_type": "qwen2_moe"},
            14_315_784_192,
            {
                "self_attn.k_proj.bias": (2048,),
                "mlp.experts.59.down_proj.weight": (2048, 1408),
                "mlp.shared_expert.up_proj.weight": (5632, 2048),
                "mlp.shared_expert_gate.weight": (1, 2048),
            },
            id="Qwen1.5-MoE-A2.7B",
        ),
        pytest.param(
            {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
            106_852_251_264,
            {
                "self_attn.q_proj.bias": (12288,),
                "self_attn.o_proj.weight": (4096, 12288),
                "mlp.gate.e_score_correction_bias": (128,),
                "mlp.shared_experts.up_proj.weight": (1408, 4096),
            },
            id="GLM-4.5-Air",
        ),
    ],
)
def test_the_published_models_with_a_shared_expert(fields, parameters, shapes):
    spec = read_spec(fields)
    assert parameter_count(spec) == parameters
    assert {name: tensor_shape(spec, f"model.layers.1.{name}") for name in shapes} == shapes


def test_glm_rotates_half_of_a_head_and_does_not_read_its_prediction_layer():
    spec = read_spec({"model_type": "glm4_moe", "head_dim": 128})
    assert spec.blocks[0].attention.rope_size == 64
    saved = {f"model.layers.{layer}.input_layernorm.weight": Stored(Path(), 0, "BF16", (4096,)) for layer in (45, 46)}
    assert list(under_our_names(saved, spec)) == ["model.layers.45.input_layernorm.weight"]


def test_without_layer_types_qwen2_moe_has_a_window_in_its_first_even_layers():
    spec = read_spec({"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 4}, layers=5)
    assert [block.attention.window for block in spec.blocks] == [4096, None, 4096, None, None]
