"""The experiment `jobs`: its engines, its rows, and the work that it counts."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from samesum import RankError
from samesum.core.cost.work import kernels_of
from samesum.core.model.dummy import dummy_tensor
from samesum.core.model.kernels import Step
from samesum.core.model.tensors import EMBEDDING, parameter_count
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, read_record, run
from samesum.experiments.benchmarks.whole_jobs import columns, engines, least_work, models
from samesum.experiments.benchmarks.whole_jobs.catalog import JOBS, Job, Prompt, uniform
from samesum.experiments.performance import jobs

# It logs each start and each call, and in the mode that FAULTY_MODE names it gives `throughput` too few tokens.
STAND_IN = """
import os
from types import SimpleNamespace

SamplingParams = SimpleNamespace
MODE = os.environ["VLLM_BATCH_INVARIANT"]

def log(*words):
    with open(os.environ["LOG"], "a") as file:
        print(MODE, *words, file=file)

class LLM:
    def __init__(self, folder, **options):
        assert os.path.exists(f"{folder}/config.json") and options["load_format"] == "dummy"
        log("start", folder, options.get("max_lora_rank"))

    def generate(self, prompts, params, use_tqdm, lora_request):
        log("call", prompts, lora_request and lora_request["lora_int_id"])
        is_faulty = MODE == os.environ.get("FAULTY_MODE") and getattr(params[0], "top_p", 1) == 0.95
        for prompt, sampling in zip(prompts, params, strict=True):
            samples = [SimpleNamespace(token_ids=[0] * (sampling.max_tokens - is_faulty))] * sampling.n
            yield SimpleNamespace(outputs=samples, prompt_logprobs=prompt["prompt_token_ids"])
"""


@pytest.fixture
def vllm_log(tmp_path, monkeypatch):
    """Put a stand-in for vLLM on the path, and return a function that gives its log's lines of one kind."""
    (tmp_path / "vllm/lora").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text(STAND_IN)
    (tmp_path / "vllm/lora/request.py").write_text("LoRARequest = dict")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    monkeypatch.setattr(jobs, "version", lambda _: "0")
    return lambda kind: re.findall(rf"^(\d) {kind} (.*)", (tmp_path / "log").read_text(), re.M)


@pytest.mark.slow
def test_a_run_that_fails_keeps_its_rows_and_resumes_with_only_the_jobs_that_are_left(tmp_path, monkeypatch, vllm_log):
    monkeypatch.setitem(jobs.VLLM_ENVIRONMENTS, "ours", {"VLLM_BATCH_INVARIANT": "2"})  # The stand-in starts faster.
    context = Context(quick=True, part="llama8b-invariant", jobs="score,throughput")
    monkeypatch.setenv("FAULTY_MODE", "1")
    with pytest.raises(RankError, match="vllm gave 2 tokens in throughput, which has 4") as failure:
        run(jobs.EXPERIMENT, tmp_path, context)
    Path(re.search(r"output is in (\S+),", str(failure.value))[1]).unlink()
    kept = read_record(tmp_path / "jobs.json")["rows"]
    assert [row["case"] for row in kept] == ["start-up", "score"]

    monkeypatch.delenv("FAULTY_MODE")
    rows = run(jobs.EXPERIMENT, tmp_path, context)
    assert rows[:2] == kept and rows[2]["invariant_peer"] == "vLLM 0, batch-invariant"
    assert vllm_log("start") == [(mode, "tiny None") for mode in "2011"]
    default, invariant = ([call for mode, call in vllm_log("call") if mode == wanted] for wanted in "01")
    assert len(set(default)) == len(default) == 2 + 4 + 4  # The start-up and the warm-up come first.
    assert invariant == default[:7] + default[:2] + default[6:]


@pytest.mark.slow
def test_only_the_column_for_no_adapter_runs_the_base_model(tmp_path, monkeypatch, vllm_log):
    for column, mode in (("ours", "2"), ("no_adapter", "3")):
        monkeypatch.setitem(jobs.VLLM_ENVIRONMENTS, column, {"VLLM_BATCH_INVARIANT": mode})
    rows = run(jobs.EXPERIMENT, tmp_path, Context(quick=True, part="llama8b-lora"))
    assert [row["case"] for row in rows] == ["start-up", "latency-8", "rollouts"]
    assert vllm_log("start") == [("2", "tiny 16"), ("3", "tiny None"), ("0", "tiny 16")]
    assert {(mode, call.split()[-1]) for mode, call in vllm_log("call")} == {("2", "1"), ("3", "None"), ("0", "1")}


