"""Each built-in experiment runs once with --quick, on the ranks that all tests share."""

import gc
import os
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import SkipTest

import pytest

from samesum import torch_backend
from samesum.cli.run import BUILT_IN
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.settings.settings import Settings
from samesum.core.settings.thresholds import RECORD
from samesum.experiments import Context, Experiment, read_record, run
from samesum.experiments.bits import accumulation, invariance, on_policy, on_policy_experts
from samesum.experiments.bits.long_answers import stories
from samesum.experiments.harness import model_steps, ranks
from samesum.experiments.performance import ablation
from samesum.experiments.tools import stress
from samesum.options import Options
from tests.commands import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow
QUICK = Context(quick=True)


@pytest.fixture(autouse=True)
def shared_ranks(cpu_ranks, monkeypatch):
    """Where an experiment would end its ranks, these only drop what they have loaded."""

    def kept_up(size, **_):
        run = partial(cpu_ranks.run, world_size=size)
        close = partial(cpu_ranks.run, ranks._forget)
        return SimpleNamespace(device="cpu", world_size=8, run=run, run_job=cpu_ranks.run_job, close=close)

    monkeypatch.setattr(torch_backend, "Ranks", kept_up)
    cpu_ranks.run(lambda _: gc.freeze())  # or each drop would walk all that they have imported
    with closing(ranks.STANDING):
        yield


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture
def quick(samesum, out):
    def rows(name):
        if not (path := out / f"{name}.json").exists():
            assert (ended := samesum("run", name, "--quick", "--out", out)).status == 0, ended.err
        return read_record(path)["rows"]

    return rows


def by(rows, *names):
    return {tuple(map(row.get, names)) if names[1:] else row.get(names[0]): row for row in rows}


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_experiment_writes_a_row_for_each_case_and_its_tables(quick, out, name):
    experiment = import_module(f"samesum.experiments.{BUILT_IN[name]}.{name}").EXPERIMENT
    assert len(quick(name)) == len(experiment.cases(QUICK)) > 0
    assert read_record(out / f"{name}.json")["provenance"]["complete"]
    assert {path.suffix for path in out.glob(f"{name}.*")} == {".json", ".md", ".tex", ".csv"} | (
        {".png", ".pdf"} if experiment.plot else set()
    )
    assert all(row["kind"] in ("measured", "shared") for row in quick(name) if "samples" in row)


def test_a_case_that_its_ranks_skip_is_a_row_and_the_ranks_stay_up(tmp_path):
    def row(context, case):
        def on_rank(_):
            if case["n"] == 1:
                raise SkipTest("no peer")
            return os.getpid()

        return {"processes": context.on_ranks(on_rank, 2)}

    experiment = Experiment(name="skips", question="?", cases=lambda _: [{"n": n} for n in range(3)], row=row)
    before, skipped, after = run(experiment, tmp_path)
    assert skipped == {"n": 1, "skipped": "no peer"} and before["processes"] == after["processes"]


def test_in_bf16_only_the_orders_that_round_after_each_add_differ_from_rank_order(quick):
    rows = by(quick("orders"), "order")
    assert rows["pairwise"]["percent_unlike_rank"] == 0 and 30 < rows["nccl-ring"]["percent_unlike_rank"] < 35
    assert rows["pairwise-narrow"]["percent_changed_by_size"] == 0 < rows["nccl-ring"]["percent_changed_by_size"]
    assert rows["rank"]["relative_rms_error"] < rows["pairwise-narrow"]["relative_rms_error"]


def test_each_mode_keeps_its_promise_and_a_size_limit_breaks_it(quick):
    rows = by(quick("invariance"), "tp", "sums")
    changed = {key: (row["changed_by_batch"], row["changed_by_tp"]) for key, row in rows.items()}
    assert (changed[4, "full"], changed[4, "batch"], changed[4, invariance.CROSSED]) == ((0, 0), (0, 3), (3, 3))
    assert rows[4, "full"]["perplexity"] == rows[1, "full"]["perplexity"] != rows[4, "batch"]["perplexity"]


def test_a_script_on_its_own_ranks_gives_the_same_rows(quick, tmp_path):
    script = [sys.executable, ROOT / "experiments/bits/fp8.py", "--quick", "--name", "again", "--out", tmp_path]
    subprocess.run(script, env=ENVIRONMENT, check=True, capture_output=True)

    def untimed(rows):
        return [{name: row[name] for name in row if name != "samples" and not name.endswith("_us")} for row in rows]

    assert untimed(read_record(tmp_path / "again.json")["rows"]) == untimed(quick("fp8"))


