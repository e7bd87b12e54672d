import gc
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from samesum import Engine, InputError, NotFiniteError, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.model.tensors import EMBEDDING
from samesum.core.scheduling.steps import CacheSize
from samesum.core.training.packs import packs_of
from samesum.engine import loaded_model
from samesum.torch_backend.runtime.cache import SPARE_SHARE
from tests.checkpoints import EXPERTS, GEMMA, random_model
from tests.training.runs import assert_same_states, batch, short, states

SP, ASYNC = {"enable_sp": True, "fuse_gemm_comms": False}, {"fuse_gemm_comms": True}
LAYOUTS = {
    "dense": [
        {},
        {"tp": 2, "dp": 3, "recompute": True},
        {"tp": 3, **SP},
        {"tp": 4, "dp": 2, **ASYNC},
        {"tp": 8, "recompute": True, **ASYNC},
    ],
    "experts": [{"dp": 2}, {"tp": 3, "recompute": True}, {"tp": 8, **ASYNC}],
    "others": [{"tp": 2, "dp": 2, "recompute": True, **SP}],
}


def run(options, steps=2):
    with Trainer(**options) as trainer:
        made = [trainer.step(*batch(seed), temperature=0.7, lr=0.01 * (seed + 1)) for seed in range(steps)]
        return made, trainer.generate([[3, 4, 5]], max_tokens=2), states(trainer)


@pytest.mark.parametrize("name", ["dense", *(pytest.param(x, marks=pytest.mark.slow) for x in ("experts", "others"))])
def test_every_layout_ends_in_the_bits_that_jax_predicts(name, small, device):
    options = small(name, device)
    *expected, expected_states = run(options | {"backend": "jax"})
    assert expected[0][0].grad_norm > 1  # so it is clipped
    for layout in LAYOUTS[name]:
        *found, found_states = run(options | layout)
        assert_same_states(found_states, expected_states)
        assert found == expected, layout


def test_the_sampler_has_the_trainers_logprobs_after_each_step(small, device):
    with Trainer(**small("dense", device), tp=2, dp=2) as trainer:
        prompts, seen, captures = [list(range(70)), [9, 8]], [], []
        for _ in range(3):
            options = {"n": 2, "max_tokens": 3, "temperature": 0.8, "logprobs_mode": "processed_logprobs"}
            samples = trainer.generate(prompts, **options)
            captures.append(trainer.stats.captures)
            sequences = [x.prompt_token_ids + x.token_ids for x in samples]
            step = trainer.step(sequences, [np.ones(len(x) - 1) for x in sequences], temperature=0.8)
            assert [x[-3:] for x in step.logprobs] == [x.logprobs for x in samples]
            assert step.loss == pytest.approx(-sum(map(sum, step.logprobs)), rel=1e-12)
            seen.append(step.logprobs[0][0])
        assert len(set(seen)) == trainer.steps == 3 and len(set(captures)) == 1


@pytest.mark.gpu
def test_the_cache_gives_way_and_no_graph_is_captured_again(small):
    def work(share, rank_state):
        """On a GPU with nothing else to spare, training needs this share of the cache's memory."""
        held = (cache := rank_state.runner.cache).mapped_bytes
        with mock.patch.multiple(torch.cuda, mem_get_info=lambda: (0, 0), memory_reserved=torch.cuda.memory_allocated):
            cache.make_room(int(SPARE_SHARE * share * held))
        return cache.size.pages, round(cache.mapped_bytes / held, 1)

    with Trainer(**small("dense", "cuda"), tp=2) as trainer:
        before, captures = trainer.generate([[1, 2, 3]] * 2), trainer.stats.captures
        for share, expected in ((0.49, (32768, 0.5)), (0.49, (32768, 0.5)), (2, (0, 0))):
            (backend := loaded_model(trainer).backend).start_afresh()
            assert backend.send(CallFunction(partial(work, share)), CacheSize(65536, 64)) == [expected] * 2
            assert trainer.generate([[1, 2, 3]] * 2) == before and trainer.stats.captures == captures > 0


