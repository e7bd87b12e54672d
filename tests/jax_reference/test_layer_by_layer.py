"""A model whose weights do not fit in memory is read one layer at a time."""

import weakref

import pytest

from samesum import Engine, InputError, Trainer
from samesum.backends import on_jax
from samesum.jax_reference.model import layer_by_layer
from samesum.jax_reference.model.modules.block import Block

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [2, 7, 1, 8]]


@pytest.mark.filterwarnings("ignore:too little memory")
@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("tiny", None),
        pytest.param("tiny", "fp8-block", marks=pytest.mark.large),
        pytest.param("tiny-moe", None, marks=pytest.mark.large),
        pytest.param("tiny-hybrid", None, marks=pytest.mark.large),
    ],
)
def test_scores_keep_their_bits_and_no_two_layers_are_held_at_once(model, quantization, monkeypatch):
    with Engine(model, backend="jax", quantization=quantization) as engine:
        expected = [score.logprobs for score in engine.score(PROMPTS)]
    blocks = []

    def read_block(*arguments):
        assert all(earlier() is None for earlier in blocks)
        block = Block(*arguments)
        blocks.append(weakref.ref(block))
        return block

    monkeypatch.setattr(layer_by_layer, "Block", read_block)
    monkeypatch.setattr(on_jax, "MOST_MEMORY_FOR_WEIGHTS", 0)
    monkeypatch.setattr(on_jax, "TOKENS_LAYER_BY_LAYER", 8)
    with Engine(model, backend="jax", quantization=quantization) as engine:
        assert [score.logprobs for score in engine.score(PROMPTS)] == expected
    assert len(blocks) >= 4  # of two steps


@pytest.mark.filterwarnings("ignore:too little memory")
def test_training_is_refused(monkeypatch):
    monkeypatch.setattr(on_jax, "MOST_MEMORY_FOR_WEIGHTS", 0)
    with pytest.raises(InputError, match="too little memory to train"), Trainer("tiny", backend="jax") as trainer:
        trainer.step(PROMPTS, weights=[[1.0] * (len(prompt) - 1) for prompt in PROMPTS])
