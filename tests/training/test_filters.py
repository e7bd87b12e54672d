"""Training under the sampler's filters, and with the entropy in the loss."""

import numpy as np
import pytest
import torch
import transformers

from samesum import InputError, NotFiniteError, Trainer
from tests.checkpoints import save_small
from tests.training.runs import assert_same_states, batch, short, states

FILTERS = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}


def entropy_weights_for(weights):
    return [np.abs(row[::-1]).astype(np.float32) for row in weights]


def test_samples_have_the_logprobs_that_they_were_drawn_with_at_every_step(small, device):
    with Trainer(**small("dense", device), tp=2) as trainer:
        for _ in range(2):
            samples = trainer.generate([[5, 9, 5]], n=3, max_tokens=4, logprobs_mode="processed_logprobs", **FILTERS)
            sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
            scores = trainer.score(sequences, entropy=True, **FILTERS)
            step = trainer.step(sequences, [[0, 0, 1, -1, 1, 1]] * 3, entropy=True, **FILTERS)
            assert [row[2:] for row in step.logprobs] == [sample.logprobs for sample in samples]
            assert step.logprobs == [score.logprobs for score in scores]
            assert step.entropies == [score.entropies for score in scores] and step.grad_norm > 0


def one_step(options, **layout):
    sequences, weights = batch(0, packs=2)
    with Trainer(**options, **layout) as trainer:
        step = trainer.step(sequences, weights, entropy_weights=entropy_weights_for(weights), **FILTERS)
        return step, states(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"backend": "jax"}, {"tp": 2, "dp": 2, "enable_sp": True, "sp_min_token_num": 1, "recompute": True}]
)
def test_jax_and_another_layout_give_the_same_weights(small, device, layout):
    options = small("dense", device)
    expected_step, expected_states = one_step(options)
    step, trained = one_step(options, **layout)
    assert step == expected_step and step.entropies[1] == []
    assert_same_states(trained, expected_states)


def test_a_function_of_the_entropies_makes_the_step_of_their_weights(small):
    sequences, weights = short(0)
    weights = [row.astype(np.float32) for row in weights]
    entropy_weights = entropy_weights_for(weights)

    def loss(index, logprobs, entropies):
        return -(logprobs @ torch.tensor(weights[index]) + entropies @ torch.tensor(entropy_weights[index]))

    def batch_loss(logprobs, entropies):
        return sum(map(loss, range(len(sequences)), logprobs, entropies))

    calls = {
        "weights": {"weights": weights, "entropy_weights": entropy_weights},
        "loss": {"loss": loss, "entropy": True},
        "batch_loss": {"batch_loss": batch_loss, "entropy": True},
        "only reported": {"weights": weights, "entropy": True},
        "no entropy": {"weights": weights},
    }
    steps = {}
    trained = {}
    for name, arguments in calls.items():
        with Trainer(**small("dense") | {"pack_tokens": 30}) as trainer:
            steps[name] = trainer.step(sequences, **arguments, temperature=0.7)
            trained[name] = states(trainer)
    for name in ("loss", "batch_loss"):
        assert steps[name].entropies == steps["weights"].entropies
        assert steps[name].loss == pytest.approx(steps["weights"].loss, rel=1e-5)
        assert_same_states(trained[name], trained["weights"])
    assert_same_states(trained["only reported"], trained["no entropy"])
    assert steps["no entropy"].entropies is None and steps["no entropy"].grad_norm != steps["weights"].grad_norm


def test_the_gradient_is_that_of_transformers_in_float64(tmp_path, borrowed_ranks):
    folder = save_small(tmp_path, num_hidden_layers=1, vocab_size=140)
    [tokens], [weights] = batch(1, (12,), 1)
    [entropy_weights] = entropy_weights_for([weights])
    with Trainer(folder, device="cpu", dtype="float32", betas=(0, 0.9), max_grad_norm=None) as trainer:
        step = trainer.step([tokens], [weights], entropy_weights=[entropy_weights], temperature=0.1, top_k=9)
        gradients = trainer.state_dict("first_moments")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    logits = model(torch.tensor([tokens[:-1]])).logits[0] / 0.1
    is_target = torch.arange(140) == torch.tensor(tokens[1:])[:, None]
    is_kept = is_target | (logits >= logits.topk(9).values[:, -1:])
    logprobs = logits.masked_fill(~is_kept, -torch.inf).log_softmax(1)[is_target]
    entropies = torch.distributions.Categorical(logits=logits).entropy()
    loss = -(logprobs @ torch.tensor(weights) + entropies @ torch.tensor(entropy_weights).double())
    loss.backward()
    assert step.loss == pytest.approx(loss.item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        assert (gradients[name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def test_bad_options_are_refused_and_change_nothing(small):
    sequences = [[1, 2, 3]]
    ones = [[1, 1]]
    with Trainer(**small("dense")) as trainer:
        for arguments, message in [
            ({"weights": ones, "top_p": 2}, "top-p is 2"),
            ({"weights": ones, "entropy": 0.01}, "entropy is 0.01"),
            ({"weights": ones, "entropy_weights": 0.01}, "entropy_weights is a float"),
            ({"weights": ones, "entropy_weights": [[1]]}, r"entropy_weights\[0\] has shape"),
            ({"loss": lambda _, logprobs: logprobs.sum(), "entropy_weights": ones}, "give entropy=True"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.step(sequences, **arguments)
        with pytest.raises(NotFiniteError, match="gradient of entropies"):
            trainer.step(sequences, loss=lambda _, logprobs, entropies: entropies.sum() * np.inf, entropy=True)
        assert trainer.steps == trainer.accumulated_calls == 0
