"""Where bits are not predicted, a run is judged by its error. An honest one passes, and a broken one fails."""

from dataclasses import replace

import numpy as np
import pytest

from samesum.check import run
from samesum.check.schedules import TOGETHER, cache_for, random_prompts, run_schedule
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.updates import updated
from samesum.core.numerics.tolerances import compare_errors
from samesum.core.settings.settings import Settings
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.float64 import float64_scores
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import save_small

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


def without_a_layer(checkpoint, layer):
    names = [f"model.layers.{layer}.{name}_proj.weight" for name in ("self_attn.o", "mlp.down")]
    return [(name, 0 * checkpoint.read(name, "float32")) for name in names]


def with_two_heads_swapped(checkpoint, *layers):
    for name in (f"model.layers.{layer}.self_attn.o_proj.weight" for layer in layers):
        weight = checkpoint.read(name, "float32")
        by_head = weight.reshape(len(weight), checkpoint.spec.blocks[0].attention.heads, -1)
        by_head[:, [0, -1]] = by_head[:, [-1, 0]]
        yield name, weight


@pytest.mark.parametrize("layers", [2, 32])
@pytest.mark.parametrize("quantization", [None, "fp8-token"])
def test_zeros_a_dropped_layer_and_two_swapped_heads_fail(cpu_ranks, tmp_path, layers, quantization):
    checkpoint = open_checkpoint(save_small(tmp_path / "model", num_hidden_layers=layers), quantization=quantization)
    prompts = random_prompts(checkpoint.spec, 0)[:8]
    faults = {
        "the middle layer": without_a_layer(checkpoint, layers // 2),
        "the last layer": without_a_layer(checkpoint, layers - 1),
        "heads in the first layer": with_two_heads_swapped(checkpoint, 0),
        "heads in the middle layer": with_two_heads_swapped(checkpoint, layers // 2),
    }
    runs = {"reference": (checkpoint, "full"), "honest": (checkpoint, "off")}
    for name, weights in faults.items():
        (folder := tmp_path / name).mkdir()
        runs[name] = (updated(checkpoint, weights, folder), "off")

    def job(group):
        runners = (TorchRunner(x, Settings(invariance=mode), group, cache_for(prompts)) for x, mode in runs.values())
        return [run_schedule(runner, prompts, TOGETHER, 0).hidden for runner in runners]

    hidden = dict(zip(runs, cpu_ranks.run(job, world_size=1)[0], strict=True))
    hidden["zeros"] = np.zeros_like(reference := hidden.pop("reference"))
    truth = float64_scores(Transformer(checkpoint), prompts)[0]
    passing = [name for name, x in hidden.items() if not compare_errors(x, reference, truth).differing]
    assert passing == ["honest"]


def test_one_wrong_row_or_one_nan_fails_and_so_does_a_reference_that_is_all_error():
    generator = np.random.default_rng(0)
    truth, noise, other = generator.normal(size=(3, 200, 64))
    reference, honest = truth + 0.2 * noise, truth + 0.2 * other
    assert not compare_errors(honest, reference, truth).differing
    assert not compare_errors(honest[0], reference[0], truth[0]).differing
    for value, failing in ((0, 64), (np.nan, truth.size), (np.inf, truth.size)):
        (broken := honest.copy())[7] = value
        assert compare_errors(broken, reference, truth).differing == failing
    assert "zeros would pass" in compare_errors(0 * truth, truth + noise, truth).first


def test_check_fails_a_run_that_drops_a_layer(samesum, monkeypatch, tmp_path):
    class Shallow(TorchRunner):
        def __init__(self, checkpoint, settings, *rest):
            shallow = replace(checkpoint, spec=replace(checkpoint.spec, blocks=checkpoint.spec.blocks[:1]))
            super().__init__(shallow if settings.tp == 2 else checkpoint, settings, *rest)

    monkeypatch.setattr(run, "TorchRunner", Shallow)
    monkeypatch.setattr(run, "feature_jobs", lambda *_: [])
    flags = ("--model", save_small(tmp_path), "--invariance", "off", "--quantization", "fp8", "--reference-prompts", 4)
    status, out, _ = samesum("check", "--device", "cpu", "--tp", "1,2", *flags)
    rows = [line.split() for line in out.splitlines() if " gloo " in line and "by-size" not in line]
    assert status == 1 and "times the reference's" in out
    assert {(row[0], "FAIL" in row) for row in rows} == {("1", False), ("2", True)}
