"""The gated delta layer has JAX's bits under every pass, with adapters, in FP8 and in training."""

from dataclasses import replace

import pytest
import torch

from samesum import InputError, LoRA, Passes, Trainer, families
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import GatedDeltaMixer
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend import nn
from tests.layer_checks import assert_adapted_rows_are_predicted, assert_recordings_agree
from tests.serving import on_jax, on_torch
from tests.specs import DELTA, SPEC
from tests.training.runs import assert_same_states, groups, states

slow = pytest.mark.slow
large = pytest.mark.large
INTERLEAVED = replace(DELTA, attention=replace(DELTA.attention, interleaved=True))
MODEL = Checkpoint("small", replace(SPEC, blocks=(DELTA, INTERLEAVED), context=128))
PROMPT = tuple(range(3, 23))
SP = Passes(sp_min_token_num=8, fusion_max_token_num=4)
CACHE = CacheSize(4, 64)


@slow
def test_every_pass_has_the_bits_of_jax_and_decode_those_of_prefill(ranks, device):
    requests = [Request(PROMPT), Request(PROMPT[:9], 3), Request((9, 9), 2)]
    expected = on_jax(MODEL, requests, device=device)
    for options in (
        {"tp": 3, "passes": SP, "max_num_batched_tokens": 12},
        {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
    ):
        assert on_torch(ranks, MODEL, requests, device=device, **options) == expected, options

    model = nn.CausalLM(MODEL.spec, layout=nn.Layout(device=device))
    nn.load_weights(model, MODEL)
    with torch.no_grad():
        [logprobs] = model.logprobs([(*requests[1].prompt, *expected[1].tokens)])
    assert logprobs[-3:].tolist() == list(expected[1].logprobs)


@large
@pytest.mark.parametrize("scheme", [None, "fp8-tensor", "fp8-token", "fp8-block"])
def test_rows_with_and_without_an_adapter_have_the_bits_of_jax(ranks, device, arithmetic, scheme):
    model = replace(MODEL, spec=replace(MODEL.spec, quantization=scheme))
    adapter = dummy_adapter(model.spec, LoRA(r=3).resolve(model.spec), seed=1)
    del adapter["model.layers.1.linear_attn.in_proj_qkvz"]
    layouts = ({"tp": 1}, {"tp": 3, "passes": SP})
    assert_adapted_rows_are_predicted(
        ranks, model, adapter, PROMPT[:10], CACHE, layouts, device=device, arithmetic=arithmetic
    )


@large
@pytest.mark.parametrize("scheme", [None, "fp8-token"])
def test_diff_compares_each_step_of_the_layer_with_that_of_jax(cpu_ranks, scheme):
    model = replace(MODEL, spec=replace(MODEL.spec, quantization=scheme))
    ops = {*GatedDeltaMixer.OPS, "attention_sum"}
    assert_recordings_agree(cpu_ranks, model, PROMPT[:10], CACHE, Settings(tp=2, enforce_eager=True, passes=SP), ops)


@large
@pytest.mark.parametrize(
    ("block", "trained", "layouts"),
    [
        (DELTA, {}, [{}, {"tp": 2, "dp": 2, "recompute": True, "enable_sp": True, "fuse_gemm_comms": True}]),
        (INTERLEAVED, {"lora": LoRA(r=3)}, [{}, {"tp": 3, "enable_sp": True, "fuse_gemm_comms": False}]),
        (DELTA, {"lora": LoRA(r=3, target_modules=["in_proj_qkv", "in_proj_a"])}, [{"tp": 2}]),
        # No two leaves share a key head.
        (
            replace(INTERLEAVED, attention=replace(INTERLEAVED.attention, heads=16, key_heads=8)),
            {"frozen": ["*in_proj_qkvz*", "*A_log"], "share_prefixes": False},
            [{"tp": 2}],
        ),
        # Half of the ranks have no head.
        (replace(DELTA, attention=replace(DELTA.attention, heads=4, key_heads=1)), {}, [{"tp": 8}]),
    ],
    ids=["all", "interleaved-lora", "some-lora", "frozen", "idle-ranks"],
)
@pytest.mark.usefixtures("borrowed_ranks")
def test_training_ends_in_the_bits_that_jax_predicts(block, trained, layouts, device, tmp_path):
    spec = replace(SPEC, blocks=(block,), context=256)
    families.register(families.Family(model_type="delta", architecture="delta", read=lambda _: spec))
    (tmp_path / "config.json").write_text('{"model_type": "delta"}')
    recipe = {"lr": 1e-2, "pack_tokens": 240, "share_prefixes": True}
    options = {"load_format": "dummy", "device": device, "max_num_batched_tokens": 32} | recipe | trained

    def two_steps(**layout):
        with Trainer(tmp_path, **options | layout) as trainer:
            return [trainer.step(*groups(seed, packs=1)) for seed in range(2)], states(trainer)

    expected_steps, expected_states = two_steps(backend="jax")
    for layout in layouts:
        steps, layout_states = two_steps(**layout)
        assert_same_states(layout_states, expected_states)
        assert steps == expected_steps, layout


def test_a_gradient_in_fp8_and_a_cache_for_whole_sequences_are_refused():
    layer = nn.GatedDelta(16, DELTA.attention, layout=nn.Layout(quantization="fp8-token"))
    nn.load_weights(layer, MODEL, prefix="model.layers.0.linear_attn")
    x = torch.ones((3, 16), dtype=torch.bfloat16)
    batch = nn.Batch.of(layer, [3])
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        layer(x, batch).sum().backward()
    with pytest.raises(InputError, match="give GatedDelta no cache"):
        layer(x, batch, layer.new_cache(1))