@pytest.mark.parametrize("name", ["orders", "invariance"])
def test_numeric_rows_rerun_to_the_same_values(quick, name):
    experiment, rows = import_module(f"samesum.experiments.{BUILT_IN[name]}.{name}").EXPERIMENT, quick(name)
    [case] = (case for case in experiment.cases(QUICK) if "nccl-ring" in case.values())
    assert case | experiment.row(QUICK, case) in rows


def test_every_fp8_scheme_errs_more_than_bf16_and_hardly_moves_the_perplexity(quick):
    rows = by(quick("fp8"), "part", "weights")
    assert rows["model", "bfloat16"]["rms_logprob_error"] == 0
    for scheme in SCHEMES:
        assert (
            5 * rows["matmul", "bfloat16"]["relative_rms_error"] < rows["matmul", scheme]["relative_rms_error"] < 0.05
        )
        assert rows["model", scheme]["rms_logprob_error"] > 0
        assert rows["model", scheme]["over_bfloat16"] == pytest.approx(1, abs=0.05)


def test_an_fp8_chain_errs_less_if_it_is_restarted_and_more_than_one_in_bf16(tmp_path):
    rows = by(run(accumulation.EXPERIMENT, tmp_path, QUICK), "data", "sums")
    for data in accumulation.DATA:
        bf16, whole, restarted = (rows[data, sums]["rms_error_percent"] for sums in accumulation.SUMS)
        assert 0 < 100 * bf16 < restarted < whole / 2


def test_only_our_trainer_has_the_samplers_logprobs_and_one_set_of_weights(quick):
    rows = [row for row in quick("on_policy") if row["figure"] != on_policy.REWARD]
    assert len(rows) == 12 and all((row["value"] == 0) == (row["trainer"] == on_policy.OURS) for row in rows)


def test_with_experts_only_our_trainer_has_no_gap_and_a_run_that_starts_again_ends_alike(quick):
    rows = [row for row in quick("on_policy_experts") if row["run"] == on_policy_experts.CONTROL]
    values = {key: row["value"] for key, row in by(rows, "trainer", "rollouts", "figure").items()}
    for trainer, rollouts in on_policy_experts.SETUPS.values():
        for figure in (on_policy.GAP, on_policy_experts.SPREAD):
            assert (values[trainer, rollouts, figure] == 0) == (trainer == on_policy.OURS)
        assert values[trainer, rollouts, on_policy_experts.DIVERGED] == 0
        assert values[on_policy.OURS, rollouts, on_policy_experts.ROUTES] == 0


def test_setups_side_by_side_give_each_result_while_another_still_waits():
    released = threading.Event()

    def slow():
        assert released.wait(timeout=60)
        yield "slow", 0

    results = on_policy_experts.side_by_side([slow(), (("quick", index) for index in range(2))])
    assert [next(results), next(results)] == [("quick", 0), ("quick", 1)]
    released.set()
    assert list(results) == [("slow", 0)]


def test_a_story_is_rewarded_for_each_word_once_and_no_held_out_noun_is_trained_on():
    assert stories.reward("Tigers, a tiger and a brainstorm", ["tiger", "storm", "river", "bell"]) == 0.25
    assert stories.reward(" ".join(stories.TRAINING_NOUNS), stories.HELD_OUT_NOUNS) == 0


def test_a_sum_is_rewarded_by_its_first_number_and_no_answer_gets_nothing():
    for text, expected in {" 12.": 1, " 13, not 12": 0.5, " 9": 0.25, "": 0, " twelve": 0}.items():
        assert on_policy.reward(text, "12") == expected


def test_a_graph_pads_every_replica_to_the_fullest(quick):
    assert {row["loads"]: row["percent_padding"] for row in quick("graphs")} == {"3": 25, "4 4": 0, "7 1": 50}
    assert all("graphs (not captured)" in row["ran"] for row in quick("graphs"))


def test_overlap_is_timed_on_and_off_in_both_phases_under_tp_and_with_experts(quick):
    rows = by(quick("overlap"), "dp", "phase")
    assert len(rows) == 4 and all(list(row["samples"]) == ["dbo_off", "dbo_on"] for row in rows.values())
    assert all("overlap" in row["ran"] and ("dispatch" in row["ran"]) == (row["dp"] > 1) for row in rows.values())


def test_in_the_ablation_only_fp8_and_the_other_modes_change_the_bits(quick):
    rows = by(quick("ablation"), "configuration")
    assert "a GPU for each rank" in rows.pop("baseline over NCCL")["skipped"]
    for name, row in rows.items():
        assert (row["bits"] == "changed") == ("FP8" in name or "mode" in name), name
    assert rows["baseline"]["ran"] == "" and len(rows["all"]["ran"].split(", ")) == len(ablation.ALL)
    assert rows["baseline + FP8"]["weights_mib"] < rows["baseline"]["weights_mib"]


