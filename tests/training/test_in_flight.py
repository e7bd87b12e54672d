"""Requests that go on under new weights: each token has exactly the logprob of the version that it names."""

import time
from threading import Thread

import numpy as np
import pytest

from samesum import Engine, InputError, LoRA, Trainer
from samesum.engine import loaded_model

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPT = list(range(1, 67))  # more than a page, so that a stale prefix or snapshot would be found
SAMPLED = {"max_tokens": 7, "temperature": 1.0, "seed": 5, "ignore_eos": True, "logprobs": 1}
BATCH = ([[1, 2, 3, 4]], [[1.0, -1.0, 1.0]])


def assert_versions_hold(generation, logprobs_by_version):
    """Check each token against the logprobs that its version gives the whole sequence, and against no other's."""
    count = len(generation.token_ids)
    for place, version in enumerate(generation.weight_versions):
        logprob = generation.logprobs[place]
        equal = [other for other, logprobs in logprobs_by_version.items() if logprobs[place - count] == logprob]
        assert equal == [version]
        assert generation.top_logprobs[place][generation.token_ids[place]] == logprob


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("tiny", {"layers": 1, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("tiny-hybrid", {}, marks=pytest.mark.large),
        pytest.param("tiny", {"layers": 1, "dp": 2, "lora": LoRA(r=4, alpha=8)}, marks=pytest.mark.slow),
        pytest.param("tiny", {"layers": 1, "backend": "jax"}, marks=pytest.mark.large),
    ],
    ids=["dense", "delta", "lora", "jax"],
)
def test_a_late_tokens_logprob_is_the_trainers_for_its_version(device, model, options):
    with Trainer(model, device=device, lr=1e-2, **options) as trainer:
        weights = [trainer.state_dict()]
        for count, piece in enumerate(trainer.stream(PROMPT, **SAMPLED), 1):
            generation = piece.generation
            if count == 2:
                with pytest.raises(InputError, match='in_flight="recompute"'):
                    trainer.step(*BATCH)
                trainer.step(*BATCH, in_flight="recompute")
                weights.append(trainer.state_dict())
            elif count == 3:
                trainer.forward_backward(*BATCH)  # which empties the cache, and changes no weight
            elif count == 4:
                trainer.optim_step(in_flight="recompute")
                weights.append(trainer.state_dict())
        assert generation.weight_versions == [0, 0, 1, 1, 2, 2, 2] and trainer.weight_version == 2

        sequence = PROMPT + generation.token_ids
        logprobs_by_version = {}
        for version, state_dict in enumerate(weights):
            trainer.load_weights(state_dict)
            [logprobs_by_version[version]] = trainer.forward_backward([sequence], [np.ones(len(sequence) - 1)]).logprobs
            trainer.zero_grad()
    assert_versions_hold(generation, logprobs_by_version)


def test_another_thread_loads_weights_under_submitted_requests(device):
    with Engine("tiny", layers=1, device=device) as engine:
        norms = [{"model.norm.weight": np.full(loaded_model(engine).checkpoint.spec.width, x)} for x in (1.0, 2.0)]
        with pytest.raises(InputError, match="in_flight 'keep' is not supported"):
            engine.load_weights(norms[0], in_flight="keep")
        engine.load_weights(norms[0])
        slow = engine.submit(PROMPT, **SAMPLED | {"max_tokens": 30})
        quick = engine.submit([7], max_tokens=3)
        loader = Thread(target=engine.load_weights, args=(norms[1],), kwargs={"in_flight": "recompute"})
        ended = {}
        for id, generation in engine.finished():
            ended[id] = generation
            if id == quick:
                with loaded_model(engine).lock:  # so that the loader is sure to wait as the loop goes on
                    loader.start()
                    while not loaded_model(engine).has_waiters:
                        time.sleep(0.001)
        loader.join()
        assert set(ended[slow].weight_versions) == {1, 2}
        logprobs_by_version = {}
        for version, norm in enumerate(norms, 1):
            engine.load_weights(norm)
            logprobs_by_version[version] = engine.score([PROMPT + ended[slow].token_ids])[0].logprobs
    assert_versions_hold(ended[slow], logprobs_by_version)


def test_a_replaced_adapter_takes_over_only_its_own_requests_and_only_if_asked(device):
    with Engine("tiny", layers=1, device=device, max_loras=3) as engine:
        spec = loaded_model(engine).checkpoint.spec
        generator = np.random.default_rng(0)

        def load(name, values, **options):
            engine.load_adapter(name, values, lora=LoRA(r=4, alpha=8), **options)

        shapes = {"A": (4, spec.width), "B": (spec.blocks[0].mixer.width, 4)}
        adapters = [
            {f"model.layers.0.mlp.up_proj.lora_{x}.weight": generator.normal(size=shape) for x, shape in shapes.items()}
            for _ in range(3)
        ]
        load("policy", adapters[0])
        load("twin", adapters[0])
        twin = engine.submit(PROMPT, adapter="twin", **SAMPLED)
        for count, piece in enumerate(engine.stream(PROMPT, adapter="policy", **SAMPLED), 1):
            generation = piece.generation
            if count == 2:
                load("policy", adapters[1])
            elif count == 4:
                load("policy", adapters[2], in_flight="recompute")
        assert generation.weight_versions == [0, 0, 0, 0, 2, 2, 2]
        untouched = dict(engine.finished())[twin]
        assert [untouched] == engine.generate([PROMPT], adapter="twin", **SAMPLED)
        assert untouched.weight_versions == [0] * 7
        old, new = engine.score([PROMPT + generation.token_ids] * 2, adapter=["twin", "policy"])
    assert_versions_hold(generation, {0: old.logprobs, 2: new.logprobs})
