import json
import os
import resource
import shutil
import signal

import pytest
import torch
import transformers

from samesum import Engine, InputError, RankError, Trainer
from samesum.core.serving.steps import CacheSize
from samesum.core.training import saved
from samesum.engine import loaded_model
from tests.checkpoints import logprobs_in, multimodal_gemma, random_model, save_tokenizer
from tests.training.runs import short


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def trainer(small, tmp_path):
    """It has saved its first step to `run`, beside a file of its user's, and made a second."""
    with Trainer(**small("dense")) as own:
        own.step(*short(0))
        own.save(tmp_path / "run")
        (tmp_path / "run" / "mine.txt").write_text("keep")
        own.step(*short(1))
        yield own


@pytest.mark.parametrize("name", ["dense", pytest.param("others", marks=pytest.mark.slow)])
def test_a_run_resumed_on_other_layouts_equals_one_that_never_stopped(name, small, device, tmp_path):
    options = small(name, device) | {"pack_tokens": 27, "betas": (0.8, 0.95), "seed": 3}
    with Trainer(**options) as whole, Trainer(**options, tp=4, dp=2) as first:
        steps = [whole.step(*short(seed)) for seed in range(3)]
        whole.save(tmp_path / "whole")
        first.step(*short(0))
        first.save(tmp_path / "run")
        sample = whole.generate([[1, 2]], temperature=1, max_tokens=4)
    for seed, layout in ((1, {"tp": 3, "recompute": True}), (2, {"dp": 3})):
        with Trainer.resume(tmp_path / "run", device=device, **layout) as resumed:
            assert resumed.steps == seed and resumed.step(*short(seed)) == steps[seed]
            resumed.save(tmp_path / "run")
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")
    with Engine(tmp_path / "run", device=device, seed=3) as engine:
        assert engine.generate([[1, 2]], temperature=1, max_tokens=4) == sample


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "tiny-moe", "mixtral", "gemma3"])
def test_transformers_loads_every_tensor_of_a_saved_run(model, tmp_path, borrowed_ranks):
    source = model if model.startswith("tiny") else tmp_path / model
    if source != model:
        made = multimodal_gemma() if model == "gemma3" else random_model(model_type=model)
        made.save_pretrained(source, max_shard_size="300KB")
        save_tokenizer(source)
    with Trainer(source, device="cpu", dtype="float32", layers=1, lr=1e-2) as trainer:
        trainer.step(*short(0))
        shutil.rmtree(tmp_path / model, ignore_errors=True)
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens := short(1)[0][0]])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values()) and logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    assert Trainer.resume(tmp_path / "run", device="cpu").encode("the cat")
    if model == "gemma3":
        torch.testing.assert_close(loaded.model.vision_tower.state_dict(), made.model.vision_tower.state_dict())


