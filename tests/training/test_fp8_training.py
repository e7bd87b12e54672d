"""Training with an FP8 forward pass."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from samesum import Engine, InputError, LoRA, Trainer
from samesum.backends.messages import CallFunction
from samesum.engine import loaded_model
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops, quantize_weight, scaled_linear
from samesum.torch_backend.ops.matmuls.fp8_linear import dequantize
from tests.checkpoints import EXPERTS, GPT_OSS, PHI3, logprobs_in, random_model, save_fp8, save_small, save_tokenizer
from tests.training.runs import assert_same_states, batch, contents, states

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
SCHEMES = ("fp8-block", "fp8-token")
TOKENS = list(range(5, 140, 9))
GRANITE_MOE = {"model_type": "granitemoe", "num_local_experts": 4}
LAYOUTS = {
    "dense": {},
    "experts": EXPERTS,
    "joined": PHI3,
    "stacked experts": EXPERTS,
    "stacked mixtral": {"model_type": "mixtral", "num_local_experts": 4},
}


def on_policy_step(trainer, seed):
    """Make a step of two packs, and require that its logprobs are the sampler's."""
    sequences, weights = batch(seed, (20, 7), packs=2)
    scores = trainer.score(sequences)
    step = trainer.step(sequences, weights)
    assert step.logprobs == [score.logprobs for score in scores]
    return step


@pytest.mark.parametrize(("scheme", "by_row"), [("fp8-block", False), ("fp8-block", True), ("fp8-token", True)])
def test_the_forward_pass_is_the_samplers_and_the_backward_pass_that_of_the_dequantised_weight(scheme, by_row, device):
    generator = torch.Generator().manual_seed(0)
    x, grad, weight = (torch.randn(shape, generator=generator) for shape in ((5, 300), (5, 256), (256, 300)))
    x, grad = (rows.bfloat16().to(device) for rows in (x, grad))
    values, scales = quantize_weight((weight * torch.arange(1, 301)).bfloat16().to(device), scheme=scheme)
    row_scales = scales.repeat_interleave(256 // len(scales), dim=0)
    columns = torch.arange(300) // (128 if scheme == "fp8-block" else 300)
    wide = (values.float() * row_scales[:, columns]).bfloat16()
    held_scales = row_scales.squeeze(1) if by_row else scales
    assert_same_bits(dequantize(values, held_scales, torch.bfloat16), wide)

    sampled = scaled_linear(x, values, scales, scheme=scheme)
    for leaf in (values, wide):
        leaf.grad_dtype = torch.float32
        leaf.requires_grad_()
    x.requires_grad_()
    product = ops.fp8_linear(x, values.detach(), None, [0, 300], held_scales, weight=values)
    assert_same_bits(product, sampled)
    expected = torch.autograd.grad(ops.linear(x, wide, None, [0, 300]), [x, wide], grad)
    for found, reference in zip(torch.autograd.grad(product, [x, values], grad), expected, strict=True):
        assert_same_bits(found, reference)

    values.grad_dtype = values.dtype
    with pytest.raises(NotImplementedError, match="an FP8 weight's gradient needs a wider dtype"):
        ops.fp8_linear(x, values.detach(), None, [0, 300], held_scales, weight=values).backward(grad)


def test_a_published_checkpoint_stays_in_fp8_under_an_adapter_and_its_scales_are_part_of_the_base(device, tmp_path):
    base = save_fp8(tmp_path / "base", "fp8, blocks", num_hidden_layers=1)

    def weight_sizes(state):
        return {weight.itemsize for name, weight in state.runner.model.named_parameters() if "_proj." in name}

    with Trainer(base, lora=LoRA(r=3), lr=1e-2, device=device) as trainer:
        untrained = trainer.score([TOKENS])
        for seed in range(2):
            on_policy_step(trainer, seed)
        trained = trainer.score([TOKENS])
        assert trainer.score([TOKENS], adapter=False) == untrained != trained
        assert loaded_model(trainer).backend.send(CallFunction(weight_sizes)) == [{1}]
        trainer.save(tmp_path / "run")
    with Engine(tmp_path / "run", device=device) as engine:
        assert engine.score([TOKENS]) == trained

    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] *= 2
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, base / "model.safetensors")
    with pytest.warns(match="other weights"), pytest.raises(InputError, match="is not the base model"):
        Trainer.resume(tmp_path / "run", device=device)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*may misread in FP8")
