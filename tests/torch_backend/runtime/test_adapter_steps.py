"""A row's bits follow its own adapter, and neither its neighbours' nor the layout."""

import numpy as np
import pytest
import torch

from samesum import Engine, InputError, LoRA, Passes
from samesum.core.adapters.adapter import LowRank
from samesum.core.adapters.names import adaptable
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import DEEPSEEK_V3, EXPERTS, save_small
from tests.values import gaussian

CACHE = CacheSize(8, 64)
SLOTS = (1, 0, 2, 1)
SP = {"sp_min_token_num": 1}
slow = pytest.mark.slow


def random_adapter(spec, seed, pattern=""):
    """Return an adapter on the projections whose names contain `pattern`, with ranks from 1 to 20."""
    adapter = {}
    for index, (name, (outputs, inputs)) in enumerate(adaptable(spec).items()):
        rank = (7 * index + seed) % 20 + 1
        if pattern in name:
            a = gaussian((rank, inputs), "float32", seed + index, inputs**-0.5)
            adapter[name] = LowRank(a, gaussian((outputs, rank), "float32", seed, 0.1), scale=0.5 + index % 3)
    return adapter


def chunks_with(slots, length=5):
    return [
        Chunk(0, tuple(range(index, index + length)), (5,) * length, (index,), adapter=slot)
        for index, slot in enumerate(slots)
    ]


def hidden(runner, chunks):
    return runner.step(chunks, keep_hidden=True).hidden


def runner_with_adapters(checkpoint, group, **options):
    settings = Settings(device=group.device.type, max_loras=2, max_lora_rank=20, **options)
    runner = TorchRunner(checkpoint, settings, group, CACHE)
    runner.set_adapter(1, random_adapter(checkpoint.spec, 1))
    runner.set_adapter(2, random_adapter(checkpoint.spec, 2, "up_proj"))
    return runner


@pytest.mark.parametrize("fields", [{}, EXPERTS, pytest.param(DEEPSEEK_V3, marks=slow)], ids=["dense", "moe", "latent"])
@pytest.mark.parametrize("invariance", ["full", pytest.param("off", marks=slow)])
def test_in_fp32_an_adapter_acts_as_its_merged_weights(ranks, device, tmp_path, fields, invariance):
    checkpoint = open_checkpoint(save_small(tmp_path, **fields))

    def job(group):
        runner = runner_with_adapters(checkpoint, group, dtype="float32", invariance=invariance)
        adapted, base = (hidden(runner, chunks_with([slot])) for slot in (1, 0))
        merged = {
            f"{name}.weight": torch.from_numpy(checkpoint.read(f"{name}.weight", "float32") + scale * b @ a)
            for name, (a, b, scale) in random_adapter(checkpoint.spec, 1).items()
        }
        runner.load_tensors(merged)
        return adapted, base, hidden(runner, chunks_with([0]))

    [(adapted, base, merged)] = ranks.run(job, world_size=1)
    assert np.abs(adapted - merged).max() < 1e-3
    assert np.abs(adapted - base).max() > 0.1


DBO = {"enable_dbo": True, "dbo_prefill_token_threshold": 2}


@pytest.mark.parametrize(
    ("fields", "scheme", "options"),
    [
        ({}, None, {"tp": 3, "passes": Passes(**SP)}),
        (EXPERTS, "fp8-token", {"tp": 2, "dp": 2, "enable_expert_parallel": True, **DBO}),
        pytest.param({}, None, {"tp": 8, **DBO}, marks=slow),
        pytest.param({}, None, {"tp": 2, "passes": Passes(**SP, fuse_gemm_comms=False)}, marks=slow),
        pytest.param(EXPERTS, None, {"tp": 4, "passes": Passes(**SP)}, marks=slow),
        pytest.param(EXPERTS, "fp8-token", {"tp": 2}, marks=slow),
        pytest.param(DEEPSEEK_V3, None, {"tp": 2, "enable_expert_parallel": True, "passes": Passes(**SP)}, marks=slow),
        *(pytest.param({}, scheme, {"tp": 2, "passes": Passes(**SP)}, marks=slow) for scheme in SCHEMES),
    ],
)
def test_a_mixed_step_on_any_layout_has_the_bits_of_each_request_alone(
    ranks, device, tmp_path, fields, scheme, options
):
    checkpoint = open_checkpoint(save_small(tmp_path, **fields), quantization=scheme, load_format="dummy")

    def alone(group):
        runner = runner_with_adapters(checkpoint, group)
        by_request = np.concatenate([hidden(runner, [chunk]) for chunk in chunks_with(SLOTS)])
        return by_request, hidden(runner, chunks_with([0] * 4))

    def mixed(group):
        runner = runner_with_adapters(checkpoint, group, **options)
        # The second replica has no adapter of its own, but its experts get the first one's rows.
        return hidden(runner, chunks_with([0] * 4 if runner.replica else SLOTS))

    [(expected, base)] = ranks.run(alone, world_size=1)
    tp, dp = options["tp"], options.get("dp", 1)
    for rank, actual in enumerate(ranks.run(mixed, world_size=tp * dp, replicas=dp)):
        assert_same_bits(actual, expected if rank < tp else base)
    assert (expected != base).reshape(4, -1).any(1).tolist() == [slot > 0 for slot in SLOTS]


