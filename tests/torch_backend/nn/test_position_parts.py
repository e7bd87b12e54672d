"""LongRoPE, layers without RoPE and a growing query scale have JAX's bits, in sampling and in training."""

from dataclasses import replace

import numpy as np
import pytest

from samesum import Passes
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import read_spec
from samesum.core.numerics.rope import Rope, rope_at
from samesum.core.scheduling.requests import Request
from samesum.families import QueryScale
from samesum.testing import assert_same_bits
from tests.serving import on_jax, on_torch
from tests.specs import POSITIONAL, SPEC

PROMPT = tuple(range(3, 73))
REQUESTS = [Request(PROMPT), Request((*PROMPT[:66], 7), 3), Request((9, 9), 2)]
SCHEDULES = (
    {"tp": 1},
    {"tp": 8, "passes": Passes(sp_min_token_num=8, fusion_max_token_num=4), "max_num_batched_tokens": 32},
    {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
)
LONG_ROPE = {"type": "longrope", "short_factor": np.linspace(1, 3, 48).tolist(), "long_factor": [4.0] * 48}
PHI_3_5_MINI = {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": LONG_ROPE}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256, "llama_4_scaling_beta": 0.1}


def test_the_query_scale_steps_at_each_period():
    factors = QueryScale(beta=0.1, period=16384).at(np.array([16384, 0, 16383, 32767, 32768]))
    assert_same_bits(factors, np.float32(1 + 0.1 * np.log([2, 1, 1, 2, 3])))


def test_a_layer_without_rope_has_no_angles():
    cos, sin = rope_at(Rope(rotates=False), 8, np.array([0, 1, 100_000]))
    assert (cos == 1).all() and not sin.any()


@pytest.mark.slow
def test_every_schedule_has_the_bits_of_jax_and_decode_those_of_prefill(ranks, device):
    model = Checkpoint("small", replace(SPEC, blocks=POSITIONAL, context=128))
    expected = on_jax(model, REQUESTS, device=device)
    for options in SCHEDULES:
        assert on_torch(ranks, model, REQUESTS, device=device, **options) == expected, options
    [scored] = on_torch(ranks, model, [Request((*REQUESTS[1].prompt, *expected[1].tokens))], device=device)
    assert scored.logprobs[-3:] == expected[1].logprobs


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fields", [PHI_3_5_MINI, {"model_type": "ministral3", "rope_parameters": YARN}], ids=["phi-3.5-mini", "ministral-3"]
)
def test_one_layer_at_its_real_sizes(gpu_ranks, fields):
    """Phi's heads have 96 dimensions. JAX predicts a few tokens, and a long prompt is compared between schedules."""
    model = Checkpoint("layer", replace(read_spec(fields, layers=1), vocabulary=211))
    requests = [Request((5, 6, 7), 1), Request(tuple(token % 211 for token in range(1100)), 3)]
    short, long = on_torch(gpu_ranks, model, requests, device="cuda")
    assert [short] == on_jax(model, requests[:1], device="cuda")
    again = Request((*requests[1].prompt, *long.tokens))
    [scored] = on_torch(gpu_ranks, model, [again], device="cuda", tp=2, max_num_batched_tokens=512)
    assert scored.logprobs[-3:] == long.logprobs