@pytest.mark.parametrize("scheme", ["fp8-block", pytest.param("fp8-token", marks=pytest.mark.large)])
def test_after_a_step_every_layout_samples_with_the_quantised_masters(scheme, device, tmp_path):
    """The heads of 16 make ranks cut the blocks of the keys and values, and some ranks have no heads at all."""
    base = save_small(tmp_path / "base", num_hidden_layers=1, **EXPERTS)
    options = {"quantization": scheme, "lr": 1e-2, "pack_tokens": 27, "device": device, "frozen": ["*experts.3.*"]}
    with Trainer(base, **options) as trainer:
        expected = [on_policy_step(trainer, seed) for seed in range(2)]
        scores = trainer.score([TOKENS])
        weights = trainer.state_dict()
    with Trainer(base, **options, tp=4) as trainer:
        first_step = on_policy_step(trainer, 0)
        trainer.save(tmp_path / "run")
    with Trainer.resume(tmp_path / "run", device=device, tp=2, dp=2) as trainer:
        assert [first_step, on_policy_step(trainer, 1)] == expected
        assert trainer.score([TOKENS]) == scores
        trainer.save(tmp_path / "run")
    with Engine(tmp_path / "run", device=device) as engine:
        assert engine.score([TOKENS]) == scores
    with Engine(base, quantization=scheme, device=device) as engine:
        assert engine.score([TOKENS]) != scores
        engine.load_weights(weights)
        assert engine.score([TOKENS]) == scores


@pytest.mark.large
@pytest.mark.parametrize("form", [None, "fp8, blocks"], ids=["16-bit", "published"])
def test_a_frozen_projection_is_the_same_after_a_resume(form, tmp_path):
    fields = {"num_hidden_layers": 1, "hidden_size": 200, "intermediate_size": 260}
    base = save_fp8(tmp_path / "base", form, **fields) if form else save_small(tmp_path / "base", **fields)
    name = "model.layers.0.mlp.up_proj.weight"
    with Trainer(base, quantization="fp8-block", frozen=[name], device="cpu") as trainer:
        on_policy_step(trainer, 0)
        trainer.save(tmp_path / "run")
        expected = states(trainer)
    assert not (tmp_path / "run" / "fp8").exists()
    with Trainer.resume(tmp_path / "run", device="cpu") as trainer:
        assert_same_states(states(trainer), expected)
        unquantized = load_file(save_small(tmp_path / "16-bit", **fields) / "model.safetensors")[name]
        trainer.load_weights({name: expected["weights", name] if form else unquantized})
        with pytest.raises(InputError, match="is frozen"):
            trainer.load_weights({name: 2 * unquantized})


@pytest.mark.parametrize("form", ["fp8, blocks", pytest.param("compressed-tensors, tokens", marks=pytest.mark.slow)])
def test_an_fp8_checkpoint_trains_whole_from_its_dequantised_weights(form, tmp_path):
    base = save_fp8(tmp_path / "base", form, num_hidden_layers=1)
    with Engine(base, device="cpu") as engine:
        published = engine.score([TOKENS])
    with Trainer(base, lr=1e-2, device="cpu") as trainer:
        assert trainer.score([TOKENS]) == published
        on_policy_step(trainer, 0)
        trained = trainer.score([TOKENS])
        trainer.save(tmp_path / "run")
    with Engine(tmp_path / "run", device="cpu") as engine:
        assert engine.score([TOKENS]) == trained != published


@pytest.mark.large
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_a_save_as_its_dequantised_weights(scheme, layout, tmp_path):
    if scheme == "fp8-token":
        pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_scaling": None}
    base = tmp_path / "base"
    source = random_model(num_hidden_layers=1, **LAYOUTS[layout] | sizes | heads)
    source.save_pretrained(base, save_original_format=not layout.startswith("stacked"))
    options = {"load_format": "auto" if layout.startswith("stacked") else "dummy", "dtype": "float32"}
    with Trainer(base, quantization=scheme, lr=1e-2, device="cpu", **options) as trainer:
        on_policy_step(trainer, 0)
        trainer.save(tmp_path / "run")
        weights = trainer.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        values, scales = quantize_weight(weights[name], scheme=scheme)
        weights[name] = dequantize(values, scales.squeeze(1) if scheme == "fp8-token" else scales, torch.float32)
    with Engine(base, device="cpu", **options) as engine:
        engine.load_weights(weights)
        [score] = engine.score([TOKENS])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", dtype=torch.float32)
    for module in model.modules():
        module.quantization_enabled = False  # compressed-tensors would quantise the activations too
    np.testing.assert_allclose(logprobs_in(model, TOKENS), score.logprobs, atol=1e-3)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*may misread in FP8")
