"""Partial RoPE, gated attention and a gated shared expert keep every promise, with adapters and in FP8 too."""

from dataclasses import replace

import numpy as np
import pytest

from samesum import InputError, LoRA, Passes
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import read_spec
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from tests.checkpoints import FIELDS, GLM
from tests.layer_checks import assert_adapted_rows_are_predicted, assert_recordings_agree
from tests.serving import on_jax, on_torch
from tests.specs import GATED, SPEC

slow = pytest.mark.slow
large = pytest.mark.large
MODEL = Checkpoint("small", replace(SPEC, blocks=(GATED, GATED), context=128))
PROMPT = tuple(range(3, 73))
REQUESTS = [Request(PROMPT), Request((*PROMPT[:66], 7), 3), Request((9, 9), 2)]
SP = Passes(sp_min_token_num=8, fusion_max_token_num=4)
CACHE = CacheSize(4, 64)


@slow
def test_every_schedule_has_the_bits_of_jax_and_decode_those_of_prefill(ranks, device):
    expected = on_jax(MODEL, REQUESTS, device=device)
    for options in (
        {"tp": 3, "passes": SP, "max_num_batched_tokens": 32},
        {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
        {"tp": 2, "dp": 2, "enable_expert_parallel": True, "passes": SP},
    ):
        assert on_torch(ranks, MODEL, REQUESTS, device=device, **options) == expected, options
    [scored] = on_torch(ranks, MODEL, [Request((*REQUESTS[1].prompt, *expected[1].tokens))], device=device)
    assert scored.logprobs[-3:] == expected[1].logprobs


@large
def test_off_mode_computes_the_same_model(ranks, device):
    full, off = (
        on_torch(ranks, MODEL, REQUESTS, device=device, dtype="float32", invariance=mode) for mode in ("full", "off")
    )
    np.testing.assert_allclose(*(np.hstack([x.logprobs for x in results]) for results in (off, full)), atol=1e-3)


@large
@pytest.mark.parametrize("scheme", [None, "fp8-tensor", "fp8-block"])
def test_rows_with_and_without_an_adapter_have_the_bits_of_jax(ranks, device, arithmetic, scheme):
    model = replace(MODEL, spec=replace(MODEL.spec, quantization=scheme))
    adapter = dummy_adapter(model.spec, LoRA(r=3).resolve(model.spec), seed=1)
    assert "model.layers.0.mlp.shared_expert_gate" in adapter
    layouts = ({"tp": 1}, {"tp": 3, "passes": SP}, {"tp": 2, "enable_expert_parallel": True})
    assert_adapted_rows_are_predicted(
        ranks, model, adapter, PROMPT[:10], CACHE, layouts, device=device, arithmetic=arithmetic
    )


@large
@pytest.mark.parametrize("scheme", [None, "fp8-token"])
def test_diff_compares_the_gates_with_those_of_jax(cpu_ranks, scheme):
    model = replace(MODEL, spec=replace(MODEL.spec, quantization=scheme))
    ops = {"q", "attention", "gated_attention", "attention_sum", "shared_sum", "shared_gate", "mlp_sum"}
    assert_recordings_agree(cpu_ranks, model, PROMPT[:10], CACHE, Settings(tp=2, enforce_eager=True, passes=SP), ops)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replace(GATED.attention, rotary_size=3), "rotary_size is 3; it must be even"),
        (lambda: replace(GATED.attention, rotary_size=10), "at most 8"),
        (lambda: replace(GATED.mixer, shared=None), "there is no shared expert"),
        (lambda: read_spec(FIELDS | GLM | {"partial_rotary_factor": 0.2}), "an even number of a head's 16"),
        (lambda: read_spec(FIELDS | GLM | {"partial_rotary_factor": 2}), "partial_rotary_factor is 2"),
        (lambda: read_spec(FIELDS | {"rope_parameters": {"partial_rotary_factor": 0.5}}), "is not supported"),
    ],
)
def test_a_part_that_cannot_be_built_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.gpu
def test_a_gated_layer_at_the_sizes_of_qwen3_5(gpu_ranks):
    """JAX predicts a few tokens. A long prompt is compared between schedules."""
    attention = replace(GATED.attention, heads=16, kv_heads=2, head_size=256, rotary_size=64, qkv_bias=False)
    experts = replace(GATED.mixer, width=512, shared=replace(GATED.mixer.shared, width=512))
    block = replace(GATED, attention=attention, mixer=experts)
    model = Checkpoint("layer", replace(SPEC, blocks=(block,), width=2048, context=2048))
    requests = [Request((5, 6, 7), 1), Request(tuple(token % 150 for token in range(1100)), 3)]
    short, long = on_torch(gpu_ranks, model, requests, device="cuda")
    assert [short] == on_jax(model, requests[:1], device="cuda")
    again = Request((*requests[1].prompt, *long.tokens))
    [scored] = on_torch(gpu_ranks, model, [again], device="cuda", tp=2, max_num_batched_tokens=512)
    assert scored.logprobs[-3:] == long.logprobs
