"""`forward_backward` and `optim_step`, loss functions, and what may happen between the two calls."""

import os
import signal
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from samesum import InputError, NotFiniteError, Trainer
from samesum.backends.messages import CallFunction
from samesum.engine import loaded_model
from samesum.integrations.transformers import logprobs as patched_logprobs
from samesum.integrations.transformers import patch
from samesum.torch_backend.training import gradient_sums
from tests.checkpoints import random_model
from tests.training.runs import assert_same_states, batch, states

SEQUENCES, WEIGHTS = batch(0, (20, 1, 7), packs=5)
IN_A_PACK = 3  # sequences


@pytest.fixture
def options(small, device):
    return small("dense", device) | {"pack_tokens": 27}


def packs(start, stop):
    """Return the sequences and weights of these packs."""
    rows = slice(IN_A_PACK * start, IN_A_PACK * stop)
    return SEQUENCES[rows], WEIGHTS[rows]


def as_loss(weights):
    return lambda index, logprobs: -(logprobs * torch.tensor(weights[index]).float()).sum()


def as_batch_loss(weights):
    return lambda logprobs: sum(map(as_loss(weights), range(len(weights)), logprobs))


def in_three_calls(trainer):
    """Make the step on all packs from a call with each kind of loss, and one that fails. Return logprobs and norm."""
    first = trainer.forward_backward(*packs(0, 1), temperature=0.7)
    with pytest.raises(KeyError):
        trainer.forward_backward(SEQUENCES, loss=fail_at(7, KeyError()), temperature=0.7)
    sequences, weights = packs(1, 2)
    second = trainer.forward_backward(sequences, loss=as_loss(weights), temperature=0.7)
    sequences, weights = packs(2, 5)
    third = trainer.forward_backward(sequences, batch_loss=as_batch_loss(weights), temperature=0.7)
    assert trainer.accumulated_calls == 3
    return first.logprobs + second.logprobs + third.logprobs, trainer.optim_step(lr=0.02).grad_norm


def on_ranks(trainer, work):
    return loaded_model(trainer).backend.send(CallFunction(work))


@pytest.mark.parametrize(
    ("whole", "split"),
    [
        ({}, {"tp": 2, "dp": 2, "enable_sp": True, "recompute": True}),
        ({"dp": 2, "invariance": "batch"}, {"dp": 2, "invariance": "batch"}),
        pytest.param({"tp": 3, "dp": 2}, {"backend": "jax"}, marks=pytest.mark.slow),
    ],
    ids=["full", "batch", "jax"],
)
def test_the_weights_depend_on_the_packs_and_not_on_the_calls(whole, split, options):
    with Trainer(**options | whole) as trainer:
        step = trainer.step(SEQUENCES, WEIGHTS, temperature=0.7, lr=0.02)
        expected = states(trainer)
    with Trainer(**options | split) as trainer:
        assert in_three_calls(trainer) == (step.logprobs, step.grad_norm)
        assert (trainer.steps, trainer.accumulated_calls) == (1, 0)
        assert_same_states(states(trainer), expected)


def count_forward_passes(rank_state):
    learner = rank_state.learner
    learner.counted = mock.Mock(wraps=learner._forward)
    learner._forward = learner.counted


def test_a_loss_function_costs_no_forward_pass_and_a_batch_loss_one_for_each_later_round(options):
    def forward_passes(**loss):
        on_ranks(trainer, count_forward_passes)
        trainer.forward_backward(SEQUENCES, **loss)
        return sum(on_ranks(trainer, lambda rank_state: rank_state.learner.counted.call_count))

    with Trainer(**options, dp=2) as trainer:
        trainer.step(*packs(0, 1))
        assert forward_passes(weights=WEIGHTS) == forward_passes(loss=as_loss(WEIGHTS)) == 5
        assert forward_passes(batch_loss=as_batch_loss(WEIGHTS)) == 5 + 3
        assert trainer.stats.tokens == 0  # the engine has scored nothing
        trainer.zero_grad()


