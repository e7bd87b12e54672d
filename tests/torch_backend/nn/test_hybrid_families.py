"""The families with gated delta layers compute transformers' model, and keep every promise through the scheduler."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from samesum import Engine, LoRA, Passes, Trainer
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.presets import PRESETS
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import logprobs_in
from tests.hybrids import HYBRIDS, random_hybrid
from tests.serving import on_jax, on_torch

TOKENS = tuple(np.random.default_rng(0).integers(211, size=2050).tolist())
REQUESTS = [Request(TOKENS[:70]), Request(TOKENS[:66], 3), Request((*TOKENS[:66], 7), 3), Request((9, 9), 2)]
SCHEDULES = (
    {"tp": 3, "passes": Passes(sp_min_token_num=8, fusion_max_token_num=4), "max_num_batched_tokens": 50},
    {"tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2, "dbo_decode_token_threshold": 2},
)


def families_marked(*marks):
    """Return the families as parameters, each with its mark."""
    return [pytest.param(family, marks=mark) for family, mark in zip(HYBRIDS, marks, strict=True)]


def saved(family, folder):
    model = random_hybrid(family)
    model.save_pretrained(folder, max_shard_size="300KB")
    return model


def gap_to_transformers(ranks, family, folder, tokens):
    model = saved(family, folder)
    with warnings.catch_warnings(action="error", category=UserWarning):
        checkpoint = open_checkpoint(folder)
    [scored] = on_torch(ranks, checkpoint, [Request(tokens)], tp=2, dtype="float32", max_num_batched_tokens=300)
    gap = np.abs(scored.logprobs - logprobs_in(model, tokens)).max()
    print(f"largest gap: {gap:.1e}")
    return gap


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_checkpoint_has_the_logprobs_of_transformers(cpu_ranks, family, tmp_path):
    assert gap_to_transformers(cpu_ranks, family, tmp_path, TOKENS[:70]) < 1e-3


@pytest.mark.large
@pytest.mark.parametrize("family", HYBRIDS)
def test_it_still_has_them_over_2000_tokens(cpu_ranks, family, tmp_path):
    assert gap_to_transformers(cpu_ranks, family, tmp_path, TOKENS) < 1e-3


@pytest.mark.large
@pytest.mark.parametrize("family", HYBRIDS)
def test_every_schedule_has_the_bits_of_jax_and_decode_those_of_prefill(ranks, device, family, tmp_path):
    saved(family, tmp_path)
    expected = on_jax(tmp_path, REQUESTS, device=device, enable_prefix_caching=False)
    for options in SCHEDULES:
        assert on_torch(ranks, tmp_path, REQUESTS, device=device, **options) == expected, options
    [scored] = on_torch(ranks, tmp_path, [Request((*REQUESTS[2].prompt, *expected[2].tokens))], device=device)
    assert scored.logprobs[-3:] == expected[2].logprobs


@pytest.mark.slow
def test_states_outlive_the_growth_of_the_cache_and_a_next_turn_starts_from_a_snapshot(ranks, device):
    model = open_checkpoint("tiny-hybrid")
    settings = Settings(device=device)
    first = Request(TOKENS[:60], 8)

    def job(group):
        small = CacheSize(pages=2, longest=128, sequences=1)
        scheduler = Scheduler(TorchRunner(model, settings, group, small), settings)
        scheduler.reserve(small)
        scheduler.add(0, first)
        scheduler.step()
        scheduler.step()
        scheduler.reserve(CacheSize(pages=12, longest=128, sequences=6))
        results = {}
        while scheduler.unfinished:
            results |= scheduler.step().finished
        scheduler.add(1, Request((*first.prompt, *results[0].tokens), 2))
        while scheduler.unfinished:
            results |= scheduler.step().finished
        return results, scheduler.counts["cached"]

    [(results, cached)] = ranks.run(job, world_size=1)
    [whole] = on_torch(ranks, model, [replace(first, max_tokens=10)], device=device, enable_prefix_caching=False)
    assert cached == 64 and results[0].logprobs + results[1].logprobs == whole.logprobs


@pytest.mark.parametrize("family", families_marked(pytest.mark.large, pytest.mark.slow, pytest.mark.large))
def test_transformers_loads_a_saved_run(family, tmp_path, borrowed_ranks):
    model = saved(family, tmp_path / "base")
    tokens = TOKENS[:20]
    with Trainer(tmp_path / "base", device="cpu", dtype="float32", lr=1e-2) as trainer:
        trainer.step([tokens], [np.ones(len(tokens) - 1)])
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens])
    loaded, report = type(model).from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    before = model.state_dict()
    for name, values in loaded.state_dict().items():
        assert torch.equal(values, before[name]) == (".visual." in name), name


@pytest.mark.parametrize("family", families_marked(pytest.mark.large, pytest.mark.large, pytest.mark.slow))
def test_peft_loads_a_trained_adapter_on_every_projection(family, tmp_path, borrowed_ranks):
    peft = pytest.importorskip("peft")
    model = saved(family, tmp_path / "base")
    tokens = TOKENS[:20]
    untrained = logprobs_in(model, tokens)
    with Trainer(tmp_path / "base", lora=LoRA(r=3), dtype="float32", device="cpu", lr=1e-2) as trainer:
        trainer.step([tokens], [np.ones(len(tokens) - 1)])
        [trained] = trainer.score([tokens])
        trainer.save(tmp_path / "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_pattern keys did not match")  # those that are there for vLLM
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = peft.PeftModel.from_pretrained(model, tmp_path / "run")
    assert np.abs(trained.logprobs - logprobs_in(loaded, tokens)).max() < 1e-3
    assert np.abs(trained.logprobs - untrained).max() > 0.1
    with Engine(tmp_path / "run", dtype="float32", device="cpu") as engine:
        assert engine.score([tokens]) == [trained]


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "layer"), [("qwen3.5-9b", 0), ("qwen3.5-35b-a3b", 3)])
def test_one_layer_at_its_real_sizes(gpu_ranks, model, layer):
    """JAX predicts a few tokens. A long prompt is compared between schedules."""
    spec = PRESETS[model]
    block = spec.blocks[layer]
    if spec.has_experts:
        block = replace(block, mixer=replace(block.mixer, count=16))
    checkpoint = Checkpoint("layer", replace(spec, blocks=[block], vocabulary=211))
    requests = [Request((5, 6, 7), 1), Request(TOKENS[:1100], 3)]
    short, long = on_torch(gpu_ranks, checkpoint, requests, device="cuda")
    assert [short] == on_jax(checkpoint, requests[:1], device="cuda")
    again = Request((*requests[1].prompt, *long.tokens))
    [scored] = on_torch(gpu_ranks, checkpoint, [again], device="cuda", tp=2, max_num_batched_tokens=500)
    assert scored.logprobs[-3:] == long.logprobs
