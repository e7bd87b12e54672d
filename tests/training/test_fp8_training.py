"""Training with an FP8 forward pass."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from samesum import Engine, InputError, LoRA, Trainer
from samesum.backends.messages import CallFunction
from samesum.engine import loaded_model
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops, quantize_weight, scaled_linear
from samesum.torch_backend.ops.matmuls.fp8_linear import dequantize
from tests.checkpoints import save_fp8
from tests.training.runs import assert_same_states, batch, states

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
SCHEMES = ("fp8-block", "fp8-token")
TOKENS = list(range(5, 140, 9))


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


@pytest.mark.large
@pytest.mark.parametrize("lora", [LoRA(r=5)], ids=["lora"])
@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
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