@pytest.mark.parametrize(
    ("fields", "scheme"),
    [
        pytest.param(GRANITE_MOE, "fp8-block", id="granite-block"),
        pytest.param(GRANITE_MOE, "fp8-token", id="granite-token"),
        pytest.param(GPT_OSS | {"num_local_experts": 4}, "fp8-block", id="gpt-oss"),
        pytest.param(EXPERTS | {"moe_intermediate_size": 192}, "fp8-block", id="ragged"),
    ],
)
def test_what_transformers_would_misread_is_saved_unquantised_and_in_a_subfolder_in_fp8(fields, scheme, tmp_path):
    random_model(**fields, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base", chat_template={"default": "{{messages}}", "tool_use": "{{tools}}"})
    with pytest.warns(match="its subfolder fp8/ has the FP8 checkpoint"):
        trainer = Trainer(tmp_path / "base", quantization=scheme, lr=1e-3, device="cpu", frozen=["*.2.up_proj*"])
    with trainer:
        on_policy_step(trainer, 0)
        scores = trainer.score([TOKENS])
        weights = trainer.state_dict()
        trainer.save(tmp_path / "run")
        encoded = trainer.encode("the cat")
    with Engine(tmp_path / "run" / "fp8", device="cpu") as engine:
        assert "model.layers.0.mlp.experts.2.up_proj" in loaded_model(engine).checkpoint.weight_scales
        assert engine.score([TOKENS]) == scores
        assert engine.encode("the cat") == encoded
    with Engine(tmp_path / "run", device="cpu") as engine:
        assert engine.score([TOKENS]) == scores
    with Trainer.resume(tmp_path / "run", device="cpu") as trainer:
        trainer.save(tmp_path / "again")
    assert contents(tmp_path / "again" / "fp8") == contents(tmp_path / "run" / "fp8")

    with Engine(tmp_path / "base", device="cpu") as engine:
        engine.load_weights(weights)
        [unquantized] = engine.score([TOKENS])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    np.testing.assert_allclose(logprobs_in(model, TOKENS), unquantized.logprobs, atol=1e-3)


@pytest.mark.large
@pytest.mark.parametrize("lora", [LoRA(r=5), None], ids=["lora", "full"])
@pytest.mark.parametrize("model", ["tiny", "tiny-moe", "tiny-latent"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_jax_predicts_a_run_that_resumes_on_another_layout(scheme, model, lora, device, tmp_path):
    options = {"layers": 1, "quantization": scheme, "lora": lora, "lr": 1e-2, "pack_tokens": 27, "device": device}
    with Trainer(model, **options, backend="jax") as trainer:
        expected = [on_policy_step(trainer, seed) for seed in range(3)]
        expected_states = states(trainer)
        expected_scores = trainer.score([TOKENS])
    with Trainer(model, **options, tp=2, dp=2) as trainer:
        steps = [on_policy_step(trainer, seed) for seed in range(2)]
        trainer.save(tmp_path)
    passes = {"enable_sp": True, "fuse_gemm_comms": True, "sp_min_token_num": 1}
    with Trainer.resume(tmp_path, device=device, tp=3, recompute=True, **passes) as trainer:
        assert [*steps, on_policy_step(trainer, 2)] == expected
        assert_same_states(states(trainer), expected_states)
        trainer.save(tmp_path)
    with Engine(tmp_path, device=device) as engine:
        assert engine.score([TOKENS]) == expected_scores


@pytest.mark.parametrize(
    ("model", "scheme", "part"),
    [("tiny", "fp8-tensor", "in fp8-tensor"), ("tiny-hybrid", "fp8-block", "with gated delta layers in FP8")],
)
def test_what_has_no_gradient_is_refused_by_name(model, scheme, part):
    with pytest.raises(InputError, match=f"training {part} is not supported"):
        Trainer(model, quantization=scheme, lora=LoRA())


def test_plan_counts_weights_in_fp8_and_one_dequantised_matmul(samesum):
    flags = ("plan", "llama-3.1-8b", "--tp", 1, "--train", "--lora-r", 16, "--json")
    [plain] = json.loads(samesum(*flags).out)["training"]["ranks"]
    [in_fp8] = json.loads(samesum(*flags, "--quantization", "fp8-block").out)["training"]["ranks"]
    assert in_fp8["weight_bytes"] < 0.6 * plain["weight_bytes"]
    gate_and_up_bytes = 2 * 2 * 14336 * 4096
    assert in_fp8["pack_bytes"] - plain["pack_bytes"] == 2 * gate_and_up_bytes
