import json
import signal
from functools import partial

import pytest

from samesum import InputError, Trainer
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.examples import batches, read_examples
from tests.checkpoints import save_small, save_tokenizer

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
    status, _, err = samesum(*flags, *same, "--out", "run", "--dp", 2, "--recompute")
    assert (status, err) == (0, "resuming after step 2 of 6\n")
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


def test_only_the_completion_and_its_end_are_learned(model, tmp_path):
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " sat"}]
    lines = [
        {"prompt": "the cat", "completion": " sat"},
        {"prompt": "the cat", "completion": " sat<eos>"},
        {"messages": chat},
        {"prompt": chat[:1], "completion": chat[1:]},
        {"prompt_token_ids": [5, 6], "token_ids": [7]},
    ]
    tokenizer = Tokenizer(checkpoint := open_checkpoint(model))
    text, ended, whole, parted, tokens = read_examples(write(tmp_path / "data", lines), checkpoint, tokenizer)
    assert text == ended and whole == parted and tokens == ((5, 6, 7), 1)
    for (ids, learned), prompt in ((text, "the cat"), (whole, "u:the cat<eos>a:")):
        parts = [tokenizer.decode(x, skip_special_tokens=False) for x in (ids[:-learned], ids[-learned:])]
        assert parts == [prompt, " sat<eos>"]
    for line, message in (
        ({"prompt": "the"}, 'line 2: expected an object with "prompt" and "completion"'),
        ({"prompt": [1], "completion": []}, "line 2: the completion is empty"),
        ({"prompt": "", "completion": "cat"}, "line 2: the prompt is empty"),
        ({"prompt": [1], "completion": [1] * 128}, "line 2: 129 tokens exceed the context"),
        ({"messages": chat[::-1]}, "line 2: the last message must be the assistant's"),
    ):
        with pytest.raises(InputError, match=message):
            read_examples(write(tmp_path / "data", [lines[0], line]), checkpoint, tokenizer)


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
