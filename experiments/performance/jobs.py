"""Times whole jobs on one GPU beside vLLM, with dummy weights and each engine's defaults."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.lora import LoRA
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.adapters.peft_export import PeftExport
from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.errors import RankError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.families import deepseek_v2
from samesum.core.model.presets import CONFIGS
from samesum.core.model.source import ADAPTER_CONFIG
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks import whole_jobs
from samesum.experiments.benchmarks.whole_jobs import ADAPTER, START_UP, Job
from samesum.experiments.harness.runner import Case

_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 16384,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
}
MODELS = {
    "llama8b": _LLAMA,
    "llama8b-fp8": _LLAMA,
    "qwen3moe": _LLAMA
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    },
    "deepseek-v2-lite": dict(deepseek_v2.FAMILY.defaults)
    | CONFIGS["deepseek-v2-lite"]
    | {"architectures": ["DeepseekV2ForCausalLM"], "torch_dtype": "bfloat16", "moe_layer_freq": 1},
}
WITH_LORA = "-lora"  # ends the name of a model whose requests have an adapter
LORA_PART = f"llama8b{WITH_LORA}"
LORA = LoRA(r=16)
LORA_JOBS = (START_UP, "latency-8", "rollouts")
PARTS = {name: [name] for name in (*MODELS, LORA_PART)}
PARTS |= {name: ["llama8b", "qwen3moe"] for name in ("bf16", "bf16-default")}
TINY = _LLAMA | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 256}
JOBS = (
    Job(START_UP, 1, 8192, 2),
    *(Job(f"latency-{batch}", batch, 32, 128) for batch in (1, 8, 64)),
    *(Job(f"prefill-{length}", 1, length, 1) for length in (2048, 8192)),
    Job("throughput", 256, 512, 256, 1, {"temperature": 1.0, "top_p": 0.95}),
    Job("rollouts", 32, 1024, 256, 1, {"temperature": 1.0, "n": 8}),
)
# Each column of a row has an engine, and variables for its environment. Records call a baseline `peer`.
OURS = {"ours": ("samesum", dict[str, str]())}
NO_ADAPTER = "no_adapter"  # the column for our engine on the base model, where the others have an adapter
BASELINES = {
    "peer": ("vllm", {"VLLM_BATCH_INVARIANT": "0", "VLLM_NO_USAGE_STATS": "1"}),
    "invariant_peer": ("vllm", {"VLLM_BATCH_INVARIANT": "1", "VLLM_NO_USAGE_STATS": "1"}),
}


def _is_small(context: Context) -> bool:
    return context.quick or context.device == "cpu"


def _jobs(context: Context) -> list[Job]:
    """Return the jobs of this run, at the size that it takes."""
    jobs = [job for job in JOBS if context.part != LORA_PART or job.name in LORA_JOBS]
    if not _is_small(context):
        return jobs
    return [job._replace(prompts=min(job.prompts, 2), length=8, new_tokens=min(job.new_tokens, 2)) for job in jobs]


def write_adapter(folder: Path, seed: int) -> None:
    """Write a random adapter, whose B is not zero, for the model in `folder`. It goes where `whole_jobs` looks."""
    checkpoint = open_checkpoint(folder, load_format="dummy")
    adapted = LORA.resolve(checkpoint.spec)
    matrices = {}
    for name, term in dummy_adapter(checkpoint.spec, adapted, seed).items():
        matrices[name + LORA_A] = term.a
        matrices[name + LORA_B] = term.b
    export = PeftExport(checkpoint, checkpoint.fields["model_type"], adapted)
    (folder / ADAPTER).mkdir()
    (folder / ADAPTER / ADAPTER_CONFIG).write_text(json.dumps(export.config(use_rslora=LORA.use_rslora)))
    save_file(export.tensors(matrices), folder / ADAPTER / ADAPTER_WEIGHTS)


def _seconds(context: Context, model: str, engine: str, environment: dict[str, str]) -> dict[str, list[float]]:
    """Run all jobs on one engine in a new process, and return each job's timings by its name."""
    with tempfile.TemporaryDirectory(prefix="samesum-jobs-") as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS.get(model.removesuffix(WITH_LORA), TINY)))
        Path(folder, "jobs.json").write_text(json.dumps(_jobs(context)))
        if model.endswith(WITH_LORA):
            write_adapter(Path(folder), context.seed)
        command = [sys.executable, "-m", whole_jobs.__name__, engine, folder, context.device, str(context.seed)]
        if model.endswith("-fp8"):
            command.append("fp8")
        ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
        path = Path(folder, "seconds.json")
        if not path.exists():
            raise RankError(f"{engine} ended with status {ended.returncode} on {model}:\n{ended.stderr[-2000:]}")
        return json.loads(path.read_text())


def _baselines(context: Context, model: str) -> dict[str, tuple[str, dict[str, str]]]:
    """Return the modes of vLLM to time on this model, which are none if it is not installed."""
    if not find_spec("vllm"):
        return {}
    if context.part in ("bf16-default", LORA_PART) or model == "deepseek-v2-lite":
        return {"peer": BASELINES["peer"]}
    return BASELINES


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return one job's median time on each engine. An engine runs all jobs of a model when the first is asked for."""
    model = case["kernel"]  # The columns are named as those of `speed`.
    baselines = _baselines(context, model)
    engines = OURS | baselines
    if model.endswith(WITH_LORA):
        engines = OURS | {NO_ADAPTER: OURS["ours"]} | baselines
    samples = {}
    for column, (engine, environment) in engines.items():
        timed_model = model.removesuffix(WITH_LORA) if column == NO_ADAPTER else model
        by_job = context.once(f"{model} {column}", partial(_seconds, context, timed_model, engine, environment))
        samples[column] = [1e6 * seconds for seconds in by_job[case["case"]]]

    columns: dict[str, Any] = {"kind": "measured"}
    columns |= {f"{column}_us": statistics.median(times) for column, times in samples.items()}
    if _is_small(context):
        columns["note"] = "cut to 8 tokens"
    for column in baselines:
        mode = "" if column == "peer" else ", batch-invariant"
        columns[column] = f"vLLM {version('vllm')}{mode}"
    if not baselines:
        columns["peer"] = "skipped: vLLM is not installed"
    return columns | {"samples": samples}


def cases(context: Context) -> list[Case]:
    """List each job of each model."""
    models = PARTS[context.part] if context.part else list(MODELS)
    if _is_small(context):
        models = [f"tiny{WITH_LORA}" if context.part == LORA_PART else "tiny"]
    return [{"kernel": model, "case": job.name} for model in models for job in _jobs(context)]


def plot_of(context: Context) -> Plot:
    """Show each engine's time for each job but the start-up."""
    third_column = NO_ADAPTER if context.part == LORA_PART else "invariant_peer"
    return Plot(
        x="case",
        y=("ours_us", "peer_us", f"{third_column}_us"),
        y_label="µs",
        panels="kernel",
        bars=True,
        where={"case": [job.name for job in _jobs(context) if job.name != START_UP]},
    )


EXPERIMENT = Experiment(
    name="jobs",
    question="How long do whole jobs take, beside vLLM's default and batch-invariant modes?",
    cases=cases,
    row=row,
    plot=plot_of,
    parts=tuple(PARTS),
)

if __name__ == "__main__":
    main(EXPERIMENT)