def test_vllms_weights_get_the_deviations_of_ours():
    experts = torch.zeros(4, 32, 256)
    weights = {
        EMBEDDING: torch.zeros(64, 256),
        "model.layers.0.mlp.gate.weight": torch.zeros(64, 256),
        "model.layers.0.mlp.experts.w13_weight": experts,
        "model.norm.weight": torch.zeros(256),
    }
    parameters = weights | {"model.layers.0.W_UV": experts.transpose(1, 2)}
    model = SimpleNamespace(named_parameters=parameters.items)
    engines.WeightsLikeOurs.redraw_weights(SimpleNamespace(get_model=lambda: model))
    for name, weight in weights.items():
        ours = dummy_tensor(0, name, weight.shape[-2:], np.dtype(np.float32), (slice(None),))
        assert weight.square().mean().item() == pytest.approx(np.square(ours).mean(), rel=0.3), name


@pytest.mark.slow
def test_our_engine_runs_both_calls_with_the_adapter_in_the_models_folder(tmp_path, monkeypatch):
    import samesum

    started = []
    engine_class = samesum.Engine

    def start(*arguments, **options):
        started.append(engine_class(*arguments, **options))
        return started[0]

    monkeypatch.setattr(samesum, "Engine", start)
    folder = models.write_config(tmp_path, models.TINY)
    models.write_adapter(folder, seed=0)
    calls = engines.start_samesum(folder, "cpu")
    requests = [engines.Request([1, 2, 3], {"max_tokens": 1})]
    with started[0] as engine:
        assert engine.score([[1, 2, 3]], adapter=models.ADAPTER) != engine.score([[1, 2, 3]])
        assert (calls.generate(requests), calls.score(requests)) == (1, 2)
        engine.unload_adapter(models.ADAPTER)
        for call in calls:
            with pytest.raises(samesum.InputError, match="adapter"):
                call(requests)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("jobs", "--jobs", "score,latency-2"), "job 'latency-2' is not"), (("orders", "--jobs", "score"), "drop --jobs")],
)
def test_an_unknown_job_is_refused_before_anything_runs(samesum, tmp_path, arguments, message):
    ended = samesum("run", *arguments, "--quick", "--out", tmp_path)
    assert ended.status == 2 and message in ended.err and not list(tmp_path.iterdir())


def test_samples_of_one_length_are_one_request_and_others_one_each():
    job = Job((Prompt(3, (5, 5)), Prompt(4, (1, 2))))
    together, first, second = engines.requests_of(job, 100, np.random.default_rng(0))
    assert (together.sampling["n"], together.sampling["max_tokens"], len(together.token_ids)) == (2, 5, 3)
    assert first.token_ids == second.token_ids and [first.sampling["max_tokens"], second.sampling["max_tokens"]] == [
        1,
        2,
    ]


def test_a_row_keeps_the_first_run_apart_from_the_later_ones_and_gives_shares_of_the_card():
    row = columns.time_columns({"ours": [9, 1, 2, 4], "peer": [7]})
    assert (row["ours_first_us"], row["ours_us"], row["peer_us"]) == (9e6, 2e6, 7e6) and "peer_first_us" not in row
    assert row["samples"] == {"ours": [1e6, 2e6, 4e6], "peer": [7e6]}
    shares = columns.share_columns(least_work.Work(bytes=10, flops=30), 2e6, {"bytes_per_s": 10, "flops_per_s": 60})
    assert (shares["bandwidth_share"], shares["arithmetic_share"]) == (0.5, 0.25)


def test_decode_at_batch_1_streams_the_weights_once_for_each_token():
    spec = models.spec_of("qwen3-1.7b")
    work = least_work.job_work(spec, JOBS["latency-1"])
    assert 1 < work.bytes / (128 * 2 * parameter_count(spec)) < 1.01


@pytest.mark.parametrize("model", ["llama8b", "gemma3-4b"])
def test_attention_has_the_cost_models_work_but_reads_a_shared_prompt_once(model):
    spec = models.spec_of(model)
    block = spec.blocks[0]  # Gemma's has a window of 1,024.

    def modelled(step, amount):
        return kernels_of(spec, block, Settings(), step)["attention"].work[amount]

    def counted(*answers):
        return least_work._attention(block, Prompt(1500, answers), decodes=True)

    assert counted(1).flops == modelled(Step(1, 1500, 1500), "flops")
    assert counted(3).bytes - counted(1).bytes == sum(modelled(Step(1, 1, keys), "bytes") for keys in (1501, 1502))
    assert counted(3, 2).bytes - counted(3).bytes == modelled(Step(1, 1, 1), "bytes")


def test_experts_count_only_as_far_as_they_are_chosen_and_fp8_halves_a_layers_flops():
    prefill = Job(uniform(prompts=1, length=64, new_tokens=1))
    flops = {model: least_work.job_work(models.spec_of(model), prefill).flops for model in models.MODELS}
    assert 2.6e9 < flops["qwen3moe"] / (2 * 64) < 2.8e9  # its active parameters, without the embedding and the head
    assert 0.5 < flops["llama8b-fp8"] / flops["llama8b"] < 0.51
