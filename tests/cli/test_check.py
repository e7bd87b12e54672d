import json
from dataclasses import replace

import pytest

from samesum import Order
from samesum.check import dots, jobs, run
from samesum.core.settings.settings import Settings
from samesum.torch_backend.passes import dispatch
from samesum.torch_backend.passes.graphs import PassReport


@pytest.mark.slow
def test_the_main_job(samesum, device):
    status, out, _ = samesum("check", "--device", device, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    [handover] = [row for row in rows if row["phase"] == "handover"]
    assert (handover["status"], handover["compared"]) == (("pass", 16) if device == "cuda" else ("skipped", 0))
    rows.remove(handover)
    assert {(row["status"], row["comparison"], row["differing"]) for row in rows} == {("pass", "bits", 0)}
    *trained, all_reduce = (row for row in rows if row["phase"] == "train")
    assert {(row["tp"], row["dp"]) for row in trained} == {(1, 1), (2, 1), (3, 1), (4, 1), (8, 1), (1, 3), (2, 2)}
    assert {(row["passes"], row["features"]) for row in trained} == {
        ("", ""),
        ("", "lora"),
        ("sp", ""),
        ("sp", "fp8"),
        ("sp+async-tp", "recompute"),
        ("sp+async-tp", "recompute+lora"),
        ("", "sharing"),
        ("sp+async-tp", "recompute+sharing"),
        ("sp+async-tp", "recompute+dispatch"),
    }
    [latent] = (row for row in trained if row["model"] == "tiny-latent")
    assert latent["compared"] > 5e5
    trained.remove(latent)
    assert all(row["compared"] > (3e4 if "lora" in row["features"] else 1e6) for row in trained)
    assert all_reduce["changed_with_dp"] > 1000
    *invariant, by_size = rows = [row for row in rows if row["phase"] != "train"]
    assert {row["tp"] for row in invariant} == {1, 2, 3, 4, 8}
    schedules = {(row["batch"], row["phase"]) for row in invariant}
    assert {(row["batch"], row["phase"]) for row in invariant if "adapters" in row["features"]} == schedules - {
        ("forked", "decode")
    }
    assert schedules == {
        ("together", "prefill"),
        ("alone", "prefill"),
        ("together", "decode"),
        ("cut", "prefill"),
        ("shared", "decode"),
        ("forked", "decode"),
    }
    assert {row["passes"] for row in rows} == {"", "sp", "sp+async-tp", "fusion", "sp+fusion", "sp+async-tp+fusion"}
    assert {row["transport"] for row in rows} == ({"gloo"} if device == "cpu" else {"symmetric", "nccl", "gloo"})
    assert {row["features"] for row in rows if "adapters" not in row["features"]} == {
        *("", "graphs", "overlap", "experts", "experts+dispatch", "graphs+overlap+experts+dispatch"),
        "graphs+overlap+sharing+preemption",
        "graphs+overlap+shared_reads",
    }
    assert {row["batch"] for row in rows if row["model"] == "tiny-hybrid"} == {"cut", "shared"}
    assert {row["dp"] for row in rows} == {1, 2}
    assert min(row["compared"] for row in invariant) > 7000 and invariant[0]["compared"] > 100_000
    assert by_size["expected_to_differ"] and by_size["changed_with_batch"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_other_dtypes_on_the_gpu(samesum, dtype):
    status, out, _ = samesum("check", "--device", "cuda", "--dtype", dtype, "--tp", "3", "--transport", "symmetric")
    assert (status, out.count("same bits")) == (0, 26 if dtype == "float32" else 27)  # fp32 shares no reads


def test_rows_fail_for_a_wrong_order_an_idle_pass_or_feature_and_a_by_size_that_does_not_differ(samesum, monkeypatch):
    class Faulty(run.TorchRunner):
        def __init__(self, checkpoint, settings, *rest):
            dispatch.norm_fusion = lambda _: PassReport("fusion")  # in the rank's process only
            wrong = {"order": Order("rank")} if settings.dp == 2 else {}
            super().__init__(checkpoint, replace(settings, enforce_eager=True, **wrong), *rest)

    def few(make, *kept):
        return lambda *arguments: [job for job in make(*arguments) if tuple(job.required) in kept]

    monkeypatch.setattr(run, "TorchRunner", Faulty)
    monkeypatch.setattr(run, "tp_jobs", few(jobs.tp_jobs, ("fusion",), ("sp",)))
    monkeypatch.setattr(run, "feature_jobs", few(jobs.feature_jobs, ("graphs",), ("dp",)))
    monkeypatch.setattr(jobs, "Order", lambda *_, **__: Order("rank"))
    status, out, _ = samesum(
        "check", "--device", "cpu", "--tp", 4, "--layers", 1, "--reference-prompts", 4, "--no-training"
    )
    assert status == 1
    assert "FAIL: TP 2, together, decode, pairwise-narrow: against JAX: hidden states, the first is at" in out
    for reason in ("the pass fusion rewrote nothing", "graphs did not run", "expected to change with the batch"):
        assert reason in out
    assert "1 rows pass, 4 fail, 1 skipped" in out


def test_experts_are_not_held_to_a_bound_in_16_bits(samesum):
    status, _, err = samesum(
        "check", "--device", "cpu", "--model", "tiny-moe", "--invariance", "off", "--tp", 1, "--layers", 1
    )
    assert status == 2 and "a rounding can change a token's experts" in err


def test_a_card_whose_dot_products_do_not_match_the_table_gets_the_bound(
    samesum, monkeypatch, cpu_ranks, borrowed_ranks
):
    monkeypatch.setattr(run, "tp_jobs", lambda *arguments: list(jobs.tp_jobs(*arguments))[:1])
    monkeypatch.setattr(run, "feature_jobs", lambda *_: [])
    monkeypatch.setattr(
        run, "by_size_job", lambda *arguments: jobs.by_size_job(*arguments)._replace(skipped="left out")
    )
    flags = ("--device", "cpu", "--tp", 1, "--layers", 1, "--reference-prompts", 2, "--arithmetic", "ampere")
    status, out, _ = samesum("check", *flags)
    assert status == 0 and "the dot products of CPU are not those of ampere" in out and "same bits" not in out
    unknown = dots.Device("a card", 1, "ada")
    assert dots.arithmetic_of(unknown, cpu_ranks, Settings(predicted="exact"), in_fp8=True) == ("exact", "")
    assert (
        "no row for a card in FP8"
        in dots.arithmetic_of(unknown._replace(arithmetic="ampere"), cpu_ranks, Settings(), in_fp8=True)[1]
    )
