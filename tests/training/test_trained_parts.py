"""The PyTorch learner trains an adapter, or what is not frozen, to the reference's bits on any layout."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from samesum import LoRA, Passes
from samesum.core.adapters.adapter import LEARNED_SLOT, NO_ADAPTER
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, PassInputs, assembled, learn
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe
from samesum.core.training.trainable import Trainable
from samesum.families import MlpSpec
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.learner import ReferenceLearner
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.testing import assert_same_bits
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training import pack_pass
from samesum.torch_backend.training.learner import TorchLearner
from tests.specs import DENSE, GATED, GROUPED, SPEC

SEQUENCES = [(5, 149, 5, 7, 0, 3), (9, 8, 7, 6, 1, 2), (3, 1, 4, 1, 5, 9)]
RECIPE = Recipe(lr=0.05, weight_decay=0.1)
CACHE = CacheSize(4, 64)
# Attention and the shared expert each have 8 leaves that are not empty.
BLOCK = replace(GROUPED, mixer=replace(GROUPED.mixer, shared=MlpSpec(width=256)))
CASES = {
    "everywhere": {"lora": LoRA(r=3, alpha=5, target_modules=r".*(_proj|\.gate)", rank_pattern={"o_proj": 19})},
    "somewhere": {"lora": LoRA(r=2, target_modules=r".*layers\.1.*(v_proj|[0-2]\.up_proj|down_proj)")},
    "gated": {},
    "gated adapter": {"lora": LoRA(r=3, alpha=5)},
    "frozen": {"frozen": ["*embed_tokens*", "*k_proj*", "*experts.[0-4].gate_proj*", "*post_attention*"]},
    "one bias": {"frozen": ["*.weight", "*layers.0.*", "*[qkv]_proj.bias"]},  # which only the first rank holds
}
SP = Passes(sp_min_token_num=1)
slow = pytest.mark.slow


def model_and_trainable(case):
    blocks = (DENSE, BLOCK) if case in ("somewhere", "one bias") else (BLOCK,)
    if case.startswith("gated"):
        blocks = (GATED,)
    model = Checkpoint("small", replace(SPEC, blocks=blocks))
    return model, Trainable.of(model.spec, **CASES[case])


def train(case, runner, learner, *, recompute=False):
    """Make two steps, as B is zero in the first. Return the norms, the masters' pieces and the sampler's logprobs."""
    model, trainable = model_and_trainable(case)
    learner.load(MASTERS, trainable.with_new_adapter(model, seed=1))
    weights = [np.linspace(-1, index + 1, 5, dtype="f4") for index in range(len(SEQUENCES))]
    inputs = PassInputs(packs_of(SEQUENCES, weights, 5), recompute=recompute)
    progress = Progress()
    norms = []
    for _ in range(2):
        progress = progress.after_step(RECIPE)
        norms.append(learn(learner, inputs, RECIPE, progress))
    runner.reserve(CACHE)
    slots = (LEARNED_SLOT if trainable.adapted else NO_ADAPTER, NO_ADAPTER)
    chunks = [Chunk(0, SEQUENCES[0][:-1], SEQUENCES[0][1:], (page,), adapter=slot) for page, slot in enumerate(slots)]
    return norms, learner.pieces(MASTERS, trainable.shapes(model.spec)), runner.step(chunks).logprobs


def on_ranks(ranks, case, *, recompute=False, **options):
    model, trainable = model_and_trainable(case)
    settings = Settings(max_lora_rank=19, **{"dtype": "bfloat16"} | options)

    def job(group):
        runner = TorchRunner(model, settings, group, CACHE)
        return train(case, runner, TorchLearner(runner, settings, trainable), recompute=recompute)

    return ranks.run(job, world_size=settings.ranks, replicas=settings.dp)


def assert_same_run(case, by_rank, expected):
    model, trainable = model_and_trainable(case)
    expected_norms, expected_pieces, expected_logprobs = expected
    masters = assembled([piece for _, pieces, _ in by_rank for piece in pieces], model.spec, trainable)
    expected_masters = assembled(expected_pieces, model.spec, trainable)
    assert masters.keys() == trainable.shapes(model.spec).keys()
    for name, values in masters.items():
        assert_same_bits(values, expected_masters[name], what=name)
    for norms, _, logprobs in by_rank:
        assert norms == expected_norms and min(norms) > 0
        assert_same_bits(logprobs, expected_logprobs)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=slow if case == "everywhere" else pytest.mark.large) for case in CASES]
)
def test_the_masters_and_the_sampler_have_the_references_bits(ranks, device, arithmetic, case):
    model, trainable = model_and_trainable(case)
    settings = Settings(predicted=arithmetic, max_lora_rank=19)
    runner = ReferenceRunner(Transformer(model, dtype="bfloat16"), settings)
    expected = train(case, runner, ReferenceLearner(runner, settings, trainable))
    assert_same_run(case, on_ranks(ranks, case, device=device), expected)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("everywhere", {"tp": 2, "passes": SP}),
        pytest.param("everywhere", {"tp": 8, "max_loras": 2}, marks=slow),
        pytest.param("everywhere", {"tp": 3, "passes": replace(SP, fuse_gemm_comms=False)}, marks=slow),
        pytest.param("somewhere", {"tp": 2, "dp": 2, "recompute": True}, marks=slow),
        pytest.param("frozen", {"tp": 2, "dp": 2, "passes": SP}, marks=slow),
        pytest.param("one bias", {"tp": 2}, marks=slow),
        pytest.param("gated", {"tp": 2, "passes": SP}, marks=slow),
        pytest.param("gated", {"tp": 2, "dp": 2, "recompute": True}, marks=pytest.mark.large),
        pytest.param("gated adapter", {"tp": 3, "passes": replace(SP, fuse_gemm_comms=False)}, marks=pytest.mark.large),
        pytest.param("gated adapter", {"tp": 8, "passes": SP}, marks=pytest.mark.large),
    ],
)
def test_every_layout_has_the_bits_of_one_rank(ranks, device, case, options):
    [expected] = on_ranks(ranks, case, device=device)
    assert_same_run(case, on_ranks(ranks, case, device=device, **options), expected)


@slow
@pytest.mark.parametrize("options", [{"invariance": "batch", "tp": 3}, {"invariance": "off", "tp": 2, "passes": SP}])
def test_outside_full_mode_the_gradients_differ_only_by_rounding(ranks, device, options):
    [(expected_norms, _, _)] = on_ranks(ranks, "everywhere", device=device, dtype="float32")
    for norms, _, _ in on_ranks(ranks, "everywhere", device=device, dtype="float32", **options):
        assert norms == pytest.approx(expected_norms, rel=1e-3)


def test_the_optimiser_holds_only_the_true_ranks_and_frozen_stages_have_no_backward_pass(cpu_ranks):
    model, trainable = model_and_trainable("somewhere")

    def job(group):
        runner = TorchRunner(model, Settings(), group, CACHE)
        learner = TorchLearner(runner, Settings(), trainable)
        with mock.patch.object(pack_pass, "_run_backward", wraps=pack_pass._run_backward) as run_backward:
            learner.accumulate(PassInputs(packs_of(SEQUENCES[:1], [np.ones(5, "f4")], 5)))
        held = [sum(slot.states[MASTERS].numel() for slot in learner._slots)]
        held.append(sum(total.untyped_storage().nbytes() // 4 for total in learner._sums.by_slot.values()))
        return held, run_backward.call_count

    elements = sum(np.prod(shape) for shape in trainable.shapes(model.spec).values())
    assert cpu_ranks.run(job, world_size=1) == [([elements] * 2, 1)]  # the last block's; the head needs no autograd
