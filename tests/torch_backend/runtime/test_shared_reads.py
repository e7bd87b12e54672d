"""The engine lets decode read shared pages once, by itself and with no bit changed."""

from dataclasses import replace

import numpy as np
import pytest

from samesum.core.cards import Card
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.presets import PRESETS
from samesum.core.scheduling.batches import batch_arrays
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.settings import Settings
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.runtime.shared_reads import ReadPlanner
from tests.checkpoints import DEEPSEEK_V2, GEMMA, save_small
from tests.prefixes import forest

OVERLAP = {"tp": 2, "enable_dbo": True, "dbo_decode_token_threshold": 2}
MODELS = {
    "plain": ({"head_dim": 64}, {}),
    "windows": (GEMMA | {"sliding_window": 100}, OVERLAP),
    "latent": (DEEPSEEK_V2 | {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "head_dim": 64}, {}),
}


def nested_requests():
    """Return two groups of three requests behind one system prompt. The last starts while the others decode."""
    random = np.random.default_rng(0)
    system = random.integers(200, size=70).tolist()
    prompts = []
    for _ in range(2):
        question = random.integers(200, size=60).tolist()
        prompts += [(*system, *question, *random.integers(200, size=size).tolist()) for size in (1, 5, 60)]
    return [Request(prompt, max_tokens=5) for prompt in prompts]


@pytest.mark.parametrize("model", MODELS)
def test_requests_with_nested_prefixes_keep_their_bits(ranks, device, tmp_path, model):
    fields, options = MODELS[model]
    checkpoint = open_checkpoint(save_small(tmp_path, **fields, max_position_embeddings=256))
    settings = Settings(device=device, max_num_batched_tokens=160, cudagraph_capture_sizes=(8,), **options)
    requests = nested_requests()

    def job(group):
        outcomes = []
        for shares in (True, False):
            run_settings = replace(settings, enable_prefix_caching=shares)
            runner = TorchRunner(checkpoint, run_settings, group, cache_size(requests, settings))
            runner.planner.plans_always = device == "cuda"  # a GPU would find this model too small
            outcomes.append((serve(runner, requests, run_settings), runner.counts))
        return outcomes

    for (results, counts), (expected, plain_counts) in ranks.run(job, world_size=settings.ranks):
        assert results == expected
        assert counts["shared_reads"] and not plain_counts["shared_reads"]
        assert counts["graphs"] > counts["captures"] and counts["captures"] <= 2  # one with plans, and one without


def test_steps_with_prompts_share_reads_in_their_graph(ranks, device, tmp_path):
    checkpoint = open_checkpoint(save_small(tmp_path, head_dim=64))
    settings = Settings(device=device)
    steps = [[Chunk(0, tuple(range(64)), (1,) * 64, (0,))]]
    for position in range(64, 67):
        decodes = [Chunk(position, (page,), (1,), (0, page)) for page in range(1, 6)]
        steps.append([*decodes, Chunk(0, (7,) * (position - 60), (1,) * (position - 60), (6,))])

    def job(group):
        size = cache_size([Request((1,) * 100, 1)] * 4, settings)
        plain = TorchRunner(checkpoint, replace(settings.plain(), enable_prefix_caching=False), group, size)
        runner = TorchRunner(checkpoint, settings, group, size)
        runner.planner.plans_always = True
        runner._preparer.pads_freely = True  # as on a GPU
        for chunks in steps:
            assert runner.step(chunks).logprobs.tobytes() == plain.step(chunks).logprobs.tobytes()
        return runner.counts["mixed_captures"], runner.counts["mixed_graphs"], runner.counts["shared_reads"]

    assert ranks.run(job, world_size=1) == [(1, 2, 3 * 4)]


@pytest.mark.parametrize(
    ("groups", "on_cpu", "on_gpu"),
    [
        ([(16, [1100] * 8)] * 32, True, True),
        ([(128, [8200] * 128)], True, True),
        ([(16, [1100] * 4)], True, False),  # too small
        ([(1, [1100] * 256)], False, False),  # it would save too little of the step's reads
        ([(0, [1100] * 256)], False, False),
    ],
)
def test_a_step_gets_plans_only_if_they_pay(groups, on_cpu, on_gpu):
    table, lengths = forest(groups)
    chunks = [Chunk(length - 1, (1,), (1,), tuple(pages)) for pages, length in zip(table, lengths, strict=True)]
    batch = batch_arrays(chunks, len(chunks), table.shape[1], padding_apart=True)
    for card, expected in ((None, on_cpu), (Card("H100", 90), on_gpu)):
        planner = ReadPlanner(PRESETS["llama-3.1-8b"], Settings(), card)
        assert bool(planner.plan([batch], graph=True).arrays) == expected
