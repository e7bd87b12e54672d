"""Graphs, DP replicas and overlap, step by step against plain eager steps."""

from unittest import mock

import numpy as np
import pytest
import torch

from samesum import RankError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.constants import NO_TARGET
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import Ranks, ops
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import EXPERTS, save_small

CACHE = CacheSize(20, 64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("experts"), **EXPERTS)


def decode(count, first=1):
    return [Chunk(0, (first + i,), (i,), (i,)) for i in range(count)]


def prefill(*lengths):
    return [Chunk(0, tuple(range(i, i + n)), (5,) * n, (i,)) for i, n in enumerate(lengths) if n]


def run(runner, chunks):
    output = runner.step(chunks, keep_hidden=True)
    return np.hstack([output.hidden.astype(np.float32), output.logprobs[:, None]])


def against_eager(ranks, folder, steps, **options):
    """`steps` has each replica's chunks for each step. Returns each rank's calls and counts."""
    checkpoint, settings = open_checkpoint(folder), Settings(**options)

    def job(group):
        plain = TorchRunner(checkpoint, settings.plain(), group.replica, CACHE)
        runner = TorchRunner(checkpoint, settings, group, CACHE)
        expected = [run(plain, own) if (own := step[runner.replica]) else None for step in steps]
        with mock.patch.object(group.channel, "call", wraps=group.channel.call) as calls:
            for step, wanted in zip(steps, expected, strict=True):
                if not any(step):
                    runner.finish()
                elif len(actual := run(runner, step[runner.replica])) or wanted is not None:
                    assert_same_bits(actual, wanted)
        return [call.args[0] for call in calls.call_args_list], runner.counts

    return ranks.run(job, world_size=settings.ranks, replicas=settings.dp)


def test_replicas_make_one_sequence_of_calls_also_when_idle(ranks, device, folder):
    steps = [[decode(n) for n in tokens] for tokens in ((0, 1, 3, 8), (0, 0, 0, 0), (1, 1, 1, 9), (8, 0, 2, 1))]
    options = {"dp": 4, "enable_expert_parallel": True, "cudagraph_capture_sizes": (1, 2, 4, 8)}
    calls, counts = zip(*against_eager(ranks, folder, steps, device=device, **options), strict=True)
    assert calls[0] and all(each == calls[0] for each in calls)
    assert [(each["steps"], each["graphs"], each["captures"]) for each in counts] == [(3, 2, 1)] * 4
    assert [each["padding"] for each in counts] == [8, 15, 11, 7]


def test_dense_replicas_do_not_wait_for_each_others_steps(cpu_ranks):
    def job(group):
        runner = TorchRunner(open_checkpoint("tiny", layers=1), Settings(dp=2), group, CACHE)
        with mock.patch.object(group.channel.peers, "share", wraps=group.channel.peers.share) as meetings:
            for _ in range(70 if group.rank else 3):
                runner.step(decode(1))
            runner.finish()
        return meetings.call_count

    assert cpu_ranks.run(job, world_size=2, replicas=2) == [3, 3]


