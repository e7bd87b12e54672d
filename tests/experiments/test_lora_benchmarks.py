"""The parts of `jobs` and `speed` that measure LoRA."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from samesum import InputError, LoRA
from samesum.core.numerics.orders import MIB
from samesum.experiments import Context
from samesum.experiments.benchmarks import lora, whole_jobs
from samesum.experiments.performance import jobs, speed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("borrowed_ranks")]


def test_only_the_column_for_no_adapter_runs_the_base_model(monkeypatch):
    has_adapter = []

    def run_in_this_process(command, **_):
        engine, folder = command[3], Path(command[4])
        has_adapter.append((engine, (folder / whole_jobs.ADAPTER).exists()))
        whole_jobs.main(engine, folder, "cpu", seed=0)

    vllm = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=dict))
    monkeypatch.setattr(jobs, "find_spec", lambda _: True)
    monkeypatch.setattr(jobs, "version", lambda _: "0")
    monkeypatch.setattr(jobs, "subprocess", SimpleNamespace(run=run_in_this_process))
    context = Context(quick=True, part="llama8b-lora")
    assert [case["case"] for case in jobs.cases(context)] == ["start-up", "latency-8", "rollouts"]

    row = jobs.row(context, jobs.cases(context)[-1])
    assert has_adapter == [("samesum", True), ("samesum", False), ("vllm", True)]
    assert row["ours_us"] and row["no_adapter_us"] and row["peer_us"]
    assert vllm.LLM.call_args.kwargs.items() >= {"enable_lora": True, "max_lora_rank": 16}.items()
    assert {call.kwargs["lora_request"]["lora_int_id"] for call in vllm.LLM().generate.call_args_list} == {1}


def test_the_adapter_of_a_job_changes_its_logprobs(tmp_path):
    def logprobs():
        [sample] = whole_jobs._samesum(tmp_path, "cpu", None)([[1, 2, 3]], max_tokens=1)
        return sample.logprobs

    (tmp_path / "config.json").write_text(json.dumps(jobs.TINY))
    base = logprobs()
    jobs.write_adapter(tmp_path, seed=0)
    assert logprobs() != base


def test_a_step_has_pefts_gradient_and_is_not_timed_against_another_adapter(cpu_ranks):
    def job(group):
        row = lora.whole_step(group, "tiny", LoRA(), packs=1, length=3)
        peft_trainer = lora._peft_trainer

        def with_other_values(checkpoint, *arguments):
            trainable = lora.Trainable.of(checkpoint.spec, lora=LoRA())
            other = lora._with_random_adapter(replace(checkpoint, seed=1), trainable)
            return peft_trainer(replace(checkpoint, updates=other.updates), *arguments)

        with (
            mock.patch.object(lora, "_peft_trainer", with_other_values),
            mock.patch.object(lora, "require_like_norms"),
            pytest.raises(AssertionError, match="the gradients differ"),
        ):
            lora.whole_step(group, "tiny", LoRA(), packs=1, length=3)
        return row

    [row] = cpu_ranks.run(job, world_size=1)
    assert 0 < row["gradient_error"] < 0.05 and "PEFT" in row["peer"]


def test_rollouts_with_a_step_run_and_a_lack_of_memory_is_a_row(monkeypatch):
    context = Context(quick=True, part="lora")
    with_experts = speed.EXPERIMENT.cases(context)[-1]
    assert speed.EXPERIMENT.row(context, with_experts)["fits"]
    monkeypatch.setattr(lora, "_peaks", mock.Mock(side_effect=InputError("too little memory on rank 0")))
    assert not speed.EXPERIMENT.row(context, with_experts)["fits"]


def test_the_kv_cache_counts_in_the_peak_of_rollouts_and_not_in_that_of_a_step():
    before, step, after = (
        lora.Peak(*(MIB * count for count in peak)) for peak in ((20, 40, 62), (50, 10, 70), (21, 30, 55))
    )
    row = lora.memory_row(55 * MIB, before, step, after)
    assert (row["value"], row["step_peak_mib"], row["rollouts_peak_mib"], row["card_mib"]) == (1.1, 50, 60, 70)
