"""The reference's learner with an adapter, with frozen weights, and with shared prefixes."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from samesum import LoRA
from samesum.core.adapters.adapter import LEARNED_SLOT
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.filters import Filters
from samesum.core.training.learner import Distribution, PassInputs
from samesum.core.training.packs import pack_of
from samesum.core.training.prefix_tree import PrefixTree
from samesum.core.training.trainable import Trainable
from samesum.jax_reference import Transformer
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model.attention import Rules
from samesum.jax_reference.model.gradients.attention import attention_backward, tree_attention_backward
from samesum.testing import assert_same_bits
from tests.jax_reference.learners import (
    INPUTS,
    TOKENS,
    float64_gradients,
    gradients_of_a_step,
    learner_of,
    with_adapter,
)
from tests.specs import DENSE, GROUPED, SPEC, WINDOWED
from tests.training.runs import groups
from tests.values import gaussian

pytestmark = pytest.mark.slow


def test_an_adapters_gradients_are_those_of_float64_and_the_sampler_runs_what_it_learned():
    spec = replace(SPEC, blocks=(GROUPED,) * 2)
    checkpoint = Checkpoint("small", spec)
    # One scan has to take layers and experts whose ranks differ, and some that have no term.
    lora = LoRA(
        r=3,
        alpha=5,
        target_modules=r"(?!.*(0\.self_attn\.k_proj|experts\.2\.up_proj)).*",
        rank_pattern={r"1\.self_attn\.v_proj": 19, r"experts\.1\.down_proj": 17},
    )
    trainable = Trainable.of(spec, lora=lora)
    adapter = dummy_adapter(spec, trainable.adapted, seed=1)
    runner, learner = learner_of(with_adapter(checkpoint, adapter), trainable, "float32")
    _, grads = gradients_of_a_step(learner, spec, trainable)

    merged = Transformer(checkpoint, dtype="float32")
    weights = {name: np.asarray(weight) for name, weight in merged.state_dict().items()}
    merged.load_weights(
        {f"{name}.weight": weights[f"{name}.weight"] + s * b @ a for name, (a, b, s) in adapter.items()}
    )
    true = float64_gradients(merged)
    assert sum(true[f"{name}.weight"].any() for name in adapter if ".experts." in name) >= 18
    for name, (a, b, scale) in adapter.items():
        grad_merged = scale * true[f"{name}.weight"]
        for matrix, expected in ((LORA_A, b.T @ grad_merged), (LORA_B, grad_merged @ a.T)):
            assert np.linalg.norm(grads[name + matrix] - expected) <= 2e-5 * np.linalg.norm(expected), name + matrix

    for name, weight in runner.model.state_dict().items():
        assert_same_bits(weight, weights[name], what=name)
    sampled = runner.step([Chunk(0, TOKENS[:-1], TOKENS[1:], (), adapter=LEARNED_SLOT)]).logprobs
    assert_same_bits(learner.accumulate(INPUTS)[0].logprobs, sampled)


def test_frozen_weights_stay_and_do_not_count_in_the_norm():
    spec = replace(SPEC, blocks=(DENSE,))
    checkpoint = Checkpoint("small", spec)
    trainable = Trainable.of(spec, frozen=["*embed_tokens*", "*k_proj.weight", "*input_layernorm*"])
    runner, learner = learner_of(checkpoint, trainable, "bfloat16")
    before = {name: np.asarray(weight) for name, weight in runner.model.state_dict().items()}
    norm, grads = gradients_of_a_step(learner, spec, trainable)

    assert norm == pytest.approx(np.linalg.norm(np.concatenate([grad.ravel() for grad in grads.values()])))
    after = runner.model.state_dict()
    assert {name for name in after if np.array_equal(after[name], before[name])} == {
        *trainable.frozen,
        "lm_head.weight",
    }


def test_a_trees_gradients_are_those_of_its_sequences_in_float64():
    windowed = replace(WINDOWED, attention=replace(WINDOWED.attention, window=70))
    spec = replace(SPEC, blocks=(windowed,), context=256, logit_cap=2.0)
    checkpoint = Checkpoint("small", spec)
    trainable = Trainable.of(spec)
    sequences, weights = groups(0, packs=1)
    _, learner = learner_of(checkpoint, trainable, "float32")
    _, grads = gradients_of_a_step(
        learner, spec, trainable, PassInputs([pack_of(sequences, weights, share_prefixes=True)])
    )

    # Tokens with no weight bring all sequences to one length, for which JAX compiles once.
    longest = max(map(len, sequences))
    model = Transformer(checkpoint, dtype="float32")
    by_sequence = [
        float64_gradients(model, np.pad(tokens, (0, longest - len(tokens))), np.pad(row, (0, longest - len(tokens))))
        for tokens, row in zip(sequences, weights, strict=True)
    ]
    for name, grad in grads.items():
        expected = sum(true[name] for true in by_sequence)
        assert np.linalg.norm(grad - expected) <= 5e-5 * np.linalg.norm(expected), name


def test_a_tree_has_the_outputs_of_its_sequences_on_tensor_cores():
    spec = replace(SPEC, blocks=(DENSE,), context=256)
    sequences, weights = groups(0, packs=1)
    packs = [pack_of(sequences, weights, share_prefixes=share_prefixes) for share_prefixes in (True, False)]
    _, learner = learner_of(Checkpoint("small", spec), Trainable.of(spec), "bfloat16", "hopper")
    distribution = Distribution(0.7, Filters(top_k=20, repetition_penalty=1.3), entropy=True)
    shared, unshared = learner.forward(PassInputs(packs, distribution)).values()
    assert_same_bits(packs[0].by_token(shared.logprobs), unshared.logprobs)
    assert_same_bits(packs[0].by_token(shared.entropies), unshared.entropies)


def test_a_branch_continues_each_heads_chains_on_tensor_cores_with_a_new_group():
    """Where only the second branch's path has a gradient, the chains are those of that path as one sequence."""
    tree = PrefixTree(lengths=(71, 40), starts=(0, 64))
    path = tree.paths()[1]
    rules = Rules.of("bfloat16", "hopper", version=2)
    shapes = [(111, heads, 8) for heads in (3, 3, 1, 1)]
    grad, q, k, v = (gaussian(shape, "bfloat16", seed=seed).astype(np.float64) for seed, shape in enumerate(shapes))
    grad[64:71] = 0
    with float64_on_cpu():
        tree_grads = jax.jit(partial(tree_attention_backward, tree=tree, scale=0.5, rules=rules))(grad, q, k, v)
        path_grads = jax.jit(partial(attention_backward, scale=0.5, rules=rules))(grad[path], q[path], k[path], v[path])
    for tree_grad, path_grad in zip(tree_grads, path_grads, strict=True):
        assert_same_bits(np.asarray(tree_grad, np.float32)[path], np.asarray(path_grad, np.float32))