@pytest.mark.parametrize("chunks", [decode, prefill])
def test_an_empty_half_or_a_split_vote_changes_nothing(ranks, device, folder, chunks):
    steps = [[chunks(n) for n in tokens] for tokens in ((3, 16), (1, 16), (0, 16), (17, 17))]
    thresholds = {"dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}
    options = {"device": device, "tp": 2, "dp": 2, "enable_expert_parallel": True, "enable_dbo": True}
    assert [counts["splits"] for _, counts in against_eager(ranks, folder, steps, **options, **thresholds)] == [4] * 4


def test_the_split_may_cut_a_request(ranks, device, tmp_path):
    options = {"device": device, "tp": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 16}
    [(_, counts), _] = against_eager(ranks, save_small(tmp_path), [[prefill(3, 9, 4)]], **options)
    assert (counts["splits"], counts["overlap"]) == (1, 5)


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_a_padded_row_reaches_no_real_row_and_no_slot_of_the_cache(ranks, device, folder, scheme):
    checkpoint = open_checkpoint(folder, load_format="dummy", quantization=scheme)

    def job(group):
        eager, graphed = (
            TorchRunner(checkpoint, Settings(device=device, tp=2, enforce_eager=flag), group, CACHE)
            for flag in (True, False)
        )
        for cache in (*eager.cache.layers, *graphed.cache.layers):
            cache.fill_(7)
        expected = run(eager, decode(3))
        for value in (0, torch.nan, torch.inf, 1e30):
            if not group.rank:
                graphed.model.model.embed_tokens.weight[0] = value  # the token that pads
            assert_same_bits(run(graphed, decode(3)), expected)
            assert_same_bits(torch.stack(graphed.cache.layers), torch.stack(eager.cache.layers))
        return graphed.counts["padding"], graphed.counts["captures"]

    assert ranks.run(job, world_size=2) == [(4, 1)] * 2


def test_no_step_runs_in_grad_mode(cpu_ranks, folder):
    def job(group):
        runner = TorchRunner(open_checkpoint(folder), Settings(invariance="off"), group, CACHE)
        grad_modes = []
        runner.model.register_forward_pre_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
        with torch.enable_grad():
            runner.step(decode(2))
            runner.step(prefill(3))
            runner.device_step(decode(2))()
        return grad_modes

    assert cpu_ranks.run(job, world_size=1) == [[False] * 3]


def test_a_shrinking_batch_borrows_a_larger_graph_until_its_size_stays(ranks, device, folder):
    def job(group):
        runner = TorchRunner(open_checkpoint(folder), Settings(device=device), group, CACHE)
        runner._preparer.pads_freely = True  # as on a GPU
        whole = run(runner, decode(16))
        for count, steps in ((7, 1), (4, 1), (2, 9), (1, 1)):
            for _ in range(steps):
                assert_same_bits(run(runner, decode(count)), whole[:count])
        return runner.counts["captures"], runner.counts["padding"]

    assert ranks.run(job, world_size=1) == [(2, 9 + 12 + 8 * 14 + 1)]


@pytest.mark.parametrize(("model", "tp"), [("heads of 64", 1), ("experts", 2)])
def test_steps_with_prompts_share_a_graph_from_the_second_on(ranks, device, folder, tmp_path, model, tp):
    checkpoint = open_checkpoint(folder if model == "experts" else save_small(tmp_path, head_dim=64))

    def continued(*lengths):
        return [Chunk(30, tuple(range(n)), (NO_TARGET,) * (n - 1) + (7,), (i,)) for i, n in enumerate(lengths)]

    steps = [
        prefill(*[30] * 6),
        *(continued(*x) for x in ((1, 9), (1, 1, 3, 5), (1, 2, 1, 4, 9), (30,), (31,), (2, 7))),
    ]

    def job(group):
        eager, graphed = (
            TorchRunner(checkpoint, Settings(device=device, tp=tp, enforce_eager=flag), group, CACHE)
            for flag in (True, False)
        )
        graphed._preparer.pads_freely = True  # as on a GPU
        for cache in (*eager.cache.layers, *graphed.cache.layers):
            cache.fill_(7)
        for chunks in steps:
            assert_same_bits(run(graphed, chunks), run(eager, chunks))
            assert_same_bits(torch.stack(graphed.cache.layers), torch.stack(eager.cache.layers))
        return graphed.counts["mixed_captures"], graphed.counts["mixed_graphs"]

    assert ranks.run(job, world_size=tp) == [(2, 4)] * tp


def test_an_exception_in_the_second_half_reaches_the_caller(device, folder):
    settings = Settings(
        device=device, dp=2, enable_expert_parallel=True, enable_dbo=True, dbo_prefill_token_threshold=2
    )
    checkpoint = open_checkpoint(folder)

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, CACHE)
        with mock.patch.object(
            torch.ops.samesum.embed, "default", side_effect=[mock.DEFAULT, KeyError("second half")], wraps=ops.embed
        ):
            runner.step(prefill(17))

    with pytest.raises(RankError, match="raised KeyError: 'second half'"), Ranks(2, device=device) as ranks:
        ranks.run(job, world_size=2, replicas=2)


@pytest.mark.gpu
def test_no_step_compiles_a_kernel_after_the_start():
    def job(group):
        import triton

        checkpoint = open_checkpoint("llama-3.1-8b", layers=1)
        runner = TorchRunner(checkpoint, Settings(device="cuda", max_num_batched_tokens=1024), group, CACHE)
        compiled = []
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        for sequences, tokens in ((1, 1), (3, 1), (20, 1), (1, 33), (3, 61), (11, 63), (16, 64)):
            runner.step([Chunk(0, (1,) * tokens, (5,) * tokens, (page,)) for page in range(sequences)])
        compiled_by_steps = list(compiled)
        ops.swiglu(torch.ones(3, 14, device="cuda"))  # No step has this dtype.
        return compiled_by_steps, len(compiled)

    with Ranks(1, device="cuda") as fresh_ranks:  # Earlier tests would have compiled the kernels.
        [(compiled_by_steps, all_compiled)] = fresh_ranks.run(job)
    assert compiled_by_steps == []
    assert all_compiled == 1
