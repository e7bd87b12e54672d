"""Models with sinks or latent attention train: as float64 does, with JAX's bits, and into saves that others load."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from samesum import Engine, LoRA, Trainer
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.training.learner import PassInputs
from samesum.core.training.packs import pack_of
from samesum.core.training.trainable import WHOLE_MODEL
from samesum.jax_reference import Transformer
from samesum.testing import assert_same_bits
from tests.checkpoints import DEEPSEEK_V2, DEEPSEEK_V3, GPT_OSS, random_model, save_small
from tests.jax_reference.learners import float64_gradients, gradients_of_a_step, learner_of
from tests.training.runs import SPECS, assert_same_states, batch, groups, short, states

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
large = pytest.mark.large

NAMES = ["sinks", "latents"]
FAMILIES = {"gpt-oss": GPT_OSS, "deepseek-v2": DEEPSEEK_V2, "deepseek-v3": DEEPSEEK_V3}
TOKENS = [5, 17, 200, 0, 3, 9, 9, 4, 1, 8, 150]
LAYOUTS = [
    {},
    {"tp": 2, "dp": 2, "recompute": True},
    {"tp": 3, "enable_sp": True, "fuse_gemm_comms": False},
    {"tp": 8, "fuse_gemm_comms": True},
]
RUNS = {
    "whole": ({}, lambda seed: batch(seed, packs=2)),
    "lora": ({"lora": LoRA(r=3)}, lambda seed: batch(seed, packs=2)),
    "shared": ({"share_prefixes": True, "pack_tokens": 220}, groups),
}


def two_steps(options, batch_of):
    with Trainer(**options) as trainer:
        steps = [trainer.step(*batch_of(seed)) for seed in range(2)]
        return steps, states(trainer)


@large
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", NAMES)
def test_every_layout_ends_in_the_bits_that_jax_predicts(name, run, small, device):
    run_options, batch_of = RUNS[run]
    options = small(name, device) | run_options
    expected_steps, expected_states = two_steps(options | {"backend": "jax"}, batch_of)
    for layout in LAYOUTS:
        steps, final_states = two_steps(options | layout, batch_of)
        assert_same_states(final_states, expected_states)
        assert steps == expected_steps, layout


@large
@pytest.mark.parametrize("name", NAMES)
def test_a_trees_gradients_are_those_of_its_sequences_in_float64(name):
    checkpoint = Checkpoint("small", SPECS[name])
    sequences, weights = groups(0, packs=1)
    _, learner = learner_of(checkpoint, WHOLE_MODEL, "float32")
    inputs = PassInputs([pack_of(sequences, weights, share_prefixes=True)])
    _, grads = gradients_of_a_step(learner, checkpoint.spec, WHOLE_MODEL, inputs)

    model = Transformer(checkpoint, dtype="float32")
    by_sequence = [float64_gradients(model, *pair) for pair in zip(sequences, weights, strict=True) if len(pair[1])]
    for tensor, grad in grads.items():
        if ".self_attn." in tensor and "bias" not in tensor:
            expected = sum(true[tensor] for true in by_sequence)
            assert 0 < np.linalg.norm(grad - expected) < 2e-5 * np.linalg.norm(expected), tensor


def assert_transformers_loads(folder, logprobs):
    """Assert that transformers finds exactly its tensors in a save, and gives `TOKENS` these logprobs."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    theirs = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    assert np.abs(theirs.detach().numpy() - logprobs).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_save_loads_in_transformers_and_resumes_on_another_layout(family, tmp_path):
    random_model(**FAMILIES[family]).save_pretrained(tmp_path / "base")
    with Trainer(tmp_path / "base", dtype="float32", device="cpu", lr=1e-2, frozen=["*experts.2.up_proj*"]) as trainer:
        trainer.step([TOKENS], [np.ones(len(TOKENS) - 1)])
        [trained] = trainer.score([TOKENS])
        trainer.save(tmp_path / "run")
        expected = states(trainer)
    assert_transformers_loads(tmp_path / "run", trained.logprobs)
    with Trainer.resume(tmp_path / "run", device="cpu", tp=2) as trainer:
        assert_same_states(states(trainer), expected)


@large
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_experts_in_mxfp4_are_saved_in_floats(load_format, tmp_path):
    model = random_model(**GPT_OSS, hidden_size=96, num_hidden_layers=1)
    packed = dict(model.state_dict())
    for name in (f"model.layers.0.mlp.experts.{joined}" for joined in ("gate_up_proj", "down_proj")):
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        packed[f"{name}_blocks"] = blocks
        packed[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    save_file(packed, tmp_path / "model.safetensors")

    with Trainer(tmp_path, load_format=load_format, dtype="float32", device="cpu", lr=1e-2) as trainer:
        trainer.step(*short(0))
        [trained] = trainer.score([TOKENS])
        trainer.save(tmp_path / "run")
        expected = trainer.step(*short(1))
    assert "quantization_config" not in json.loads((tmp_path / "run" / "config.json").read_text())
    assert_transformers_loads(tmp_path / "run", trained.logprobs)
    with Engine(tmp_path / "run", device="cpu") as engine:
        assert_same_bits(np.array(engine.score([TOKENS])[0].logprobs), np.array(trained.logprobs))
    with Trainer.resume(tmp_path / "run", device="cpu") as trainer:
        assert trainer.step(*short(1)) == expected


FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}  # so some ranks hold none, and the last is one of them


@large
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        pytest.param(GPT_OSS | FEW_HEADS, {}, id="gpt-oss"),
        pytest.param(DEEPSEEK_V2 | FEW_HEADS, {"lora": LoRA(r=3)}, id="v2-lora"),
        pytest.param(DEEPSEEK_V2, {}, id="v2"),
        pytest.param(DEEPSEEK_V2 | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}, {}, id="v2-aligned"),
        pytest.param(DEEPSEEK_V3 | FEW_HEADS, {}, id="v3"),
        pytest.param(DEEPSEEK_V2, {"quantization": "fp8-token"}, id="v2-fp8"),
        pytest.param(DEEPSEEK_V3 | {"v_head_dim": 64}, {"quantization": "fp8-block", "lora": LoRA(r=3)}, id="v3-fp8"),
    ],
)
def test_steps_have_the_samplers_logprobs_and_one_ranks_weights(fields, options, tmp_path):
    fields = fields | {"num_hidden_layers": 1, "head_dim": fields.get("qk_rope_head_dim", 16)}
    save_small(tmp_path, **fields)

    def train(**layout):
        with Trainer(tmp_path, device="cpu", lr=1e-2, **options, **layout) as trainer:
            for seed in range(2):
                sequences, weights = short(seed)
                scores = trainer.score(sequences)
                assert trainer.step(sequences, weights).logprobs == [score.logprobs for score in scores]
            return states(trainer)

    expected = train()
    for layout in ({"tp": 4}, {"tp": 3, "fuse_gemm_comms": True}):
        assert_same_states(train(**layout), expected)
