"""A long job loses nothing."""

import datetime
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from samesum.cli.journal import Journal
from tests.checkpoints import FIELDS, save_small, save_tokenizer
from tests.commands import ENVIRONMENT, ROOT, TORCHRUN

JAX = ("--backend", "jax", "--device", "cpu")
GENERATE = ("generate", "--prompts", "p.jsonl", "--max-num-seqs", 2, "--max-tokens", 2, "--temperature", 1)


def write_prompts(count, first=1):
    Path("p.jsonl").write_text("".join(f'{{"id": {i}, "token_ids": [{first}, {i % 3}, 4]}}\n' for i in range(count)))


@pytest.fixture
def interrupted(samesum, monkeypatch):
    """Runs a command until it has kept results so many times."""

    def run(*command, after=1):
        add, calls = Journal.add, iter(range(after - 1, -1, -1))

        def add_then_stop(journal, results):
            add(journal, results)
            if not next(calls):
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", add_then_stop)
            status, _, err = samesum(*command)
        assert status == 130 and "are kept in" in err

    return run


def test_a_journal_of_version_0_1_0_resumes(samesum):
    prompts = ("--prompt", "sums", "--prompt", "order", "--prompt", "bits")
    settings = ("--max-num-seqs", 1, "--max-tokens", 2, "--temperature", 1, "--stop", "end")
    command = ("generate", *prompts, "--layers", 1, *JAX, *settings)
    shutil.copy(ROOT / "tests/data/journal_0_1_0.jsonl", "out.partial")
    assert "resuming: 1 of 3" in samesum(*command, "--out", "out").err
    assert Path("out").read_text() == samesum(*command, "--json").out


@pytest.mark.parametrize("flags", [(), ("--order", "nccl-ring", "--tp", 3)], ids=["full", "bits follow the batch"])
def test_it_resumes_to_the_same_bytes_even_after_a_torn_line(samesum, interrupted, flags):
    write_prompts(19)
    command = (*GENERATE, *JAX, "--model", save_small(Path("model"), num_hidden_layers=1), *flags)
    whole = samesum(*command, "--json").out
    Path("out").write_text("earlier")
    for _ in range(2):
        interrupted(*command, "--out", "out")
        with Path("out.partial").open("a") as journal:
            journal.write('{"18": [[1, 2], [-1.0, -2.0]]}')
    assert Path("out").read_text() == "earlier"
    assert f"resuming: {16 if flags else 4} of 19" in samesum(*command, "--out", "out").err
    assert Path("out").read_text() == whole and not Path("out.partial").exists()
    assert len({json.dumps(json.loads(line)["token_ids"]) for line in whole.splitlines()}) > 9


@pytest.mark.usefixtures("borrowed_ranks")
@pytest.mark.filterwarnings("ignore:a grammar could not go on")
def test_grammars_resume_with_how_they_ended(samesum, interrupted):
    pytest.importorskip("llguidance")
    Path("p.csv").write_text('prompt,regex,choice\na,12,\nb,,"[""No""]"\nc,1x,\nd,N+,\n')
    command = ("generate", "--prompts", "p.csv", "--layers", 1, "--device", "cpu", "--max-num-seqs", 1, "--out", "out")
    command += ("--max-tokens", "none", "--max-model-len", 5, "--allowed-token-ids", "49,50,78,111")
    interrupted(*command, "--logit-bias", '{"78": 1}', after=3)
    assert "differs in the generation settings" in samesum(*command).err
    status, _, err = samesum(*command, "--logit-bias", '{"78": 1}')
    assert status == 2 and "resuming: 3 of 4" in err and "All 4 results were written" in err
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    endings = [(bytes(line["token_ids"]), line["finish_reason"], "error" in line) for line in lines]
    assert endings == [
        (b"12", "stop", False),
        (b"No", "stop", False),
        (b"1", "error", True),
        (b"NNNN", "length", False),
    ]


def test_scores_resume_with_their_entropies_and_top_logprobs(samesum, interrupted):
    write_prompts(3)
    model = save_small(Path("model"), num_hidden_layers=1)
    command = ("score", "--prompts", "p.jsonl", "--max-num-seqs", 1, *JAX, "--model", model, "--top-k", 3)
    wanted = ("--entropy", "--logprobs", 9)
    interrupted(*command, *wanted, "--out", "out")
    assert "the generation settings" in samesum(*command, "--out", "out").err
    assert "resuming: 1 of 3" in samesum(*command, *wanted, "--out", "out").err
    assert Path("out").read_text() == samesum(*command, *wanted).out
    first = json.loads(Path("out").read_text().splitlines()[0])
    assert len(first["entropies"]) == 2 and {len(top) for top in first["top_logprobs"]} <= {3, 4}


