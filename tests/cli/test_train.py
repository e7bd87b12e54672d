import json
import re
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import transformers

from samesum import Engine, Trainer
from samesum.core.training.schedule import Schedule, batches
from tests.checkpoints import save_small, save_tokenizer
from tests.commands import ENVIRONMENT
from tests.training.runs import as_first_saved

TEMPLATE = "{% for m in messages %}{{m.role[0]}}:{{m.content}}<eos>{% endfor %}{{'a:' if add_generation_prompt}}"
LINES = [{"prompt": f"the {word}", "completion": " sat on the mat"} for word in ("cat", "boat", "gull", "day", "bill")]


def write(path, lines):
    path.write_text("\ufeff" + "".join(json.dumps(line) + "\r\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(save_small(tmp_path_factory.mktemp("model"), num_hidden_layers=1), chat_template=TEMPLATE)


def test_an_interrupted_run_resumes_on_another_layout_to_the_same_files(
    samesum, model, tmp_path, monkeypatch, borrowed_ranks
):
    flags = ["train", write(tmp_path / "data.jsonl", LINES), "--model", model, "--device", "cpu", "--lr", 3e-3]
    flags += ["--epochs", 2, "--batch-size", 2, "--pack-tokens", 8, "--schedule", "linear", "--warmup-steps", 2]
    assert samesum(*flags, "--out", "whole").status == 0
    log = [json.loads(line) for line in (tmp_path / "whole" / "losses.jsonl").read_text().splitlines()]
    assert [line["lr"] / 3e-3 for line in log] == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert 4 < log[0]["loss"] < 7 and log[-1]["loss"] < log[0]["loss"] / 2

    with monkeypatch.context() as patch:
        step = Trainer.step
        patch.setattr(Trainer, "step", lambda own, *x, **y: step(own, *x, **y) if own.steps < 3 else step(own, []))
        assert samesum(*flags, "--out", "run", "--save-every", 2, "--tp", 2).status == 2
    for other, message in (
        (["--lr", 1], "has --lr 0.003"),
        (["--epochs", 3], "has a schedule of 6 steps"),
        (["--layers", 1], "has no --layers"),
        (["--backend", "jax", "--arithmetic", "hopper"], "another --device"),
        (["--dtype", "float32"], "has --dtype bfloat16"),
        (["--no-shuffle"], "has --shuffle;"),
        (["--betas", 0.9, 0.95], "has --betas 0.9 0.999"),
        (["--seed", 1], "--seed 0"),
    ):
        assert message in samesum(*flags, "--out", "run", *other).err
    same = ["--model", f"{model}/", "--dtype", "bfloat16", "--bits-version", 2]
    status, _, err = samesum(*flags, *same, "--out", "run", "--dp", 2)
    assert status == 0 and err.endswith("resuming after step 3 of 6\n")
    for path in (tmp_path / "whole").rglob("*.*"):
        assert path.read_bytes() == (tmp_path / "run" / path.relative_to(tmp_path / "whole")).read_bytes(), path.name
    write(tmp_path / "data.jsonl", LINES[::-1])
    assert "has other examples" in samesum(*flags, "--out", "run").err
    write(tmp_path / "losses.jsonl", LINES)
    assert "losses.jsonl that this command did not write" in samesum(*flags, "--out", ".").err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_step_that_it_interrupts(samesum, tmp_path, monkeypatch, request, stop):
    request.addfinalizer(partial(signal.signal, stop, signal.signal(stop, signal.default_int_handler)))
    data, usual = write(tmp_path / "data", [{"prompt": [1], "completion": [2]}]), signal.getsignal(stop)
    flags = ["train", data, "--layers", 1, "--device", "cpu", "--out", "run", "--steps", 2, "--warmup-steps", 3]
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *x, **y: signal.raise_signal(stop) or step(*x, **y))
    status, _, err = samesum(*flags)
    assert status == 128 + stop and "has step 1 of 2; run again" in err and signal.getsignal(stop) is usual
    assert "tiny is a preset with random weights" in err and "end before --warmup-steps 3" in err
    status, out, err = samesum(*flags)
    assert status == 0 and "resuming after step 1" in err and "after step 2" in out


@pytest.fixture
def train(samesum, model, tmp_path, borrowed_ranks):
    """Runs the command on `LINES`, for 5 steps of one example."""
    data = write(tmp_path / "data.jsonl", LINES)
    return partial(samesum, "train", data, "--model", model, "--device", "cpu", "--batch-size", 1, "--lr", 3e-3)


def log_of(folder):
    return [json.loads(line) for line in (folder / "losses.jsonl").read_text().splitlines()]


def test_show_marks_the_learned_tokens_and_the_loss_is_their_mean(train, samesum, model, tmp_path):
    turns = [("user", "the"), ("assistant", "cat"), ("user", "sat"), ("assistant", "on")]
    write(tmp_path / "data.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}] * 2)
    status, out, err = train("--show", 1)
    assert status == 0 and out.splitlines()[1:] == ["u:the<eos>a:[[cat<eos>]]u:sat<eos>a:[[on<eos>]]"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode("u:the<eos>a:cat<eos>u:sat<eos>a:on<eos>")
    learned = [
        place
        for before, answer in (("u:the<eos>a:", "cat<eos>"), ("u:the<eos>a:cat<eos>u:sat<eos>a:", "on<eos>"))
        for place in range(len(tokenizer.encode(before)), len(tokenizer.encode(before + answer)))
    ]
    assert err == f"learning {2 * len(learned)} of the {2 * len(tokens)} tokens in 2 examples\n"
    (tmp_path / "other.jinja").write_text(TEMPLATE.replace(":", ","))
    assert "u,the<eos>a,[[cat" in train("--show", 1, "--chat-template", "other.jinja", "--out", "other").out
    assert (tmp_path / "other" / "chat_template.jinja").read_text() == TEMPLATE.replace(":", ",")
    assert train("--out", "run", "--steps", 1).status == 0
    with Engine(model, device="cpu") as engine:
        logprobs = engine.score([tokens])[0].logprobs
    [line] = log_of(tmp_path / "run")
    assert line["tokens"] == len(learned)
    assert line["loss"] == pytest.approx(-sum(logprobs[place - 1] for place in learned) / len(learned), rel=1e-6)


def test_an_evaluation_gives_the_loss_that_a_step_would_and_changes_no_weight(train, tmp_path):
    held_out = write(tmp_path / "held-out.jsonl", LINES[2:3])
    assert train("--out", "plain", "--no-shuffle").status == 0
    assert train("--out", "run", "--no-shuffle", "--eval-data", held_out, "--eval-every", 2).status == 0
    log = log_of(tmp_path / "run")
    assert [line["step"] for line in log if "eval_loss" in line] == [2, 4, 5]
    assert log[1]["eval_loss"] == pytest.approx(log[2]["loss"], rel=1e-6)
    assert (tmp_path / "run" / "training.json").read_text() == (tmp_path / "plain" / "training.json").read_text()


def test_the_schedules_are_those_of_transformers():
    for kind in ("linear", "cosine"):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        [theirs] = transformers.get_scheduler(kind, optimizer, 3, 40).lr_lambdas
        ours = Schedule(kind, warmup_steps=3, last_step=40).share_of_lr
        assert [ours(step) for step in range(4, 41)] == pytest.approx([theirs(n) for n in range(3, 40)], abs=1e-15)
        assert [ours(step) for step in (1, 3)] == [1 / 3, 1]


@pytest.mark.slow
def test_tensorboard_and_wandb_get_each_steps_figures_across_a_resume(train, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logged, log = [], wandb.Run.log

    def watched_log(run, figures, step):
        logged.append((run.id, step, figures["loss"]))
        log(run, figures, step=step)

    monkeypatch.setattr(wandb.Run, "log", watched_log)
    for steps in (2, 3):
        assert train("--out", "run", "--steps", steps, "--report-to", "tensorboard,wandb").status == 0
    wandb.teardown()
    losses = [line["loss"] for line in log_of(tmp_path / "run")]
    assert logged == [(logged[0][0], step, loss) for step, loss in enumerate(losses, 1)]
    assert len(list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))) >= 1
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx(losses)


def test_a_run_of_the_first_release_resumes_unless_its_tokens_were_wrong(train, tmp_path):
    assert train("--out", "run", "--steps", 2).status == 0
    as_first_saved(tmp_path / "run")
    notes = json.loads((tmp_path / "run" / "training.json").read_text())["notes"]["samesum train"]
    assert notes["examples"] == "b552fccb231032432cfc2c49e9df8b0c"  # as that release computed it
    write(tmp_path / "data.jsonl", LINES[::-1])
    status, _, err = train("--out", "run")
    assert status == 2 and "that release learned wrong tokens from it" in err
    write(tmp_path / "data.jsonl", LINES)
    assert train("--out", "run").status == 0 and len(log_of(tmp_path / "run")) == 5


def test_a_failed_save_or_log_ends_no_run(train, tmp_path, monkeypatch):
    save, step = Trainer.save, Trainer.step

    def save_but_once(trainer, folder):
        save(trainer, folder if trainer.steps != 2 else tmp_path / "data.jsonl")

    def step_and_block_the_log(trainer, *arguments, **keywords):
        if trainer.steps == 3:
            (tmp_path / "run" / "losses.jsonl").unlink()
            (tmp_path / "run" / "losses.jsonl").mkdir()
        return step(trainer, *arguments, **keywords)

    monkeypatch.setattr(Trainer, "save", save_but_once)
    monkeypatch.setattr(Trainer, "step", step_and_block_the_log)
    status, _, err = train("--out", "run", "--save-every", 2)
    assert status == 0 and "tries again at its next save" in err and err.count("losses.jsonl, and the run goes") == 1
    assert Trainer.resume(tmp_path / "run").steps == 5


def test_a_last_save_that_fails_goes_to_another_folder(train, tmp_path, monkeypatch):
    save = Trainer.save
    monkeypatch.setattr(Trainer, "save", lambda trainer, _: save(trainer, tmp_path / "data.jsonl"))
    status, _, err = train("--out", "run")
    [folder] = tmp_path.glob("*rescued*")
    assert status == 2 and f"Step 5 was saved to {folder}" in err
    monkeypatch.setattr(Trainer, "save", save)
    assert "resuming after step 5 of 6" in train("--out", folder, "--steps", 6).err


def test_a_gradient_that_is_not_finite_saves_the_last_good_step(train, tmp_path, monkeypatch):
    step = Trainer.step

    def overflowing(trainer, sequences, weights, lr):
        return step(trainer, sequences, [np.array(row) * (1e38 if trainer.steps == 3 else 1) for row in weights], lr=lr)

    monkeypatch.setattr(Trainer, "step", overflowing)
    status, _, err = train("--out", "run")
    assert status == 2 and "the gradient of step 4 is not finite" in err and "run has step 3 of 5" in err
    assert Trainer.resume(tmp_path / "run").steps == 3 and not list(tmp_path.glob("*rescued*"))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGUSR1])
