"""A folder holds a whole save at every moment, and a save replaces only what is its own."""

import multiprocessing
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from samesum import InputError, RankError, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.training import saved
from samesum.core.training.folder import LOCK, MANIFEST, FolderBusyError, sole_writer, write_save
from samesum.engine import loaded_model
from tests.training.runs import contents, short


def test_a_full_disk_leaves_the_last_save_and_the_trainer_as_they_were(saved_trainer, tmp_path):
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["run/model.safetensors"]) + 100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"^cannot save to .*run: File too large$"):
            saved_trainer.save(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    saved_trainer.save(tmp_path / "run")
    assert Trainer.resume(tmp_path / "run").steps == 2 and (tmp_path / "run" / "mine.txt").read_text() == "keep"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_at_any_point_leaves_a_whole_one(saved_trainer, tmp_path):
    saved_trainer.save(tmp_path / "next")
    old, new, manifest = contents(tmp_path / "run"), contents(tmp_path / "next"), saved.read_manifest(tmp_path / "next")
    files = [(name, data) for name, data in new.items() if name not in (MANIFEST, LOCK)]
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
                write_save(folder, files, manifest.text)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        outcomes.append(Trainer.resume(folder, device="cpu").steps)
        shutil.rmtree(folder / ".saving", ignore_errors=True)  # as the next save does
        assert contents(folder) == (old if outcomes[-1] == 1 else new | {"mine.txt": b"keep"})
    assert outcomes == sorted(outcomes) and min(outcomes.count(1), outcomes.count(2)) > 5


@pytest.mark.slow
def test_a_dead_rank_leaves_the_last_save(small, tmp_path, cpu_ranks):
    with Trainer(**small("dense"), dp=2) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        before = contents(tmp_path / "run")
        os.kill(loaded_model(trainer).backend.send(CallFunction(lambda _: os.getpid()))[1], signal.SIGKILL)
        with pytest.raises(RankError, match="rank 1"):
            trainer.step(*short(1))
        with pytest.raises(InputError, match="after step 1 ended with its ranks"):
            trainer.save(tmp_path / "run")
    assert contents(tmp_path / "run") == before and not list(tmp_path.glob("run/.sav*"))


def test_a_save_replaces_nothing_that_is_no_saved_run(saved_trainer, tmp_path):
    with pytest.raises(InputError, match=r"it holds config\.json, and is no saved run"):
        saved_trainer.save(tmp_path / "dense")
    with pytest.raises(InputError, match="File exists"):
        saved_trainer.save(tmp_path / "run" / "mine.txt")
    with pytest.raises(InputError, match="is a URL"):
        saved_trainer.save("s3://bucket/run")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "training.json").write_text("{}")
    with pytest.raises(InputError, match=r"it holds training\.json, and is no saved run"):
        saved_trainer.save(tmp_path / "theirs")


def test_a_save_touches_nothing_that_no_save_wrote(saved_trainer, tmp_path, monkeypatch):
    (tmp_path / "run" / "optimizer").rename(tmp_path / "big")
    (tmp_path / "run" / "optimizer").symlink_to("../big")
    mine = [tmp_path / name for name in ("big/notes.txt", "run/chat_template.jinja", "run/mine.txt")]
    for path in mine:
        path.write_text("keep")
    monkeypatch.chdir(tmp_path / "run")
    for _ in range(2):
        saved_trainer.save(".")
    assert [path.read_text() for path in mine] == ["keep"] * 3 and os.path.islink("optimizer")
    assert Trainer.resume(tmp_path / "run").steps == 2


def test_no_file_of_another_models_save_stays(saved_trainer, tmp_path):
    files = {"merges.txt": b"old", "additional_chat_templates/old.jinja": b"", saved.STATE_FILES["masters"]: b""}
    write_save(tmp_path / "other", files.items(), saved.read_manifest(tmp_path / "run").text)
    saved_trainer.save(tmp_path / "other")
    assert contents(tmp_path / "other").keys() == contents(tmp_path / "run").keys() - {"mine.txt"}


def test_a_restarted_script_replaces_another_run_only_with_overwrite(saved_trainer, small, tmp_path):
    before = contents(tmp_path / "run")
    with Trainer(**small("dense")) as restarted:
        for _ in range(2):  # before any step, and after the very step that the folder holds
            with pytest.raises(InputError, match=r"holds a save of another run.*overwrite=True"):
                restarted.save(tmp_path / "run")
            restarted.step(*short(0))
        assert contents(tmp_path / "run") == before
        with pytest.raises(InputError, match="is no saved run"):
            restarted.save(tmp_path / "dense", overwrite=True)
        restarted.save(tmp_path / "run", overwrite=True)
        restarted.save(tmp_path / "run")
    with pytest.raises(InputError, match="holds a save of another run"):
        saved_trainer.save(tmp_path / "run")


def test_a_resumed_run_replaces_its_earlier_saves_but_no_later_one_and_no_branch(saved_trainer, tmp_path):
    saved_trainer.save(tmp_path / "second")
    saved_trainer.step(*short(2))
    saved_trainer.save(tmp_path / "third")
    with Trainer.resume(tmp_path / "second") as branch:
        branch.step(*short(7))
        branch.save(tmp_path / "branch")
    with Trainer.resume(tmp_path / "second") as resumed:
        resumed.save(tmp_path / "run")
        with pytest.raises(InputError, match="or a later one of this run"):
            resumed.save(tmp_path / "third")
        resumed.step(*short(2))
        resumed.save(tmp_path / "third")
        with pytest.raises(InputError, match="holds a save of another run"):
            resumed.save(tmp_path / "branch")


def test_a_second_writer_is_refused_while_the_first_is_at_work(saved_trainer, tmp_path):
    before = contents(tmp_path / "run")
    with ThreadPoolExecutor(1) as other_thread:
        with sole_writer(tmp_path / "run"), pytest.raises(InputError, match="another run is writing to"):
            other_thread.submit(saved_trainer.save, tmp_path / "run", overwrite=True).result()
        assert contents(tmp_path / "run") == before
        other_thread.submit(saved_trainer.save, tmp_path / "run").result()
    assert Trainer.resume(tmp_path / "run").steps == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_race_to_save_leave_one_whole_save(saved_trainer, tmp_path):
    manifest = saved.read_manifest(tmp_path / "run")
    files = [(name, data) for name, data in contents(tmp_path / "run").items() if name not in (MANIFEST, LOCK)]

    def save_again_and_again(refusals):
        all_started.wait(60)  # forking a large process can take longer than all of a writer's saves
        for attempt in range(2000):
            if attempt >= 15 and refusals.value:
                break
            try:
                write_save(tmp_path / "run", files, manifest.text)
            except FolderBusyError:
                refusals.value += 1
                time.sleep(0.002)

    forking = multiprocessing.get_context("fork")
    refusals = forking.Value("i", 0)
    all_started = forking.Barrier(3)
    writers = [forking.Process(target=save_again_and_again, args=[refusals]) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 3 and refusals.value > 0
    assert Trainer.resume(tmp_path / "run").steps == 1