@pytest.mark.parametrize("scheme", [None, "fp8-token"])
def test_async_tp_fuses_as_many_matmuls_with_adapters_as_without(cpu_ranks, scheme):
    def job(group):
        checkpoint = open_checkpoint("tiny", layers=1, quantization=scheme)
        runner = runner_with_adapters(checkpoint, group, tp=2, passes=Passes(**SP))
        forms = (runner.ranged.form(9), runner.ranged_with_adapters()[0].form(9))
        assert ["lora" in form.forward.code for form in forms] == [False, True]
        names = ("all_gather_matmul", "matmul_reduce_scatter")
        return [[form.forward.code.count(f"samesum.{name}.") for name in names] for form in forms]

    assert cpu_ranks.run(job, world_size=2)[0] == [[2, 2], [2, 2]]


def test_an_adapter_is_replaced_under_its_graph(ranks, device, tmp_path):
    checkpoint = open_checkpoint(save_small(tmp_path))
    on_q, other_on_q, on_all = (random_adapter(checkpoint.spec, *case) for case in ((1, "q_proj"), (2, "q_proj"), (3,)))
    settings = Settings(device=device, max_lora_rank=20, cudagraph_capture_sizes=(2,))

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, CACHE)
        captures = []
        for adapter in (on_q, other_on_q, None, on_all, on_q):
            fresh = TorchRunner(checkpoint, settings.plain(), group, CACHE)
            for each in (runner, fresh):
                each.set_adapter(1, adapter)
            chunks = chunks_with([1, 0], length=1)
            assert_same_bits(hidden(runner, chunks), hidden(fresh, chunks))
            captures.append(runner.counts["captures"])
        with pytest.raises(InputError, match="no slot 2"):
            runner.set_adapter(2, on_q)
        return captures

    assert ranks.run(job, world_size=1) == [[1, 1, 1, 2, 2]]  # only an adapter on more layers needs a new graph


@pytest.mark.parametrize(
    ("fields", "scheme"), [({}, None), pytest.param(EXPERTS, "fp8-token", marks=slow)], ids=["dense", "moe in fp8"]
)
def test_a_recording_with_an_adapter_has_all_ops_of_one_without(cpu_ranks, tmp_path, fields, scheme):
    checkpoint = open_checkpoint(save_small(tmp_path, num_hidden_layers=1, **fields), quantization=scheme)

    def job(group):
        runner = runner_with_adapters(checkpoint, group, tp=2, passes=Passes(**SP))
        ops_by_slot = []
        for slot in (0, 1):
            with runner.recording(np.arange(5)) as activations:
                runner.step(chunks_with([slot]))
            ops_by_slot.append([(each.layer, each.op, each.values.shape) for each in activations])
        return ops_by_slot

    without, with_adapter = cpu_ranks.run(job, world_size=2)[0]
    assert len(without) > 10 and set(with_adapter) >= set(without)


@pytest.mark.usefixtures("borrowed_ranks")
def test_a_running_request_keeps_its_bits_when_the_cache_gives_way_to_an_adapter(tmp_path):
    folder = save_small(tmp_path, num_hidden_layers=1)
    adapter = {
        "model.layers.0.mlp.up_proj.lora_A.weight": gaussian((2, 72), "float32"),
        "model.layers.0.mlp.up_proj.lora_B.weight": gaussian((300, 2), "float32"),
    }
    with Engine(folder, device="cpu") as engine:
        [expected] = engine.generate([[1, 2, 3]], max_tokens=24, ignore_eos=True)
        engine.load_adapter("late", adapter, lora=LoRA(r=2))
        running = engine.submit([1, 2, 3], max_tokens=24, ignore_eos=True)
        short = engine.submit([4, 5], max_tokens=2)
        by_id = {}
        for id, generation in engine.finished():
            by_id[id] = generation
            if id == short:
                adapted = engine.submit([1, 2, 3], max_tokens=1, adapter="late")
    actual = by_id[running]
    assert by_id[adapted].logprobs[0] != expected.logprobs[0]
    assert (actual.token_ids, actual.logprobs) == (expected.token_ids, expected.logprobs)
