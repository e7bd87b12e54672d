"""An origin holds what decides the bits and nothing else, and its digests are read once."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from samesum import Origin
from samesum.core.model import weight_digests
from samesum.core.model.checkpoint import open_checkpoint
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.verify import verify_results
from tests.checkpoints import save_small

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


def origin_with(**options):
    return LoadedModel(Options(**{"layers": 1, "device": "cpu"} | options)).origins.of_model()


def test_an_origin_changes_with_the_bits_and_not_with_the_layout():
    same_bits = [{"tp": 4, "dp": 2}, {"backend": "jax"}, {"max_model_len": 100}, {"dtype": "bfloat16"}]
    assert {origin_with(**options) for options in same_bits} == {origin_with()}
    assert origin_with(device="cuda", backend="jax") == origin_with(backend="jax", arithmetic="hopper")
    other_bits = [
        {},
        {"seed": 1},
        {"layers": 2},
        {"dtype": "float16"},
        {"quantization": "fp8"},
        {"bits_version": 1},
        {"backend": "jax", "arithmetic": "hopper"},
        {"invariance": "batch"},
        {"invariance": "batch", "tp": 2},
        {"tp": 2, "order": "rank"},
    ]
    assert len({origin_with(**options) for options in other_bits}) == len(other_bits)


def test_a_line_has_the_origin_of_pythons_result_and_diff_names_what_differs(samesum, engine, folder):
    flags = ("generate", "--model", folder, "--device", "cpu", "--prompt", "the", "--max-tokens", 2, "--n", 2)
    samesum(*flags, "--temperature", 1, "--logit-bias", '{"5": 1}', "--out", "left.jsonl")
    samesum(*flags, "--temperature", 1, "--seed", 2, "--out", "right.jsonl")
    stated = json.loads(Path("left.jsonl").read_text().splitlines()[1])["origin"]
    _, second = engine.generate("the", max_tokens=2, n=2, temperature=1, seed=0, logit_bias={5: 1})
    assert stated == second.origin.as_json() and Origin.from_json(asdict(second.origin)) == second.origin
    assert stated["sampling"] == {"max_tokens": 2, "temperature": 1.0, "logit_bias": {"5": 1.0}, "seed": 0, "copy": 1}

    assert [line for line in samesum("diff", "left.jsonl", "right.jsonl").out.splitlines() if "differ in" in line] == [
        "the runs differ in logit_bias: {'5': 1.0} on the left, not set on the right",
        "the runs differ in seed: 0 on the left, 2 on the right",
    ]
    _, _, err = samesum("score", *flags[1:5], "--prompts", "left.jsonl", "--out", "scores.jsonl")
    status, out, _ = samesum("diff", "left.jsonl", "scores.jsonl")
    assert status == 0 and "differ in" not in out and "origin" not in err


def test_digests_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_digests, "_FEWEST_CACHED_ELEMENTS", 1)
    folder = save_small(tmp_path / "model")
    first = weight_digests.weights_digest(open_checkpoint(folder))
    assert not (tmp_path / "cache").exists()  # the file is so new that it could change unnoticed

    monkeypatch.setattr(weight_digests, "_SETTLED_SECONDS", -1)
    weight_digests.weights_digest(open_checkpoint(folder))
    with monkeypatch.context() as patch:
        patch.delattr(weight_digests, "_values_digest")
        assert weight_digests.weights_digest(open_checkpoint(folder)) == first

    path = folder / "model.safetensors"
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    while path.stat().st_ctime_ns == status.st_ctime_ns or path.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weight_digests.weights_digest(open_checkpoint(folder)) != first


def test_verify_reads_weights_that_changed_behind_the_cache(engine, folder, tmp_path, monkeypatch):
    [score] = engine.score([[5, 6]])
    monkeypatch.setattr(weight_digests, "_FEWEST_CACHED_ELEMENTS", 1)
    monkeypatch.setattr(weight_digests, "_cache_entry", lambda _: tmp_path / "entry.json")  # as if no time changed
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert weight_digests.weights_digest(open_checkpoint(copy)) == score.origin.weights
    np.memmap(copy / "model.safetensors", np.uint8, "r+")[-4] ^= 1
    assert "needs the weights" in verify_results([score], model=copy).unchecked[0].reason
    assert weight_digests.weights_digest(open_checkpoint(copy)) != score.origin.weights
