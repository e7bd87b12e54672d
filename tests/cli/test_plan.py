import json
import re
from functools import partial

import pytest

from samesum.core.cost.plan import make_plan
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import GEMMA_3_27B, save_small
from tests.costs import write_kernel_fit


def test_the_70b_on_4_ranks(samesum):
    plan = json.loads(samesum("plan", "--model", "llama-3.3-70b", "--tp", 4, "--json").out)
    assert plan["ranks"][1]["heads"] == [16, 32] and plan["ranks"][1]["kv_bytes_per_token"] == 80 * 2 * 2 * 128 * 2
    assert [(row["last"], row["passes"]) for row in plan["token_ranges"]] == [
        (128, ["fusion"]),
        (2047, []),
        (8192, ["sp", "async-tp"]),
    ]
    assert plan["token_ranges"][1]["wire_bytes_at_last"] == 161 * 2047 * 8192 * 2 * 2 * 3 // 4
    assert plan["graphs"][3] == {"size": 8, "first": 5, "most_padded_rows": 3, "split": False}


def test_it_needs_no_weights(samesum, tmp_path):
    (save_small(tmp_path / "[red]") / "model.safetensors").unlink()
    status, out, _ = samesum("plan", "--model", "[red]", "--tp", 3, "--enforce-eager")
    assert status == 0 and out.startswith("[red], 2 layers") and "no graphs" in out


@pytest.mark.parametrize(
    ("model", "scheme", "options"),
    [("tiny", None, {"tp": 3}), ("tiny-moe", "fp8-token", {"tp": 2, "dp": 2, "enable_expert_parallel": True})],
)
def test_the_planned_weights_are_what_the_ranks_hold(cpu_ranks, model, scheme, options):
    checkpoint, settings = open_checkpoint(model, quantization=scheme), Settings(**options)
    held = cpu_ranks.run(
        lambda group: sum(
            x.nbytes
            for x in TorchRunner(checkpoint, settings, group, CacheSize(1, 1)).model.state_dict().values()
            if x.is_floating_point()
        ),
        world_size=settings.ranks,
        replicas=settings.dp,
    )
    assert [row["weight_bytes"] for row in make_plan(checkpoint.spec, settings)["ranks"]] == held


@pytest.fixture
def plan(samesum, tmp_path):
    return partial(samesum, "plan", "--fit", write_kernel_fit(tmp_path / "kernel_fit.json"))


def test_predictions_are_marked_modelled_and_fall_with_more_ranks(plan):
    big = partial(plan, "--model", "llama-3.3-70b", "--gpu-memory", 400, "--tp")
    one, two, eight = (json.loads(big(tp, "--json").out)["predictions"] for tp in (1, 2, 8))
    assert eight["kind"] == "modelled" and "modelled ms" in big(8).out
    for a, b, c in zip(one["steps"], two["steps"], eight["steps"], strict=True):
        assert a["us"] > b["us"] > c["us"] > a["us"] / 8 and a["collectives_us"] == 0 < b["collectives_us"]
    assert [row["tokens"] for row in one["steps"]] == [1, 8, 64, 256, 512, 2048, 8192]


@pytest.mark.parametrize(
    "layout", ["--tp 16 --invariance batch", "--model tiny-moe --dp 4 --enable-expert-parallel --gpus-per-node 2"]
)
def test_across_nodes_it_needs_a_network(plan, layout):
    assert "no predicted times: the collectives cross nodes" in plan(*layout.split()).out
    slow, fast = (
        json.loads(plan(*layout.split(), "--network-gbps", gbps, "--network-latency-us", 5, "--json").out)
        for gbps in (10, 400)
    )
    assert slow["predictions"]["steps"][-1]["us"] > fast["predictions"]["steps"][-1]["us"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network-gbps 400", "needs both"),
        ("--network-gbps nan --network-latency-us 5", "--network-gbps is nan"),
        ("--gpus-per-node 9", "up to 8"),
        ("--gpu-memory inf", "--gpu-memory is inf"),
        ("--context 0", "--context is 0"),
        ("--fit missing.json", "cannot read"),
    ],
)
def test_bad_input_names_its_cause(plan, flags, message):
    status, _, err = plan(*flags.split())
    assert status == 2 and message in err


def test_it_takes_a_config_and_vllms_names(samesum, tmp_path):
    config = save_small(tmp_path / "model") / "config.json"
    (tmp_path / "mine.json").write_text(config.read_text())
    for model in ((config,), ("--model", config), ("mine.json",)):
        status, out, err = samesum("plan", *model, "--dtype", "half", "--quantization", "fp8")
        assert (status, err) == (0, "") and "2 layers, float16 and fp8-token" in out