def test_a_step_is_not_timed_if_its_bits_differ_or_its_feature_did_not_run():
    def planted(group):
        checkpoint, size = model_steps.timed_model(QUICK), model_steps.cache_for(1)
        runners = {
            mode: model_steps.load(group, checkpoint, Settings(invariance=mode), size) for mode in ("full", "batch")
        }
        with pytest.raises(AssertionError, match="overlap did not run"):
            runners["full"].require(used=["overlap"])
        with pytest.raises(AssertionError, match="batch against full"):
            model_steps.time_step(group, runners, model_steps.prefill_step(checkpoint, 3))

    QUICK.on_ranks(planted, 1)


def test_on_a_cpu_only_our_collectives_are_timed_and_their_fit_is_shared(quick, out):
    timed = ("ours", "ours, chunked")  # the rows that pin a protocol need symmetric memory
    assert all(("skipped" in row) != (row["implementation"] in timed) for row in quick("collectives"))
    assert {row["kind"] for row in read_record(out / "link_fit.json")["rows"] if "curve" in row} == {"shared"}


def test_the_schedules_are_timed_and_give_a_file_that_the_engine_reads(quick, out):
    *sites, requests = quick("thresholds")
    assert all(len(row["samples"]) == 5 for row in sites) and len(requests["samples"]) == 3
    [tuned] = read_record(path := out / f"{RECORD}.json")["rows"]
    _, settings = Options(tp=2, device="cpu", thresholds=path).resolve()
    assert tuned["kind"] == "shared" and settings.passes.sp_min_token_num == tuned["sp_min_token_num"]


def test_the_kernels_fit_is_checked_on_whole_steps_that_it_never_saw(quick, out):
    steps = [row for row in quick("step_kernels") if row["op"] == "whole step"]
    check = read_record(out / "kernel_fit.json")["rows"][-1]
    assert (check["check"], check["held_out"]) == ("whole step", len(steps))


def test_a_grpo_step_runs_with_and_without_shared_prompts_beside_one_run_of_trl(quick):
    rows = by(quick("rl_step"), "case", "share_prefixes")
    shared, unshared = rows["rollouts", True], rows["rollouts", False]
    assert shared["ours_settings"]["share_prefixes"] and not unshared["ours_settings"]["share_prefixes"]
    assert shared["peer"].endswith("with transformers' generate") and shared["peer_us"] == unshared["peer_us"]
    assert 0 < shared["peer_rollouts_us"] < shared["peer_us"] and 0 < shared["ours_rollouts_us"] < shared["ours_us"]
    ours, trls = shared["grad_norms"].values()
    assert len(ours) == len(trls) == 3 and 0.5 < sum(ours) / sum(trls) < 2  # The losses have the same scale.


@pytest.mark.large
def test_a_grpo_step_with_lora_runs_in_each_fp8_scheme_beside_one_run_in_bf16(samesum, tmp_path):
    assert (ended := samesum("run", "rl_step", "--quick", "--part", "fp8", "--out", tmp_path)).status == 0, ended.err
    [record] = tmp_path.glob("*.json")
    rows = read_record(record)["rows"]
    assert [row["fp8_settings"]["quantization"] for row in rows] == ["fp8-token", "fp8-block"]
    assert rows[0]["bf16_us"] == rows[1]["bf16_us"] and "quantization" not in rows[0]["bf16_settings"]
    assert all(row["grad_norms"]["fp8"] != row["grad_norms"]["bf16"] for row in rows)


def test_no_bit_changes_under_stress(tmp_path):
    rows = run(stress.experiment(3, None), tmp_path)
    trained = rows[-stress.TRAINING.ranks :]
    assert all(row["shared_rows"] and row["async-tp"] and row["compared"] and not row["differing"] for row in trained)
    hybrid = [row for row in rows if row["configuration"] == stress.HYBRID]
    assert len(hybrid) == 4 and all(row["compared"] and row["cached"] and row["preemptions"] for row in hybrid)
    assert not any(row["differing"] or row["leaked_pages"] for row in hybrid)
    rows = rows[: -len(trained) - len(hybrid)]
    assert len(rows) == 18 and all(row["compared"] and row["dispatch"] and not row["differing"] for row in rows)
    assert all(row["cached"] and row["preemptions"] and not row["leaked_pages"] for row in rows[6:10])
    assert all(row["shared_reads"] for row in rows[14:])


def test_overlap_in_a_trace_needs_two_streams():
    spans = [(0, 10, 1), (5, 10, 1), (12, 8, 2), (30, 1, 2)]
    events = [{"cat": "kernel", "ts": start, "dur": time, "args": {"stream": stream}} for start, time, stream in spans]
    assert stress.overlap_in({"traceEvents": [*events, {"cat": "cpu_op"}]}) == {"busy_us": 21, "overlapped_us": 3}
