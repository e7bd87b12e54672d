"""Windows, sinks, latents, shared experts, output norms and the other routers and activations keep every promise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samesum import Passes
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.family import read_spec
from samesum.core.model.presets import CONFIGS
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.settings import Settings
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import DEEPSEEK_V2, DEEPSEEK_V3, GEMMA, GEMMA_3_27B, GPT_OSS, GPT_OSS_20B, save_small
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


@pytest.mark.parametrize("invariance", ["full", "off"])
def test_a_layer_with_a_window_holds_few_pages_of_a_long_context(ranks, device, tmp_path, invariance):
    model = open_checkpoint(save_small(tmp_path, **GEMMA, max_position_embeddings=700))
    prompt = tuple(token % 211 for token in range(600))
    requests = [Request(prompt, 70), Request((*prompt[:590], 1), 3), Request(prompt[5:200], 70)]
    settings = Settings(device=device, invariance=invariance, dtype="float32" if invariance == "off" else "bfloat16")

    def job(group):
        small = replace(settings, max_num_batched_tokens=100, max_num_seqs=2)
        runner = TorchRunner(model, small, group, cache_size(requests, small))
        for layer in runner.cache.layers:
            layer.fill_(torch.nan)
        freeing, sizes = serve(runner, requests, small), [len(layer) for layer in runner.cache.layers]
        roomy = TorchRunner(model, settings, group, cache_size(requests, settings)._replace(sequences=0))
        return freeing, serve(roomy, requests, settings), sizes

    [(freeing, whole, sizes)] = ranks.run(job, world_size=1)
    assert sizes == [6, 22]
    np.testing.assert_allclose(*(np.hstack([x.logprobs for x in own]) for own in (freeing, whole)), atol=1e-3)
    assert invariance == "off" or freeing == whole


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fields", "layer", "scheme"),
    [
        (CONFIGS["deepseek-v2-lite"], 1, None),
        (CONFIGS["deepseek-r1"] | {"n_routed_experts": 16}, 3, "fp8-block"),
        (GEMMA_3_27B, 0, None),
        (GPT_OSS_20B, 0, None),
    ],
    ids=["deepseek-v2-lite", "deepseek-r1", "gemma-3-27b", "gpt-oss-20b"],
)
def test_one_layer_at_its_real_sizes(gpu_ranks, fields, layer, scheme):
    """JAX predicts a few tokens. A long prompt is compared between schedules."""
    spec = read_spec(fields)
    model = Checkpoint("layer", replace(spec, blocks=[spec.blocks[layer]], vocabulary=211, quantization=scheme))
    requests = [Request((5, 6, 7), 1), Request(tuple(token % 211 for token in range(1100)), 3)]
    short, long = on_torch(gpu_ranks, model, requests, device="cuda")
    assert [short] == on_jax(model, requests[:1], device="cuda")
    again = Request((*requests[1].prompt, *long.tokens))
    [scored] = on_torch(gpu_ranks, model, [again], device="cuda", tp=2, max_num_batched_tokens=512)
    assert scored.logprobs[-3:] == long.logprobs
