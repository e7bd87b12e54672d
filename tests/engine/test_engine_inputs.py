"""The engine as other people's programs call it: from threads, with NumPy's numbers, and with a trainer's weights."""

import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from samesum import Engine, InputError, NotFiniteError
from tests.checkpoints import logprobs_in, random_model, save_small
from tests.commands import ENVIRONMENT, TORCHRUN

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
TOKENS = [5, 17, 200, 3, 9]
SMALL = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("model"), **SMALL)


@pytest.fixture
def engine(folder):
    return Engine(folder, backend="jax", device="cpu", dtype="float")


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_threads_get_their_own_results(folder, backend, capfd):
    calls = [[[first, 2, 3]] * (first % 3 + 1) for first in range(8)]
    with Engine(folder, backend=backend, device="cpu") as engine, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompts: engine.generate(prompts, max_tokens=3), calls))
        assert together == [engine.generate(prompts, max_tokens=3) for prompts in calls]
        assert capfd.readouterr() == ("", "")
        engine.score(calls[0], use_tqdm=True)
        assert "tokens" in capfd.readouterr().err


def test_numpys_numbers_are_numbers(folder):
    plain, other = (
        Engine(folder, backend="jax", device="cpu", tp=kind(2), seed=kind(3), layers=kind(1), max_model_len=kind(64))
        for kind in (int, np.int64)
    )
    expected = plain.generate([TOKENS], max_tokens=3, temperature=0.5)
    assert other.generate(np.array([TOKENS]), max_tokens=np.int64(3), temperature=np.float32(0.5)) == expected
    assert plain.generate([TOKENS], max_tokens=torch.tensor(3), temperature=0.5, seed=np.array(3)) == expected
    assert plain.generate({"prompt_token_ids": TOKENS, "max_tokens": 3, "temperature": 0.5}, seed=3) == expected


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"question": "hi"}, 'expected an object with "prompt"'),
        ({"a", "b"}, "the prompts are a set"),
        ([[True, False]], "whole numbers"),
        ([{"messages": []}], 'a list of objects with "role"'),
        ([{"input_ids": [0, 5], "attention_mask": [0, 1]}], "no padding"),
        ([{"token_ids": [1], "max_tokens": 2.5}], r"prompts\[0\]: max_tokens is 2.5"),
    ],
)
def test_a_prompt_that_would_be_misread_is_refused(engine, prompts, cause):
    with pytest.raises(InputError, match=cause):
        engine.generate(prompts)


def test_an_error_for_one_prompt_carries_the_others_results(engine):
    [expected], table = engine.score([TOKENS]), np.full((211, 72), np.nan, "f")
    table[TOKENS] = engine._model.checkpoint.read("model.embed_tokens.weight", "float32")[TOKENS]
    engine.load_weights({"model.embed_tokens.weight": table})
    with pytest.raises(NotFiniteError, match=r"prompts\[0\]") as raised:
        engine.score([[1, 2], TOKENS])
    assert raised.value.results == [None, expected]


@pytest.mark.parametrize(
    "handed",
    [
        lambda model: model.named_parameters(),
        lambda model: model,
        lambda model: [(f"module._orig_mod.{name}", x) for name, x in model.named_parameters()],
    ],
    ids=["an iterator of parameters", "a module", "wrapped names"],
)
def test_a_trainers_weights(engine, handed):
    engine.load_weights(handed(model := random_model(**SMALL)))
    np.testing.assert_allclose(engine.score([TOKENS])[0].logprobs, logprobs_in(model, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (
            {"model.norm.weight": torch.nn.Parameter(torch.empty(0))},
            "model.norm.weight is empty, as DeepSpeed's ZeRO-3",
        ),
        ({"model.norm.weight": torch.empty(72, device="meta")}, "meta device"),
        ([("model.norm.weight", torch.ones(72))] * 2, "given twice"),
        ([torch.ones(2, 72)], "without a name"),
        (iter(()), "used up"),
    ],
)
def test_weights_that_are_not_there_are_refused(engine, weights, cause):
    with pytest.raises(InputError, match=cause):
        engine.load_weights(weights)


SHARDED = """
import sys
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
import torch
from safetensors.torch import load_file
from samesum import Engine

mesh = init_device_mesh("cpu", (3,))
whole = {k: 2 * x for k, x in load_file(sys.argv[1] + "/model.safetensors").items()}
with Engine(sys.argv[1], device="cpu", tp=2) as engine:
    before = engine.score([[5, 17, 200]])
    engine.load_weights((name, torch.nn.Parameter(distribute_tensor(x, mesh, [Shard(0)]))) for name, x in whole.items())
    sharded = engine.score([[5, 17, 200]])
    engine.load_weights(whole)
    assert before != sharded == engine.score([[5, 17, 200]])
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_dtensors_sharded_over_three_ranks(folder, tmp_path):
    (tmp_path / "train.py").write_text(SHARDED)
    subprocess.run(
        [*TORCHRUN, "--nproc-per-node=3", tmp_path / "train.py", folder], env=ENVIRONMENT, check=True, timeout=200
    )


def test_a_checkpoint_that_is_saved_over_is_never_mixed_with_the_old_one(tmp_path):
    random_model(**SMALL).save_pretrained(tmp_path)
    engine = Engine(tmp_path, backend="jax", device="cpu")
    random_model(1, **SMALL).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model\.safetensors has changed since the model was opened"):
        engine.score([[1, 2]])


def test_the_weights_of_a_tied_model_leave_an_untied_head_with_a_warning(tmp_path):
    random_model(**SMALL).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"every tensor but lm_head\.weight"):
        Engine(tmp_path, device="cpu").load_weights(random_model(**SMALL, tie_word_embeddings=True).named_parameters())


def test_a_full_temporary_folder_refuses_even_a_small_tensor_and_changes_nothing(borrowed_ranks):
    with Engine("tiny", layers=1, device="cpu") as engine:
        before, limits = engine.score(["sums"]), resource.getrlimit(resource.RLIMIT_FSIZE)
        weights = {"model.norm.weight": np.full(160, 2, np.float32)}
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(InputError, match=r"cannot write the new weights to .*: File too large; set TMPDIR"):
                engine.load_weights(weights)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert engine.score(["sums"]) == before
        engine.load_weights(weights)
        assert engine.score(["sums"]) != before


def test_a_cache_that_cannot_be_had_is_refused_at_once():
    with pytest.raises(InputError, match="--kv-cache-tokens is 1000000000000; the limit is 268,435,456"):
        Engine("tiny", backend="jax", kv_cache_tokens=10**12)
    with pytest.raises(InputError, match=r"too little memory: .* a lower --kv-cache-tokens"):
        Engine("tiny", device="cpu", kv_cache_tokens=1 << 28).score(["sums"])


def test_the_progress_bar_counts_every_token(folder, monkeypatch, borrowed_ranks):
    counts = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda _, count: counts.append(count))
    with Engine(folder, device="cpu") as engine:
        engine.generate([TOKENS], max_tokens=3, ignore_eos=True, use_tqdm=True)
    assert sum(counts) == len(TOKENS) + 2
