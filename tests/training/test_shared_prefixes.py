"""Training with `share_prefixes` computes a shared prompt once, and keeps every promise."""

import json

import pytest
import torch

from samesum import InputError, LoRA, Trainer
from samesum.core.training import saved
from tests.training.runs import assert_same_states, groups, states

PACK_TOKENS = 240
PACK_ROWS = 132 + 3 + 68 + 4
FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
SP = {"enable_sp": True, "fuse_gemm_comms": False}


@pytest.fixture
def sharing(small):
    """The options of a trainer that shares prefixes."""
    return lambda *model: small(*model) | {"pack_tokens": PACK_TOKENS, "share_prefixes": True}


def two_steps(options, **keywords):
    with Trainer(**options) as trainer:
        steps = []
        for seed in range(2):
            sequences, weights = groups(seed)
            entropy_weights = [row / 3 for row in weights] if keywords else None
            steps.append(trainer.step(sequences, weights, entropy_weights=entropy_weights, **keywords))
        return steps, states(trainer)


@pytest.mark.parametrize(
    ("name", "lora", "keywords", "layouts"),
    [
        pytest.param("dense", None, {}, [{}, {"tp": 4, "dp": 2, "recompute": True, **SP}], marks=pytest.mark.large),
        pytest.param("others", LoRA(r=3), FILTERED, [{"tp": 3}], marks=pytest.mark.slow),
        pytest.param("positions", LoRA(r=3), {}, [{"tp": 2, "recompute": True, **SP}], marks=pytest.mark.large),
    ],
    ids=["dense", "window-experts-lora-filters", "positions"],
)
def test_every_layout_ends_in_the_bits_that_jax_predicts(name, lora, keywords, layouts, sharing, device):
    options = sharing(name, device) | {"lora": lora}
    expected_steps, expected_states = two_steps(options | {"backend": "jax"}, **keywords)
    assert [step.computed_tokens for step in expected_steps] == [2 * PACK_ROWS] * 2
    for layout in layouts:
        steps, layout_states = two_steps(options | layout, **keywords)
        assert_same_states(layout_states, expected_states)
        assert steps == expected_steps, layout


def test_sharing_keeps_the_outputs_bits_and_the_gradient_within_rounding(sharing):
    options = sharing("others") | {"dtype": "float32", "max_grad_norm": None}
    sequences, weights = groups(0, packs=1)
    steps = []
    moments = []
    for share_prefixes in (True, False):
        with Trainer(**options | {"share_prefixes": share_prefixes}) as trainer:
            steps.append(trainer.step(sequences, weights, entropy_weights=weights, **FILTERED))
            moments.append(torch.cat([x.ravel() for x in trainer.state_dict("first_moments").values()]))
    shared, unshared = steps
    assert (shared.logprobs, shared.entropies, shared.loss) == (unshared.logprobs, unshared.entropies, unshared.loss)
    assert shared.computed_tokens == PACK_ROWS
    assert unshared.computed_tokens == sum(len(tokens) - 1 for tokens in sequences)
    assert 0 < torch.dist(*moments) < 1e-5 * moments[0].norm()


def test_loss_functions_and_separate_calls_give_the_weights_of_one_step(sharing):
    sequences, weights = groups(0)
    half = len(sequences) // 2

    def loss(index, logprobs):
        return -(logprobs * torch.tensor(weights[index]).float()).sum()

    def batch_loss(all_logprobs):
        return sum(loss(index, logprobs) for index, logprobs in enumerate(all_logprobs))

    with Trainer(**sharing("dense")) as trainer:
        trainer.forward_backward(sequences[:half], weights[:half])
        trainer.forward_backward(sequences[half:], weights[half:])
        trainer.optim_step()
        expected = states(trainer)
    for function in ({"loss": loss}, {"batch_loss": batch_loss}):
        with Trainer(**sharing("dense")) as trainer:
            assert trainer.step(sequences, **function).computed_tokens == 2 * PACK_ROWS
            assert_same_states(states(trainer), expected)


def test_a_resumed_run_goes_on_sharing_and_an_older_release_refuses_it(sharing, tmp_path, monkeypatch):
    with Trainer(**sharing("dense")) as trainer:
        trainer.save(tmp_path / "run")
        step = trainer.step(*groups(0, packs=1))
        expected = states(trainer)
    with Trainer.resume(tmp_path / "run", device="cpu") as trainer:
        assert trainer.step(*groups(0, packs=1)) == step
        assert_same_states(states(trainer), expected)
    monkeypatch.setattr(saved, "FORMAT", 2)
    with pytest.raises(InputError, match="has format 3"):
        Trainer.resume(tmp_path / "run")


def test_a_run_that_does_not_share_is_saved_as_older_releases_read_it(small, tmp_path):
    with Trainer(**small("dense")) as trainer:
        trainer.save(tmp_path / "run")
    manifest = json.loads((tmp_path / "run" / "training.json").read_text())
    assert manifest["format"] == 1
    assert "share_prefixes" not in manifest["recipe"]


def test_share_prefixes_must_be_true_or_false():
    with pytest.raises(InputError, match="share_prefixes is 'no'; use True or False"):
        Trainer(share_prefixes="no")