def test_a_job_outlives_its_logs_reader_keeps_a_second_out_and_saves_on_a_signal_to_all(stop, samesum, tmp_path):
    flags = ["train", write(tmp_path / "data", LINES), "--layers=1", "--device=cpu", "--out=run", "--steps=99999"]
    program = "from samesum.core import progress; progress.LOG_INTERVAL = 0; import samesum.__main__"
    command = [sys.executable, "-c", program, *map(str, flags), "--tp=2"]
    job = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        assert any(line.startswith(b"training: 1 of") for line in job.stdout)
        job.stdout.close()
        goal = len(log_of(tmp_path / "run")) + 3
        while job.poll() is None and (tmp_path / "run" / "losses.jsonl").read_text().count("\n") < goal:
            time.sleep(0.05)
        status, _, err = samesum(*flags, "--steps=1")
        assert status == 2 and "another run is writing to" in err
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.send_signal(stop)
        assert job.wait(100) == 128 + stop
    finally:
        job.kill()
    assert Trainer.resume(tmp_path / "run").steps == len(log_of(tmp_path / "run")) >= goal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "run", "--steps", 10**20], "more than the limit of 1,000,000,000"),
        (["--out", "run", "--epochs", 10**20], "more than the limit"),
        (["--out", "run", "--report-to", "paper"], "use one of tensorboard, wandb"),
        (["--out", "run", "--schedule", "step"], "use one of constant, linear, cosine"),
        (["--out", "run", "--eval-every", 2], "nothing to evaluate"),
        (["--out", "run", "--quantization", "fp8-tensor"], "training in fp8-tensor is not supported"),
        ([], "give --out FOLDER to train"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, message, train, tmp_path):
    status, _, err = train(*flags)
    assert status == 2 and message in err and not (tmp_path / "run").exists()


