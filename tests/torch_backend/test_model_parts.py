"""Windows, sinks, latents, shared experts, output norms and the other routers and activations keep every promise."""

import numpy as np
import pytest

from samesum import Passes
from samesum.core.serving.requests import Request
from tests.checkpoints import DEEPSEEK_V2, DEEPSEEK_V3, GEMMA, GPT_OSS, save_small
from tests.serving import on_jax, on_torch

pytestmark = pytest.mark.slow
MODELS = {"gemma": GEMMA, "gpt-oss": GPT_OSS, "deepseek-v2": DEEPSEEK_V2, "deepseek-v3": DEEPSEEK_V3}
PROMPT = tuple(range(3, 73))
REQUESTS = [Request(PROMPT), Request((*PROMPT[:66], 7), 3), Request((9, 9), 2)]
SCHEDULES = (
    {"tp": 3, "passes": Passes(sp_min_token_num=8, fusion_max_token_num=4), "max_num_batched_tokens": 32},
    {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return save_small(tmp_path_factory.mktemp(request.param), **MODELS[request.param])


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