def test_a_loss_function_gives_the_weights(small):
    (sequences, weights), options = short(0), small("dense")
    with Trainer(**options) as trainer, Trainer(**options) as other:
        with torch.inference_mode():
            step = trainer.step(
                sequences, loss=lambda i, x: -(x * torch.tensor(weights[i]).float()).sum(), temperature=2
            )
        expected = other.step(sequences, weights, temperature=2)
        assert (step.logprobs, step.grad_norm) == (expected.logprobs, expected.grad_norm)
        assert step.loss == pytest.approx(expected.loss, rel=1e-5)
        assert_same_states(states(trainer), states(other))


def test_packs_decide_the_bits_and_an_ordinary_all_reduce_lets_the_dp_size_change_them(small):
    def masters(**options):
        with Trainer(**small("dense") | {"pack_tokens": 27} | options) as trainer:
            trainer.step(*short(0))
            return trainer.state_dict("first_moments")[EMBEDDING]

    usual = masters()
    for a, b in ((usual, masters(pack_tokens=54)), (masters(invariance="batch"), masters(invariance="batch", dp=2))):
        assert not torch.equal(a, b)
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-8)
    assert (masters(invariance="off", tp=2, dp=2, enable_sp=True) - usual).norm() < 0.05 * usual.norm()


def test_sequences_go_into_packs_in_their_order():
    sequences = [[0] * n for n in (3, 2, 1, 9, 1, 2, 2, 2)]
    packs = packs_of(sequences, [np.ones(len(x) - 1, "f4") for x in sequences], 5)
    assert [pack.lengths for pack in packs] == [(2, 1), (8,), (1, 1), (1,)]


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen2", "tie_word_embeddings": True},
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (EXPERTS, GEMMA, {"model_type": "granitemoe", "attention_bias": True, "residual_multiplier": 0.6})
        ),
    ],
    ids=lambda fields: fields["model_type"],
)
def test_transformers_with_torchs_adamw_follows_closely(fields, tmp_path, borrowed_ranks):
    (model := random_model(**{"head_dim": 8, "pad_token_id": None} | fields)).save_pretrained(tmp_path)
    first = {name: x.clone() for name, x in model.state_dict().items()}
    groups = [
        {"params": [x for x in model.parameters() if (x.dim() > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    recipe = {"lr": 3e-3, "betas": (0.8, 0.9), "eps": 1e-4}
    optimizer = torch.optim.AdamW(groups, **recipe)
    with Trainer(tmp_path, device="cpu", tp=2, weight_decay=0.5, pack_tokens=30, **recipe) as trainer:
        for sequences, weights in map(short, range(3)):
            step, loss = trainer.step(sequences, weights), 0
            for tokens, own in zip(sequences, weights, strict=True):
                logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(len(own)), tokens[1:]]
                loss = loss - logprobs @ torch.tensor(own).float()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        trainer.save(tmp_path / "run")
    for name, x in type(model).from_pretrained(tmp_path / "run").state_dict().items():
        theirs = model.state_dict()[name]
        assert (x - theirs).norm() <= 2e-3 * (theirs - first[name]).norm() + 1e-6, name


def test_new_weights_become_the_masters_and_keep_the_moments(small):
    with Trainer(**(options := small("dense")), tp=2, dp=2) as trainer:
        trainer.load_weights({"model.norm.weight": torch.full([16], 2.0)})
        trainer.step(*short(0))
        before, table = states(trainer), torch.randn(150, 16)
        trainer.load_weights({EMBEDDING: table})
        changed = {
            (part, name): x
            for name in (EMBEDDING, "lm_head.weight")
            for part, x in (("masters", table), ("weights", table.bfloat16()))
        }
        assert_same_states(states(trainer), before | changed)
        assert 1.9 < before["masters", "model.norm.weight"].min() < 2
        with Engine(options["model"], load_format="dummy", device="cpu") as engine:
            engine.load_weights(trainer.state_dict())
            assert engine.score(short(1)[0]) == trainer.score(short(1)[0])


def test_a_step_that_is_refused_changes_nothing(small):
    sequences, weights = short(0)
    totals = []

    def like_dpo(index, logprobs):
        totals.append(logprobs.sum())
        return (totals[0] - totals[1]).sigmoid().log() if index else 0 * totals[0]

    with Trainer(**small("dense"), dp=2) as trainer:
        trainer.step(sequences, weights)
        before = states(trainer)
        for arguments, keywords, message in (
            ((sequences,), {}, "either weights, or a function"),
            ((sequences, weights[1:]), {}, "6 sequences, and weights for 5"),
            (
                ([[1, 2, 3]], [[1, 1, 1]]),
                {},
                r"weights\[0\] has shape \[3\]; give one for each token after the first: 2",
            ),
            (([[1, 2]], [["1"]]), {}, "a list of numbers"),
            (([[1, 150]], [[1]]), {}, "token 150 is out of range"),
            (([1, 2], [1]), {}, r"token_ids\[0\] must be a list"),
            (([[1]], [[]]), {}, "nothing to learn"),
            (([[1, 2]], [[1]]), {"lr": -1}, "lr is -1"),
            (([[1, 2]], [[1]]), {"temperature": 0}, "temperature"),
            (([[1, 2]],), {"loss": lambda _, x: x.sum().item()}, "compute one number from the logprobs"),
            (([[1, 2], [1, 3]],), {"loss": like_dpo}, "sequence 1 uses another tensor that requires grad"),
            (([[1, 2]],), {"loss": lambda _, x: x.sum() * torch.nn.Linear(1, 1).bias}, "uses another tensor"),
        ):
            with pytest.raises(InputError, match=message):
                trainer.step(*arguments, **keywords)
        for refused, message in (
            (lambda: trainer.step(sequences, [x * 1e30 for x in weights]), "the gradient of step 2 is not finite"),
            (lambda: trainer.step([[1, 2]], [[1e39]]), r"weights\[0\] has a number"),
            (lambda: trainer.step([[1, 2]], loss=lambda _, x: x.sqrt().sum()), r"the loss's gradient\[0\] has"),
            (lambda: trainer.load_weights({"model.norm.weight": torch.full([16], torch.nan)}), "no weight was loaded"),
        ):
            with pytest.raises(NotFiniteError, match=message):
                refused()
        id = trainer.submit([1, 2])
        with pytest.raises(InputError, match="1 requests are unfinished"):
            trainer.step(sequences, weights)
        trainer.abort(id)
        assert_same_states(states(trainer), before)
        assert trainer.steps == 1 and trainer.step(sequences, weights).grad_norm < 1e6


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_trained_weights_that_are_gone_are_never_replaced_by_the_first_ones(backend, small):
    with Trainer(**small("dense"), backend=backend) as trainer:
        trainer.load_weights({"model.norm.weight": np.ones(16, "f4")})
    with pytest.raises(InputError, match=r"ended with its ranks; use Trainer\.resume"):
        trainer.score([[1, 2]])


def test_memory_does_not_grow_with_packs_or_steps(small):
    def tensors(_):
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)

    with Trainer(**small("dense") | {"pack_tokens": 27}) as trainer:
        backend, held = loaded_model(trainer).backend, []
        for packs in (1, 1, 9, 1):
            trainer.step(*batch(0, (20, 7), packs))
            held += backend.send(CallFunction(tensors))
        assert len(set(held)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8-tensor"}, "training in fp8-tensor"),
        ({"dtype": "half"}, "training in float16"),
        ({"order": "rank"}, "drop --order"),
        ({"enable_lora": True}, "give lora=samesum.LoRA"),
        ({"backend": "transformers"}, "backend 'transformers' is not supported"),
        ({"backend": "jax", "invariance": "batch"}, "full mode only"),
        ({"model": "llama-3.3-70b"}, "training needs 1182.7 GiB"),
        ({"betas": (0.9, 1)}, "a beta is 1"),
        ({"learning_rate": 1}, r"^Trainer has no option learning_rate; did you mean lr\?"),
        ({"epochs": 1}, r"^Trainer has no option epochs; `help\(samesum.Trainer\)` lists them"),
        ({"eps": 0}, "eps is 0"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"pack_tokens": 0}, "pack_tokens is 0"),
    ],
)
def test_what_it_cannot_train_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(**options, device="cpu")
