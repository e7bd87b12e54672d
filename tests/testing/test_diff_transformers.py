"""`diff` against transformers: the bits diverge at once, so it must find the op whose gap is more than rounding."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samesum import Engine, InputError, Passes, testing
from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.runners import RecordingRunner
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.spec import GatedDeltaMixer
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import EXPERTS, GEMMA, GLM, GPT_OSS, MINISTRAL3, QWEN2_MOE, TEXT, random_model
from tests.commands import ENVIRONMENT
from tests.hybrids import HYBRIDS, random_hybrid

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPTS = [tuple(range(3, 40)), (9,), (200, 7, 1)]
GRANITE = {"model_type": "granitemoe", "num_local_experts": 5, "residual_multiplier": 0.3, "embedding_multiplier": 4.0}


def ours(ranks, model, dtype="float32", prompts=PROMPTS, passes=None, **options):
    checkpoint = open_checkpoint(model, **options)
    settings = Settings(tp=2, dtype=dtype, enforce_eager=True, passes=passes or Passes())

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, CacheSize(4, 128))
        serve(recorder := RecordingRunner(runner, prompts, range(len(prompts))), list(map(Request, prompts)), settings)
        return recorder.activations

    return in_sequence([x for own in ranks.run(job, world_size=2) for x in own], prompts)


def theirs(model, dtype="float32", prompts=PROMPTS, **options):
    options = Options(model=str(model), backend="transformers", device="cpu", dtype=dtype, **options)
    return LoadedModel(options).backend.record(prompts)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"model_type": "qwen3", "num_hidden_layers": 3}, {"layers": 2}),
        (EXPERTS | {"mlp_only_layers": [0]}, {}),
        (GEMMA, {"layers": 2}),
        (GPT_OSS, {}),
        (GRANITE, {}),
        pytest.param(QWEN2_MOE, {}, marks=pytest.mark.slow),
        pytest.param(GLM, {}, marks=pytest.mark.slow),
        (GRANITE, {"load_format": "dummy"}),
        pytest.param(MINISTRAL3, {"layers": 2}, marks=pytest.mark.slow),
        ("tiny-moe", {}),
        ("tiny", {"layers": 2}),
    ],
)
def test_every_op_of_a_right_model_is_within_rounding(cpu_ranks, tmp_path, fields, options):
    model = fields if isinstance(fields, str) else tmp_path
    if model is tmp_path:
        random_model(**fields).save_pretrained(tmp_path)
    divergence = testing.diff(ours(cpu_ranks, model, **options), theirs(model, **options))
    assert divergence.first and not divergence.jump and max(gap.relative for gap in divergence.gaps) < 1e-5
    ops = {gap.op for gap in divergence.gaps if gap.layer == 1}
    assert ops >= {
        "v",
        "k" if fields is GPT_OSS else "rope_k",  # transformers has no SDPA with sinks
        "attention",
        "attention_sum",
        "mlp_sum",
        "swiglu" if "layers" in options else "router",
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("tensor", "op"),
    [
        ("self_attn.k_proj", "k"),
        ("self_attn.o_proj", "attention_sum"),
        ("mlp.up_proj", "up"),
        ("mlp.down_proj", "mlp_sum"),
    ],
)
def test_the_op_that_differs_is_named_and_not_the_residual_after_it(cpu_ranks, tmp_path, tensor, op, dtype):
    (model := random_model()).save_pretrained(tmp_path / "right")
    with torch.no_grad():
        model.get_parameter(f"model.layers.1.{tensor}.weight").mul_(1.5 if dtype == "bfloat16" else 1.001)
    model.save_pretrained(tmp_path / "wrong")
    right, wrong = (ours(cpu_ranks, tmp_path / name, dtype) for name in ("right", "wrong"))
    assert testing.diff(wrong, theirs(tmp_path / "right", dtype)).jump[:2] == (1, op)
    scattered = ours(cpu_ranks, tmp_path / "wrong", dtype, passes=Passes(sp_min_token_num=1, fuse_gemm_comms=False))
    for run in (wrong, scattered):
        gaps = [gap for gap in testing.diff(right, run).gaps if gap.differing and not gap.op.endswith("partial")]
        assert gaps[0][:2] == (1, op)


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3_next", marks=pytest.mark.slow), pytest.param("tiny-hybrid", marks=pytest.mark.large)]
)
def test_every_op_of_a_gated_delta_layer_in_jax_is_within_rounding(tmp_path, name):
    model = name
    if name in HYBRIDS:
        random_hybrid(name).save_pretrained(tmp_path)
        model = str(tmp_path)
    on_jax = LoadedModel(Options(model=model, backend="jax", device="cpu", dtype="float32", layers=2)).backend
    divergence = testing.diff(on_jax.record(PROMPTS), theirs(model, layers=2))
    assert not divergence.jump and max(gap.relative for gap in divergence.gaps) < 1e-5
    assert {gap.op for gap in divergence.gaps if gap.layer == 0} > {*GatedDeltaMixer.OPS, "attention_sum"}


def test_a_changed_rope_is_found_by_the_command(samesum):
    random_model().save_pretrained("model")
    random_model(rope_parameters={"rope_type": "default", "rope_theta": 5e4}).save_pretrained("other")
    Path("prompt.jsonl").write_text(json.dumps(PROMPTS[0]))
    shared = (
        "diff",
        "--model",
        "model",
        "--prompts",
        "prompt.jsonl",
        "--device",
        "cpu",
        "--allow-rounding",
        "--save",
        "runs",
    )
    status, out, _ = samesum(*shared, "--right", "--backend transformers --model other")
    assert status == 1 and "The gap jumps past rounding at layer 0, op rope_q" in out
    assert json.loads(samesum("diff", *sorted(Path("runs").iterdir()), "--json").out)["jump"]["op"] == "rope_q"
    assert (
        samesum(*shared, "--left", "--backend transformers --dtype half", "--right", "--backend transformers").status
        == 0
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_real_models_outliers_are_no_jump(cpu_ranks, smollm2, dtype):
    prompts = [tuple(Engine(smollm2, device="cpu").encode(TEXT)[:24])]
    divergence = testing.diff(ours(cpu_ranks, smollm2, dtype, prompts), theirs(smollm2, dtype, prompts))
    assert len(divergence.gaps) > 400 and not divergence.jump


def test_it_only_records():
    with pytest.raises(InputError, match="only records a run"):
        Engine(backend="transformers", device="cpu").score(["ab"])
    with pytest.raises(InputError, match="does not run fp8-token"):
        theirs("tiny", quantization="fp8")


@pytest.mark.slow
def test_the_program_ends_with_nothing_on_standard_error():
    flags = ["--prompt", "ab", "--layers", "1", "--device", "cpu", "--allow-rounding"]
    command = [sys.executable, "-m", "samesum", "diff", *flags, "--right", "--backend transformers"]
    ended = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
