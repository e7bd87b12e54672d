"""The digests of each step, a loop's check against them, and the replicas' comparison of their weights."""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from samesum import InputError, LoRA, RankError, ReplayError, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.numerics.tensor_digests import digest_of_run, digest_of_tensors, total, word_at
from samesum.core.training.step_digests import require_replicas_agree
from samesum.engine import loaded_model
from samesum.torch_backend.training.digester import Digester
from samesum.torch_backend.training.shared_weights import TURNS
from tests.training.digest_runs import awkward_runs
from tests.training.runs import batch

SEQUENCES, WEIGHTS = batch(0, (7, 4), packs=2)


def mixed(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def test_the_digest_is_the_manuals_sum_however_a_tensor_is_cut():
    tensor = np.random.default_rng(0).normal(size=(5, 7)).astype("f4")
    key = int.from_bytes(hashlib.sha256(b"w").digest()[:8], "little")
    words = [
        (key + (position << 32) + bits) % 2**64 for position, bits in enumerate(tensor.view("u4").ravel().tolist())
    ]
    expected = sum(map(mixed, words)) % 2**64
    assert digest_of_tensors({"w": tensor}) == expected

    right = tensor[:, 3:].ravel()
    parts = [
        digest_of_run(tensor[:, :3].ravel(), word_at("w"), columns=3, gap=4),
        digest_of_run(right[:6], word_at("w", 3), columns=4, gap=3),
        digest_of_run(right[6:], word_at("w", 12), first_column=2, columns=4, gap=3),
    ]
    assert total(parts) == expected
    assert expected not in (digest_of_tensors({"v": tensor}), digest_of_tensors({"w": tensor[::-1]}))


def test_a_device_gives_the_digest_of_what_its_runs_hold_now(device):
    runs = awkward_runs(device)
    digester = Digester(runs)
    digests = set()
    for _ in range(2):
        expected = total(
            digest_of_run(
                run.values.cpu().numpy(),
                run.first_word,
                first_column=run.first_column,
                columns=run.columns,
                gap=run.gap,
            )
            for run in runs
        )
        assert digester.digest() == expected
        digests.add(expected)
        runs[0].values[-1] = 0
    assert len(digests) == 2


@pytest.mark.large
def test_the_interpreter_gets_the_digests_of_the_cpu():
    program = [sys.executable, "-m", "tests.torch_backend.kernels.interpret_digest"]
    subprocess.run(program, cwd=Path(__file__).parents[2], check=True, timeout=300)


def whole_digest(trainer):
    """Compute the masters' digest from the gathered tensors, under the names that the learners have."""
    model = loaded_model(trainer)
    names = list(model.backend.trainable.shapes(model.checkpoint.spec))
    return f"{digest_of_tensors(dict(trainer._learning.tensors('masters', names))):016x}"


large = partial(pytest.param, marks=pytest.mark.large)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("dense", {"tp": 2, "dp": 2}, id="dense", marks=pytest.mark.slow),
        large("dense", {"tp": 3, "lora": LoRA(r=3)}, id="lora"),
        large("dense", {"dp": 3, "frozen": ["*k_proj*"]}, id="frozen"),
        large("dense", {"dp": 2, "quantization": "fp8-token"}, id="fp8"),
        large("experts", {"tp": 2, "dp": 2, "enable_expert_parallel": True}, id="experts"),
        large("experts", {"tp": 2, "dp": 2, "lora": LoRA(r=3)}, id="experts-lora"),
        large("latents", {"tp": 2, "dp": 2}, id="latents"),
        large("others", {"tp": 8}, id="others"),
    ],
)
def test_the_ranks_digests_add_up_to_that_of_the_whole_masters(small, device, name, options):
    with Trainer(**small(name, device) | options) as trainer:
        start = whole_digest(trainer)
        trainer.step(SEQUENCES, WEIGHTS)
        [digests] = trainer.digests
        assert digests.start == start != digests.masters == whole_digest(trainer)


@pytest.mark.large
def test_so_do_those_of_gated_delta_layers(borrowed_ranks, device):
    with Trainer("tiny-hybrid", layers=1, device=device, tp=2, dp=2) as trainer:
        trainer.step(SEQUENCES, WEIGHTS)
        assert trainer.digests[0].masters == whole_digest(trainer)


def loop(trainer, steps=2, **last_options):
    """Make steps of two calls each, with a loss function in the second."""
    while trainer.steps < steps:
        options = last_options if trainer.steps == steps - 1 else {}
        trainer.forward_backward(SEQUENCES[:1], WEIGHTS[:1], temperature=options.get("temperature", 1.0))
        trainer.forward_backward(SEQUENCES[1:2], loss=lambda _, logprobs: -logprobs.sum())
        trainer.optim_step(lr=options.get("lr"))


@pytest.fixture
def run(small, tmp_path):
    """Saves two steps of `loop` as "run", and the first as "earlier"."""
    with Trainer(**small("dense")) as trainer:
        loop(trainer, steps=1)
        trainer.save(tmp_path / "earlier")
        loop(trainer)
        trainer.save(tmp_path / "run")
    return tmp_path / "run"