def test_it_refuses_to_resume_with_other_inputs(samesum, interrupted):
    write_prompts(5)
    command = (*GENERATE, *JAX, "--model", save_small(Path("model"), num_hidden_layers=1), "--out", "out")
    interrupted(*command)
    kept = Path("out.partial").read_bytes()

    def refusal(*flags):
        status, _, err = samesum(*command, *flags)
        assert status == 2 and Path("out.partial").read_bytes() == kept and not Path("out").exists()
        return err

    assert "the generation settings" in refusal("--seed", 1)
    assert "the dtype" in refusal("--dtype", "half")
    assert "the device" in refusal("--device", "cuda")
    assert "the flags" in refusal("--invariance", "batch")
    write_prompts(5, first=2)
    assert "the prompts" in refusal()
    write_prompts(5)
    save_small(Path("model"), {"model.norm.weight": np.ones(72, "f")}, num_hidden_layers=1)
    assert "the model" in refusal()
    Path("out.partial").write_bytes(kept := b"someone's own file\n")
    assert "in the way" in refusal()
    with Journal(Path("other.partial"), {}, datetime.date.today()):
        assert "another run" in refusal("--out", "other")


def started(*arguments, launcher=(sys.executable,)):
    command = [*launcher, "-m", "samesum", *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def wait_for_results(process):
    deadline = time.monotonic() + 120
    while not (Path("out.partial").exists() and Path("out.partial").stat().st_size):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_ctrl_c_on_one_rank_and_the_rest_under_torchrun_on_two(samesum):
    write_prompts(120)
    command = (*GENERATE, "--device", "cpu", "--model", save_small(Path("model"), num_hidden_layers=1), "--out", "out")
    wait_for_results(process := started(*command))
    process.send_signal(signal.SIGINT)
    assert "run again to go on" in process.communicate(timeout=60)[1] and process.returncode == 130
    process = started(*command, "--tp", 2, launcher=(*TORCHRUN, "--nproc-per-node=2"))
    assert "resuming" in process.communicate(timeout=200)[1] and process.returncode == 0
    assert samesum(*command, *JAX, "--out", "whole").status == 0
    assert Path("out").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_stopped_rank_is_named_within_the_timeout(samesum, device, replicas):
    write_prompts(20_000)
    flags = ("--device", device, "--layers", 1, "--dp", replicas, "--timeout", 1, "--out", "out")
    wait_for_results(process := started(*GENERATE, *flags))
    [helper] = psutil.Process(process.pid).children()
    ranks = [child for child in helper.children() if child.cmdline() == helper.cmdline()]
    os.kill(max(rank.pid for rank in ranks), signal.SIGSTOP)
    assert f"rank {replicas - 1} was stopped" in process.communicate(timeout=60)[1] and process.returncode == 1


@pytest.mark.parametrize("command", ["score", "generate"])
def test_one_prompt_that_is_not_finite_costs_no_other(samesum, command):
    table = np.random.default_rng(0).normal(size=(FIELDS["vocab_size"], 72)).astype("f")
    table[7] = np.nan
    model = save_small(Path("model"), {"model.embed_tokens.weight": table, "lm_head.weight": np.nan_to_num(table)})
    run = (command, "--model", model, "--device", "cpu", "--prompts", "p.jsonl", "--out", "out", "--max-num-seqs", 8)
    run += ("--max-tokens", 2) if command == "generate" else ()
    Path("p.jsonl").write_text("[1, 2]\n" * 50 + "[1, 7, 2, 3, 4]\n" + "[1, 2]\n" * 50)
    status, _, err = samesum(*run)
    lines = Path("out").read_text().splitlines()
    assert status == 2 and "line 51: the logprobs are not finite" in err and "error" in json.loads(lines.pop(50))
    assert lines == lines[:1] * 100 and np.isfinite(json.loads(lines[0])["logprobs"]).all()
    assert not Path("out.partial").exists()


def test_an_output_in_a_read_only_folder_is_refused_before_the_work(samesum, monkeypatch):
    def refuse(*_, **__):  # the tests may run as root, whom no mode stops
        raise PermissionError(13, "Permission denied")

    Path("out").write_text("earlier")
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    status, _, err = samesum("score", "--prompt", "a", "--model", "nowhere", "--out", "out")
    assert status == 2 and "takes a new file in the folder" in err and Path("out").read_text() == "earlier"


def test_a_job_whose_template_prints_the_date_resumes_on_a_later_day(samesum, interrupted):
    template = "{{ 'cat' if strftime_now('%Y') == '1999' else 'mat' }}{{ messages[0].content }}"
    model = save_tokenizer(save_small(Path("model"), num_hidden_layers=1), chat_template=template)
    command = ("generate", "--chat", "--prompt", "a", "--prompt", "b", "--max-num-seqs", 1, *JAX, "--model", model)
    interrupted(*command, "--max-tokens", 1, "--out", "out", "--date", "1999-12-31")
    assert "resuming: 1 of 2" in samesum(*command, "--max-tokens", 1, "--out", "out").err
    then, today = (samesum(*command, "--max-tokens", 1, "--json", *date).out for date in (["--date=1999-12-31"], []))
    assert Path("out").read_text() == then != today