def test_dpo_has_the_gradient_that_autograd_gives_on_the_patched_model(tmp_path, borrowed_ranks):
    model = random_model(pad_token_id=None)
    model.save_pretrained(tmp_path)
    sequences, _ = batch(1, (9, 6), packs=2, vocabulary=model.config.vocab_size)

    def dpo(logprobs):
        chosen, rejected = torch.stack([row.sum() for row in logprobs]).view(2, 2)
        margins = 0.1 * (chosen - rejected)
        return -torch.nn.functional.logsigmoid(margins).mean(), {"margin": margins.mean(), "pairs": 2}

    patch(model)
    loss, metrics = dpo([patched_logprobs(model, torch.tensor([tokens]))[0] for tokens in sequences])
    loss.backward()
    recipe = {"betas": (0, 0), "max_grad_norm": None, "pack_tokens": 15}  # so the first moment is the gradient
    with Trainer(tmp_path, device="cpu", dtype="float32", tp=2, **recipe) as trainer:
        step = trainer.step(sequences, batch_loss=dpo)
        grads = trainer.state_dict("first_moments")
    assert (step.loss, step.metrics) == (loss.item(), {"margin": metrics["margin"].item(), "pairs": 2})
    for name, parameter in model.named_parameters():
        assert (grads[name] - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name


def fail_at(sequence, error):
    """Return a loss over all packs that raises at this sequence."""

    def loss(index, logprobs):
        if index == sequence:
            raise error
        return logprobs.sum()

    return loss


def run_out_of_memory_in_the_second_pack(rank_state):
    learner = rank_state.learner
    calls = Counter()

    def forward(*arguments, **options):
        calls["forward"] += 1
        if calls["forward"] == 2:
            raise torch.OutOfMemoryError
        return type(learner)._forward(learner, *arguments, **options)

    if rank_state.runner.rank == 1:
        learner._forward = forward


def test_nothing_between_the_calls_changes_the_gradients(options, tmp_path):
    def press_ctrl_c(index, logprobs):
        if index == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return logprobs.sum()

    def score_too(index, logprobs):
        [score] = trainer.score([sequences[index]])
        assert score.logprobs == logprobs.tolist()
        return as_loss(weights)(index, logprobs), {"tokens": len(logprobs)} if index else {}

    with Trainer(**options) as trainer:
        expected_norm = trainer.step(SEQUENCES, WEIGHTS).grad_norm
        expected = states(trainer)
    with Trainer(**options, tp=2) as trainer:
        trainer.forward_backward(*packs(0, 1))
        trainer.zero_grad()
        with pytest.raises(InputError, match="there is no gradient to make a step from"):
            trainer.optim_step()
        trainer.forward_backward(SEQUENCES, [row * 1e30 for row in WEIGHTS])
        with pytest.raises(NotFiniteError, match="step 1 is not finite, so it was dropped"):
            trainer.optim_step()

        trainer.forward_backward(*packs(0, 2))
        trainer.generate([[1, 2]], max_tokens=3)
        with pytest.warns(match="the gradients since step 0 are not in the save"):
            trainer.save(tmp_path / "run")
        with pytest.raises(InputError, match="load_weights would make the accumulated gradients stale"):
            trainer.load_weights({"model.norm.weight": np.ones(16, "f4")})
        for loss, error, message in (
            (fail_at(7, KeyError("reward")), KeyError, "reward"),
            (press_ctrl_c, KeyboardInterrupt, None),
            (lambda index, logprobs: (logprobs * 1e38 ** (index // 7 * 2)).sum(), NotFiniteError, r"gradient\[8\]"),
            (lambda _, logprobs: (logprobs.sum(), {"all": logprobs}), InputError, "the metric 'all' of the loss"),
            (lambda *_: trainer.optim_step(), InputError, "may score and sample, but not call optim_step"),
        ):
            with pytest.raises(error, match=message):
                trainer.forward_backward(SEQUENCES, loss=loss)
        with pytest.raises(InputError, match="the batch's loss uses another tensor that requires grad"):
            trainer.forward_backward(SEQUENCES, batch_loss=lambda rows: rows[0].sum() * torch.nn.Linear(1, 1).bias)
        on_ranks(trainer, run_out_of_memory_in_the_second_pack)
        with pytest.raises(InputError, match="too little memory on rank 1"):
            trainer.forward_backward(SEQUENCES, WEIGHTS)

        sequences, weights = packs(2, 5)
        request = trainer.submit([1, 2])
        assert trainer.forward_backward(sequences, loss=score_too).metrics == {"tokens": 3 * 25 - 19}
        with pytest.raises(InputError, match="1 requests are unfinished"):
            trainer.optim_step()
        trainer.abort(request)
        assert trainer.optim_step().grad_norm == expected_norm
        assert_same_states(states(trainer), expected)
    assert Trainer.resume(tmp_path / "run").steps == 0


def treat_the_sums_as_large(rank_state):
    with mock.patch.object(gradient_sums, "MOST_BYTES_KEPT_TWICE", 0):
        rank_state.learner._sums = gradient_sums.GradientSums(1)


def test_gradients_that_are_gone_are_never_used_in_part(options):
    def assert_refused_until_zero_grad():
        for call in (trainer.optim_step, lambda: trainer.forward_backward(*packs(0, 1))):
            with pytest.raises(InputError, match="the gradients since the last step were lost"):
                call()
        trainer.zero_grad()

    with Trainer(**options) as trainer:
        trainer.forward_backward(*packs(0, 1))
        with pytest.warns(match="the gradients since step 0 were lost in close"):
            trainer.close()
        trainer.score([[1, 2]])
        assert_refused_until_zero_grad()

        expected_norm = trainer.step(*packs(0, 1), lr=0).grad_norm
        on_ranks(trainer, treat_the_sums_as_large)
        trainer.forward_backward(*packs(0, 1))
        with pytest.raises(KeyError):  # before the call's first backward pass
            trainer.forward_backward(SEQUENCES, loss=fail_at(2, KeyError()))
        assert trainer.optim_step(lr=0).grad_norm == expected_norm

        trainer.forward_backward(*packs(0, 1))
        with pytest.raises(KeyError, match="The gradients of the earlier calls since the last step are gone"):
            trainer.forward_backward(SEQUENCES, loss=fail_at(3, KeyError()))
        assert_refused_until_zero_grad()
        assert trainer.step(*packs(0, 1)).grad_norm == expected_norm