def test_a_loop_verifies_its_run_and_hears_of_the_first_step_that_differs(small, run, tmp_path):
    resume = partial(Trainer.resume, tmp_path / "earlier", device="cpu")
    with Trainer(**small("dense")) as trainer, trainer.verifying(run):
        trainer.forward_backward(SEQUENCES[2:3], WEIGHTS[2:3])
        trainer.zero_grad()  # so it is no part of any step
        loop(trainer)
        with pytest.raises(InputError, match="is being verified"):
            trainer.save(run)
    for change in ({"lr": 0.5}, {"temperature": 0.9}):
        with (
            pytest.raises(ReplayError, match="step 2 differs in `inputs`"),
            resume() as trainer,
            trainer.verifying(run),
        ):
            loop(trainer, **change)
    assert not list(tmp_path.glob("*rescued*"))

    with resume() as trainer:
        with pytest.raises(ReplayError, match="ended after step 1 of 2"), trainer.verifying(run):
            pass
        with pytest.raises(InputError, match="no step up to 1 is left"), trainer.verifying(run, last_step=1):
            pass
        name, master = next(iter(trainer.state_dict("masters").items()))
        master.view(torch.int32).view(-1)[3] ^= 1
        trainer.load_weights({name: master})
        # A loop that catches the error has not passed.
        with (
            pytest.raises(ReplayError, match="step 2 differs in `start`"),
            trainer.verifying(run),
            suppress(ReplayError),
        ):
            loop(trainer)
    with resume(dtype="float32") as trainer, pytest.raises(InputError, match="has the dtype bfloat16"):
        trainer.verifying(run).__enter__()
    (run / "model.safetensors").unlink()
    with resume() as trainer, pytest.raises(ReplayError, match="lacks model"), trainer.verifying(run):
        loop(trainer)


def test_a_save_without_digests_resumes_and_is_never_verified(small, run, tmp_path):
    old = shutil.copytree(tmp_path / "earlier", tmp_path / "old")
    (old / "digests.jsonl").unlink()
    with pytest.warns(UserWarning, match="digests.jsonl is missing"):
        Trainer.resume(old, device="cpu").close()
    manifest = json.loads((old / "training.json").read_text())
    del manifest["crc32"]["digests.jsonl"]  # as in a save of the release
    (old / "training.json").write_text(json.dumps(manifest))
    with Trainer.resume(old, device="cpu") as trainer:
        loop(trainer)
        trainer.save(tmp_path / "later")
    assert (tmp_path / "later/digests.jsonl").read_text() == (run / "digests.jsonl").read_text().splitlines(True)[1]
    with Trainer(**small("dense")) as trainer:
        for folder, message in ((old, "has no digests, so nothing"), (tmp_path / "later", "no digests before step 2")):
            with pytest.raises(InputError, match=message), trainer.verifying(folder):
                pass


@pytest.mark.large
@pytest.mark.parametrize("lora", [None, LoRA(r=3)], ids=["whole", "lora"])
def test_jax_verifies_a_loop_on_ranks(small, device, tmp_path, lora):
    with Trainer(**small("dense", device), lora=lora, tp=2, dp=2) as trainer:
        loop(trainer)
        trainer.save(tmp_path / "run")
    with Trainer(**small("dense", device), lora=lora, backend="jax") as trainer, trainer.verifying(tmp_path / "run"):
        loop(trainer)


def flip_a_bit(rank, state):
    if state.runner.rank == rank:
        weight = next(parameter for parameter in state.runner.model.parameters() if parameter.dim() == 2)
        weight.data.view(torch.uint8).view(-1)[-2] ^= 1


@pytest.mark.parametrize("lora", [pytest.param(None, marks=pytest.mark.slow), large(LoRA(r=3))], ids=["whole", "lora"])
def test_replicas_name_a_rank_whose_weights_are_damaged_and_make_no_step(small, device, tmp_path, lora):
    step = partial(Trainer.step, token_ids=SEQUENCES[:1], weights=WEIGHTS[:1])
    with Trainer(**small("dense", device), lora=lora, dp=3) as trainer:
        step(trainer)
        loaded_model(trainer).backend.send(CallFunction(partial(flip_a_bit, 1)))
        message = "the weights of rank 1 differ from those of ranks 0 and 2"
        with pytest.raises(RankError, match=message):
            for _ in range(TURNS if lora else 1):  # a step reads only a part of a frozen tensor
                step(trainer)
        with pytest.raises(RankError, match=message):
            step(trainer)
        assert trainer.digests[-1].masters == whole_digest(trainer)
        trainer.save(tmp_path / "run")
    with Trainer.resume(tmp_path / "run", device=device, dp=3) as trainer:
        step(trainer)


def test_replicas_with_no_majority_are_all_named():
    require_replicas_agree([5, 6, 5, 6], tp=2)
    require_replicas_agree([None], tp=4)  # as in JAX
    with pytest.raises(RankError, match=r"^the weights differ between ranks 1 and 3, so"):
        require_replicas_agree([5, 6, 5, 7], tp=2)