def test_a_full_disk_leaves_the_last_save_and_the_trainer_as_they_were(trainer, tmp_path):
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["run/model.safetensors"]) + 100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"^cannot save to .*run: File too large$"):
            trainer.save(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    trainer.save(tmp_path / "run")
    assert Trainer.resume(tmp_path / "run").steps == 2 and (tmp_path / "run" / "mine.txt").read_text() == "keep"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_at_any_point_leaves_a_whole_one(trainer, tmp_path):
    trainer.save(tmp_path / "next")
    old, new, manifest = contents(tmp_path / "run"), contents(tmp_path / "next"), saved.read_manifest(tmp_path / "next")
    files = {name: [x] for name, x in new.items() if name != saved.MANIFEST}
    outcomes, status = [], 1
    while status:
        shutil.copytree(tmp_path / "run", folder := tmp_path / str(len(outcomes)) / "run")
        if not (child := os.fork()):
            calls = iter(range(len(outcomes)))

            def last_words(call, calls=calls):
                return lambda *x, **y: (
                    os.kill(os.getpid(), signal.SIGKILL) if next(calls, None) is None else call(*x, **y)
                )

            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                setattr(os, name, last_words(getattr(os, name)))
            try:
                saved.write_run(folder, manifest, files)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        outcomes.append(Trainer.resume(folder, device="cpu").steps)
        saved.require_room_for_save(folder)  # drops the draft
        assert contents(folder) == (old if outcomes[-1] == 1 else new | {"mine.txt": b"keep"})
    assert outcomes == sorted(outcomes) and min(outcomes.count(1), outcomes.count(2)) > 5


@pytest.mark.slow
def test_a_dead_rank_leaves_the_last_save(small, tmp_path, cpu_ranks):
    with Trainer(**small("dense"), dp=2) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        before = contents(tmp_path / "run")
        os.kill(loaded_model(trainer).backend.on_residents(lambda _: os.getpid(), CacheSize(0, 0))[1], signal.SIGKILL)
        with pytest.raises(RankError, match="rank 1"):
            trainer.step(*short(1))
        with pytest.raises(InputError, match="after step 1 ended with its ranks"):
            trainer.save(tmp_path / "run")
    assert contents(tmp_path / "run") == before and not list(tmp_path.glob("run/.*"))


def test_a_damaged_or_later_run_is_refused_by_name(trainer, tmp_path):
    for file, change, message in (
        (
            "training.json",
            lambda x: x.replace(b'"format": 1', b'"format": 2'),
            "has format 2, and this samesum reads up to 1",
        ),
        ("training.json", lambda x: x.replace(b'"steps": 1', b'"steps": 7'), "damaged: training.json does not match"),
        ("training.json", lambda x: x[:-9], "damaged: .* not valid JSON"),
        ("model.safetensors", lambda x: x[:-1], "damaged: model.safetensors does not match its checksum"),
        ("optimizer/masters.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1]), "damaged: masters.safetensors"),
        ("optimizer/second_moments.safetensors", None, "damaged: cannot read second_moments.safetensors"),
        ("training.json", None, "has no training.json, so it is no saved run"),
    ):
        whole = (path := tmp_path / "run" / file).read_bytes()
        path.write_bytes(change(whole)) if change else path.unlink()
        with pytest.raises(InputError, match=message):
            Trainer.resume(tmp_path / "run")
        path.write_bytes(whole)


def test_a_save_replaces_nothing_that_is_no_saved_run(trainer, tmp_path):
    with pytest.raises(InputError, match=r"it holds config\.json, and is no saved run"):
        trainer.save(tmp_path / "dense")
    with pytest.raises(InputError, match="Not a directory"):
        trainer.save(tmp_path / "run" / "mine.txt")
    with pytest.raises(InputError, match="is a URL"):
        trainer.save("s3://bucket/run")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "training.json").write_text("{}")
    with pytest.raises(InputError, match=r"it holds training\.json, and is no saved run"):
        trainer.save(tmp_path / "theirs")


def test_a_save_touches_nothing_that_no_save_wrote(trainer, tmp_path, monkeypatch):
    (tmp_path / "run" / "optimizer").rename(tmp_path / "big")
    (tmp_path / "run" / "optimizer").symlink_to("../big")
    mine = [tmp_path / name for name in ("big/notes.txt", "run/chat_template.jinja", "run/mine.txt")]
    for path in mine:
        path.write_text("keep")
    monkeypatch.chdir(tmp_path / "run")
    for _ in range(2):
        trainer.save(".")
    assert [path.read_text() for path in mine] == ["keep"] * 3 and os.path.islink("optimizer")
    assert Trainer.resume(tmp_path / "run").steps == 2


def test_no_file_of_another_models_save_stays(trainer, tmp_path):
    files = {"merges.txt": [b"old"], saved.STATE_FILES["masters"]: [b""]}
    saved.write_run(tmp_path / "other", saved.read_manifest(tmp_path / "run"), files)
    trainer.save(tmp_path / "other")
    assert contents(tmp_path / "other").keys() == contents(tmp_path / "run").keys() - {"mine.txt"}


def test_an_edited_config_is_named(trainer, tmp_path):
    (tmp_path / "run" / "config.json").write_text('{"model_type": "dense", "rope_theta": 5}')
    with pytest.warns(UserWarning, match="config.json has changed since the save"):
        Trainer.resume(tmp_path / "run")


def test_format_1_and_the_bits_of_a_step_stay_as_they_are(small, tmp_path):
    with Trainer(**small("dense")) as trainer:
        trainer.step([list(range(40)), [7, 7, 9]], [[1.0] * 39, [0.0, -2.0]])
        trainer.save(tmp_path / "run")
    fields = json.loads((tmp_path / "run" / "training.json").read_text())
    del fields["samesum"], fields["crc32"]["training.json"], fields["crc32"]["config.json"]
    assert fields == {
        "format": 1,
        "recipe": {
            "lr": 0.01,
            "betas": [0.9, 0.999],
            "eps": 1e-08,
            "weight_decay": 0.1,
            "max_grad_norm": 1.0,
            "pack_tokens": 160,
        },
        "progress": {"steps": 1, "powers": [0.9, 0.999]},
        "options": {"dtype": "bfloat16", "invariance": "full", "bits_version": 2, "seed": 0},
        "takes_bytes": False,
        "notes": {},
        "crc32": {
            "model.safetensors": 3969920498,
            "optimizer/first_moments.safetensors": 3513056083,
            "optimizer/masters.safetensors": 265873759,
            "optimizer/second_moments.safetensors": 289341173,
        },
    }
