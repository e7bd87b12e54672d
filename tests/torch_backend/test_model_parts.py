"""Windows, sinks, output norms and the other activations keep every promise."""

import numpy as np
import pytest

from samesum import Passes, families
from samesum.core.model import family
from samesum.core.serving.requests import Request
from tests.checkpoints import GEMMA, save_small
from tests.serving import on_jax, on_torch

MODELS = {"gemma": GEMMA, "sinks": {"model_type": "with_sinks"}}
PROMPT = tuple(range(3, 73))
REQUESTS = [Request(PROMPT), Request((*PROMPT[:66], 7), 3), Request((9, 9), 2)]
SCHEDULES = (
    {"tp": 3, "passes": Passes(sp_min_token_num=8, fusion_max_token_num=4), "max_num_batched_tokens": 32},
    {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
)


def with_sinks(config):
    mlp = config.mlp(activation=families.ActivationSpec(kind="clamped", limit=0.5))
    return config.model([config.block(config.attention(sinks=True, window=size), mlp) for size in (5, None)])


@pytest.fixture(params=MODELS)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(family, "_registered", {})
    families.register(families.Family(model_type="with_sinks", architecture="WithSinks", read=with_sinks))
    return save_small(tmp_path, **MODELS[request.param])


def test_every_schedule_has_the_bits_of_jax_and_decode_those_of_prefill(ranks, device, folder):
    expected = on_jax(folder, REQUESTS, device=device)
    for options in SCHEDULES:
        assert on_torch(ranks, folder, REQUESTS, device=device, **options) == expected, options
    [scored] = on_torch(ranks, folder, [Request((*REQUESTS[1].prompt, *expected[1].tokens))], device=device)
    assert scored.logprobs[-3:] == expected[1].logprobs


def test_off_mode_computes_the_same_model(ranks, device, folder):
    full, off = (
        on_torch(ranks, folder, REQUESTS, device=device, dtype="float32", invariance=x) for x in ("full", "off")
    )
    np.testing.assert_allclose(*(np.hstack([x.logprobs for x in results]) for results in (off, full)), atol=1e-3)
