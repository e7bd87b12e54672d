"""Trained weights outlive interruptions, failed calls and errors in the caller's own code."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import psutil
import pytest
import torch

from samesum import InputError, RankError, Trainer
from samesum.backends.messages import CallFunction
from samesum.core import interrupts
from samesum.engine import loaded_model
from tests.commands import ENVIRONMENT
from tests.training.runs import assert_same_states, short, states

TINY = 'Trainer("tiny", layers=1, device="cpu", **options)'


def on_ranks(trainer, work):
    return loaded_model(trainer).backend.send(CallFunction(work))


def signal_from_inside(part, method, *numbers):
    """Make the next call of a method on the first rank send signals to this process, which is then waiting for it."""
    host = os.getpid()

    def arm(rank_state):
        owner = getattr(rank_state, part)

        def signalling(*arguments):
            delattr(owner, method)
            for number in numbers:
                os.kill(host, number)
                time.sleep(0.05)
            return getattr(owner, method)(*arguments)

        if not rank_state.runner.rank:
            setattr(owner, method, signalling)

    return arm


@pytest.fixture
def expected(small, device):
    """The second step and the states of a run that had no accident."""
    with Trainer(**small("dense", device) | {"pack_tokens": 27}) as trainer:
        trainer.step(*short(0))
        return trainer.generate([[1, 2]], max_tokens=3), trainer.step(*short(1)), states(trainer)


def assert_goes_on(trainer, expected):
    assert (trainer.generate([[1, 2]], max_tokens=3), trainer.step(*short(1))) == expected[:2]
    assert_same_states(states(trainer), expected[2])


@pytest.mark.parametrize("layout", [{"tp": 3}, {"dp": 2}], ids=str)
def test_ctrl_c_ends_a_generate_early_and_the_trainer_goes_on(layout, small, device, expected):
    with Trainer(**small("dense", device) | {"pack_tokens": 27, "max_num_seqs": 1} | layout) as trainer:
        trainer.step(*short(0))
        on_ranks(trainer, signal_from_inside("scheduler", "step", signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            trainer.generate([[1]] * 400, max_tokens=250)
        assert trainer.stats.tokens < 400 * 250 / 2
        assert_goes_on(trainer, expected)


def test_a_handler_that_raises_nothing_lets_a_generate_finish_and_may_save(small, tmp_path):
    with Trainer(**small("dense"), tp=2) as trainer:
        trainer.step(*short(0))
        undisturbed = trainer.generate([[1], [2]], max_tokens=40)
        earlier_handler = signal.signal(signal.SIGUSR1, lambda *_: trainer.save(tmp_path / "run"))
        try:
            on_ranks(trainer, signal_from_inside("scheduler", "step", signal.SIGUSR1))
            assert trainer.generate([[1], [2]], max_tokens=40) == undisturbed
        finally:
            signal.signal(signal.SIGUSR1, earlier_handler)
    assert Trainer.resume(tmp_path / "run").steps == 1


def test_ctrl_c_lets_a_step_end_and_a_later_second_one_does_not_wait(small, capfd, monkeypatch):
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", 100)
    with Trainer(**small("dense")) as trainer:
        trainer.step(*short(0))
        on_ranks(trainer, signal_from_inside("learner", "accumulate", signal.SIGINT, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*short(1))
        assert trainer.steps == 2 and "finishing step 2; another Ctrl-C stops at once" in capfd.readouterr().err
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), interrupts.holding_signals():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second Ctrl-C was held too")


def fail_once(rank, method, error):
    """Make one rank fail in the middle of a layer, while its peers wait for it in a collective."""

    def arm(rank_state):
        if rank_state.runner.rank != rank:
            return
        channel = rank_state.runner.group.replica.channel
        calls = iter(range(1))

        def failing(*arguments):
            if next(calls, None) is not None:
                return getattr(type(channel), method)(channel, *arguments)
            delattr(channel, method)
            raise error

        setattr(channel, method, failing)

    return arm


def test_a_rank_that_runs_out_of_memory_or_raises_leaves_the_trainer_usable(small, device, expected):
    with Trainer(**small("dense", device) | {"pack_tokens": 27}, tp=3, dp=2) as trainer:
        trainer.step(*short(0))
        processes = on_ranks(trainer, lambda _: os.getpid())
        on_ranks(trainer, fail_once(1, "call", torch.OutOfMemoryError()))
        with pytest.raises(InputError, match="too little memory on rank 1; lower pack_tokens"):
            trainer.step(*short(5))
        on_ranks(trainer, fail_once(2, "call", ZeroDivisionError()))
        with pytest.raises(RankError, match="rank 2 raised ZeroDivisionError"):
            trainer.generate([[1, 2, 3]], max_tokens=3)
        assert trainer.steps == 1 and on_ranks(trainer, lambda _: os.getpid()) == processes
        assert_goes_on(trainer, expected)


@pytest.mark.gpu
def test_a_batch_that_is_too_large_for_the_gpu_raises_and_the_trainer_goes_on(small):
    def leave_little_memory(_):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (32 << 20)) / total)

    with Trainer(**small("dense", "cuda") | {"pack_tokens": 1 << 20}) as trainer:
        trainer.step(*short(0))
        before = states(trainer)
        on_ranks(trainer, leave_little_memory)
        with pytest.raises(InputError, match="too little memory on rank 0"):
            trainer.step([[1] * 256] * 2000, [[1.0] * 255] * 2000)
        assert_same_states(states(trainer), before)
        assert trainer.step(*short(1)).grad_norm > 0


def test_a_pack_that_the_host_cannot_hold_is_refused_before_the_system_kills_a_rank(small):
    with Trainer(**small("dense")) as trainer:
        nearly_full = psutil.virtual_memory()._replace(available=1000)
        with mock.patch("psutil.virtual_memory", lambda: nearly_full), pytest.raises(InputError, match="a pack of"):
            trainer.step(*short(0))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_failure_that_may_have_half_changed_the_weights_never_leaves_them_in_use(backend, small):
    def break_the_update(rank_state):
        rank_state.learner.apply = lambda _: 1 / 0

    with Trainer(**small("dense"), backend=backend) as trainer:
        trainer.step(*short(0))
        on_ranks(trainer, break_the_update)
        with pytest.raises((ZeroDivisionError, RankError), match="division by zero"):
            trainer.step(*short(1))
        with pytest.raises(InputError, match="after step 1 ended with its ranks"):
            trainer.state_dict()


def leave_by(error, options, before_the_error=lambda trainer: None):
    with pytest.raises(type(error)), Trainer(**options) as trainer:
        trainer.step(*short(0))
        before_the_error(trainer)
        raise error
    return "".join(getattr(error, "__notes__", []))


def test_an_error_in_the_block_saves_unsaved_steps_to_a_new_folder_and_names_it(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    note = leave_by(KeyError("reward"), small("dense"), lambda trainer: trainer.notes.update(odd={1}))
    [folder] = tmp_path.glob("samesum-rescued-step-1-*")
    assert f"Step 1 was saved to {folder};" in note and Trainer.resume(folder).notes == {"odd": "{1}"}

    def save_and_step(trainer):
        trainer.save(tmp_path / "runs" / "a")
        trainer.step(*short(1))

    assert f"{tmp_path}/runs/a-rescued-step-2-" in leave_by(KeyboardInterrupt(), small("dense"), save_and_step)
    assert not leave_by(KeyError(), small("dense"), lambda trainer: trainer.save(tmp_path / "b"))
    assert not leave_by(KeyError(), small("dense") | {"save_on_error": False})
    assert not leave_by(SystemExit(0), small("dense"))
    assert len(list(tmp_path.rglob("*rescued*"))) == 2


def test_a_deleted_current_directory_costs_nothing(small, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def delete_it_and_save(trainer):
        (tmp_path / "gone").rmdir()
        with pytest.raises(InputError, match="the current directory has been deleted"):
            trainer.save("run")

    assert f"saved to {tmp_path}/samesum-rescued" in leave_by(KeyError(), small("dense"), delete_it_and_save)
    with Trainer(**small("dense")) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
    assert Trainer.resume(tmp_path / "run").steps == 1


def start_script(program, folder):
    """Start a script with `folder` as its directory and its TMPDIR, and wait for its first line."""
    start = f"import sys, time\nfrom samesum import Trainer\nnew = lambda **options: {TINY}\n"
    command = [sys.executable, "-c", start + textwrap.dedent(program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = subprocess.Popen(command, env=ENVIRONMENT | {"TMPDIR": str(folder)}, cwd=folder, **pipes)
    assert script.stdout.readline(), script.stderr.read()
    return script


def signal_every_process(script, number):
    """Do as Slurm does. Return the processes that the script had started."""
    children = psutil.Process(script.pid).children(recursive=True)
    for process in [*children, script]:
        process.send_signal(number)
    return children


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_script_saves_its_steps_and_leaves_nothing_else(tmp_path):
    program = """
        with new(tp=2) as trainer:
            trainer.load_weights({"model.norm.weight": [2.0] * 160})
            while True:
                print(trainer.step([[1, 2, 3]], [[1, 1]]).loss, flush=True)
    """
    script = start_script(program, tmp_path)
    children = signal_every_process(script, signal.SIGTERM)
    _, errors = script.communicate(timeout=100)
    assert not psutil.wait_procs(children, 10)[1]
    [folder] = tmp_path.glob("samesum-*")
    assert script.returncode == 128 + signal.SIGTERM and f"was saved to {folder};" in errors
    assert Trainer.resume(folder).steps >= 1


@pytest.mark.slow
def test_an_uncaught_error_saves_a_trainer_that_is_in_no_block(tmp_path):
    script = start_script("trainer = new(); print(trainer.step([[1, 2]], [[1]]), flush=True); 1 / 0", tmp_path)
    _, errors = script.communicate(timeout=100)
    [folder] = tmp_path.glob("samesum-rescued-*")
    assert f"was saved to {folder};" in errors and Trainer.resume(folder).steps == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_engine_that_is_killed_leaves_no_copy_of_its_new_weights(number, tmp_path):
    program = """
        from samesum import Engine
        engine = Engine("tiny", layers=1, device="cpu")
        print(engine.load_weights({"model.norm.weight": [2.0] * 160}), flush=True)
        time.sleep(100)
    """
    script = start_script(program, tmp_path)
    assert list(tmp_path.glob("samesum-weights-*/*"))
    children = psutil.Process(script.pid).children(recursive=True)
    signal_every_process(script, number) if number == signal.SIGTERM else script.kill()
    script.communicate()
    psutil.wait_procs(children, 10)
    assert not list(tmp_path.glob("samesum-*"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_end_by_themselves_while_a_forked_worker_lives(tmp_path, monkeypatch):
    """The helper removes its folder only if it ends by itself, and not when it is killed after a long wait."""
    from samesum.torch_backend.ranks.processes import Processes

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    processes = Processes(1, "cpu")
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
    worker.start()
    try:
        assert list(tmp_path.glob("samesum-*"))
        processes.stop()
        assert not list(tmp_path.glob("samesum-*"))
    finally:
        worker.kill()


def test_a_loaders_error_for_a_dead_worker_waits_for_the_step_which_is_then_saved(small, tmp_path, monkeypatch):
    def as_a_data_loader_does(*_):
        raise RuntimeError("DataLoader worker is killed")

    monkeypatch.chdir(tmp_path)
    earlier_handler = signal.getsignal(signal.SIGCHLD)
    try:
        with pytest.warns(match="Step 2 was saved"), pytest.raises(SystemExit), Trainer(**small("dense")) as trainer:
            trainer.step(*short(0))
            on_ranks(trainer, signal_from_inside("learner", "accumulate", signal.SIGTERM, signal.SIGCHLD))
            signal.signal(signal.SIGCHLD, as_a_data_loader_does)
            try:
                trainer.step(*short(1))
            finally:
                signal.signal(signal.SIGCHLD, earlier_handler)
    finally:
        signal.signal(signal.SIGCHLD, earlier_handler)


def test_close_in_a_finally_saves_too_and_a_resume_of_the_older_save_points_there(small, tmp_path):
    trainer = Trainer(**small("dense"))
    with pytest.raises(KeyError, match="Step 2 was saved"):
        try:
            trainer.step(*short(0))
            trainer.save(tmp_path / "run")
            trainer.step(*short(1))
            raise KeyError
        finally:
            trainer.close()
    [folder] = tmp_path.glob("run-rescued-step-2-*")
    with pytest.warns(match=f"{folder} has later steps of this run"):
        Trainer.resume(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_neither_saves_nor_locks(small, tmp_path):
    with Trainer(**small("dense")) as trainer:
        trainer.step(*short(0))
        worker = multiprocessing.get_context("fork").Process(target=trainer.save, args=[tmp_path / "run"])
        worker.start()
        worker.join()
        assert worker.exitcode == 0 and not (tmp_path / "run").exists() and trainer.step(*short(1))