def test_help_lists_no_flag_that_the_command_refuses(samesum):
    out = samesum("train", "--help").out
    assert "--tp" in out and not re.search("--order|--size-limit", out)


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    order = batches(5, 3, seed=0)
    first, second = next(order) + next(order), next(order) + next(order)
    assert sorted(first) == sorted(second) == next(batches(5, 5, None)) == [0, 1, 2, 3, 4] and first != second


def test_plan_gives_each_ranks_memory_for_training(samesum):
    def ranks(*flags):
        return json.loads(samesum("plan", "llama-3.1-8b", "--json", *flags).out)["training"]["ranks"]

    [one], four, [lean] = ranks("--train"), ranks("--train", "--dp", 4), ranks("--recompute")
    assert (one["optimizer_bytes"], one["gradient_bytes"]) == (12 * 8_030_261_248, 4 * 8_030_261_248)
    assert [row["optimizer_bytes"] for row in four] == [3 * 8_030_261_248] * 4
    assert lean["pack_bytes"] < one["pack_bytes"] / 2
    status, out, err = samesum("plan", "llama-3.1-8b", "--train")
    assert status == 0 and "masters and moments" in out and "training takes" in err


def test_a_run_shares_prefixes_and_resumes_only_as_it_began(samesum, model, tmp_path, borrowed_ranks):
    lines = [{"input_ids": [*range(2, 72), last]} for last in (5, 6)]
    flags = ["train", write(tmp_path / "data.jsonl", lines), "--model", model, "--device", "cpu"]
    assert samesum(*flags, "--out", "shared", "--share-prefixes").status == 0
    assert json.loads((tmp_path / "shared" / "losses.jsonl").read_text())["computed_tokens"] == 70 + 6
    assert "has --share-prefixes;" in samesum(*flags, "--out", "shared", "--epochs", 2).err

    with Trainer(model, device="cpu") as trainer:  # as a release with no such flag saved it
        trainer.notes["samesum train"] = {"model": str(model)}
        trainer.save("earlier")
    assert "has --no-share-prefixes;" in samesum(*flags, "--out", "earlier", "--share-prefixes").err