@pytest.mark.parametrize("ranks", [9, 16])
def test_it_warns_when_one_rank_holds_half_of_the_experts(samesum, tmp_path, ranks):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 32}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    status, _, err = samesum("plan", path, "--dp", ranks, "--enable-expert-parallel", "--json")
    assert status == 0 and ("rank 8 holds 16 of the 32 experts" in err if ranks == 9 else not err)


def test_it_warns_when_the_weights_and_cache_do_not_fit(samesum):
    def warning(*flags):
        status, _, err = samesum("plan", "--model", "llama-3.3-70b", "--json", *flags)
        assert status == 0
        return err

    assert "do not fit" in warning() and "raise --tp" in warning() and not warning("--gpu-memory", 200)
    most = int(re.search(r"at most (\d+)", warning("--tp", 2, "--kv-cache-tokens", 100_000))[1])
    assert not warning("--tp", 2, "--kv-cache-tokens", most) and warning("--tp", 2, "--kv-cache-tokens", most + 1)


def test_r1_fits_two_nodes_only_with_its_experts_spread(samesum):
    flags = ("plan", "deepseek-r1", "--tp", 8, "--dp", 2, "--network-gbps", 400, "--network-latency-us", 5, "--json")
    assert samesum(*flags).err.endswith("; spread the experts with --enable-expert-parallel and a larger --dp\n")
    status, out, warnings = samesum(*flags, "--enable-expert-parallel")
    plan = json.loads(out)
    assert (status, warnings, plan["ranks"][15]["experts"]) == (0, "", [240, 256])
    assert plan["ranks"][0]["kv_bytes_per_token"] == 61 * 576 * 2 and len(plan["predictions"]["steps"]) == 7


def test_qwen3_30b_trains_on_8_gpus_only_with_its_experts_spread(samesum):
    flags = ("plan", "qwen3-30b-a3b", "--dp", 8, "--train", "--recompute", "--json")
    _, out, warnings = samesum(*flags)
    assert warnings.endswith("or add --enable-expert-parallel\n")
    replicated = json.loads(out)["training"]["ranks"][0]
    status, out, warnings = samesum(*flags, "--enable-expert-parallel")
    spread = json.loads(out)["training"]["ranks"][0]
    assert (status, warnings) == (0, "")
    assert spread["weight_bytes"] < replicated["weight_bytes"] / 5
    # Either way, the optimiser holds each parameter once over all ranks.
    assert spread["optimizer_bytes"] == replicated["optimizer_bytes"] == 3 * spread["gradient_bytes"]


@pytest.mark.large
def test_an_adapter_on_r1_trains_on_16_gpus_with_the_experts_spread(samesum):
    layout = ("--tp", 8, "--dp", 2, "--enable-expert-parallel")
    status, out, warnings = samesum("plan", "deepseek-r1", *layout, "--lora-r", 16, "--recompute", "--json")
    ranks = json.loads(out)["training"]["ranks"]
    assert (status, warnings, len(ranks)) == (0, "", 16)
    experts_adapter = 58 * 256 * 3 * 16 * (7168 + 2048)
    assert 1 < sum(rank["gradient_bytes"] for rank in ranks) / (4 * experts_adapter) < 1.1  # each has one owner


def test_it_says_how_many_sequences_fit_and_times_no_more(plan):
    flags = ("--model", "llama-3.3-70b", "--tp", 4, "--quantization", "fp8", "--context", 8192)
    made = json.loads(plan(*flags, "--json").out)
    fitting, rank = made["predictions"]["sequences_that_fit"], made["ranks"][0]
    gib = (rank["weight_bytes"] + fitting * 8192 * rank["kv_bytes_per_token"]) / 2**30
    assert 0.87 < gib / 79.6 < Settings.gpu_memory_utilization  # the rest of the engine's share is for activations
    assert [row["sequences"] for row in made["predictions"]["steps"] if row["phase"] == "decode"] == [1, 8, 64, fitting]
    assert f"fit a replica's KV cache at once: {fitting}\n" in plan(*flags).out


def test_a_stated_cache_limits_the_prefills_too(plan):
    modelled = json.loads(plan("--model", "llama-3.1-8b", "--kv-cache-tokens", 3500, "--json").out)["predictions"]
    assert modelled["sequences_that_fit"] == max(row["sequences"] for row in modelled["steps"]) == 3


@pytest.mark.parametrize("flags", ["--model llama-3.3-70b", "--kv-cache-tokens 512"])
def test_nothing_is_timed_where_no_sequence_fits(plan, flags):
    status, out, _ = plan(*flags.split())
    assert status == 0 and "no predicted times: no sequence of 1024 tokens fits" in out


def test_layers_with_a_window_hold_only_that_of_a_sequence(plan, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(GEMMA_3_27B))
    made = json.loads(plan(config, "--context", 131072, "--json").out)
    assert 131072 * made["ranks"][0]["kv_bytes_per_token"] > 60 * 2**30
    assert made["predictions"]["sequences_that_fit"] == 1
