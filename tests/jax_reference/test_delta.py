"""The gated delta layer in the reference: its steps, its states and its gradients."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from samesum import LoRA
from samesum.core.adapters.adapter import LEARNED_SLOT
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.numerics.compare import compare_bits
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import Chunk, StateSlots
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import PassInputs
from samesum.core.training.packs import pack_of
from samesum.core.training.prefix_tree import PrefixTree
from samesum.core.training.trainable import Trainable
from samesum.experiments.tools.record_hardware import digest
from samesum.jax_reference import Transformer
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.jax_reference.model import delta
from samesum.jax_reference.model.float64 import float64_scores
from samesum.jax_reference.model.float64_delta import plain_convolution, plain_rule
from samesum.jax_reference.model.functions import softplus
from samesum.jax_reference.model.gradients import delta as gradients
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.jax_reference.staging import Program
from samesum.testing import assert_same_bits
from tests.jax_reference.learners import float64_gradients, gradients_of_a_step, learner_of, with_adapter
from tests.specs import DELTA, SPEC
from tests.values import gaussian

TOKENS = tuple((37 * i + 5) % 150 for i in range(13))
ONE_LAYER = replace(SPEC, blocks=(DELTA,), context=256)
INTERLEAVED = replace(DELTA, attention=replace(DELTA.attention, interleaved=True))


def model_of(dtype="bfloat16", **changes):
    return Transformer(Checkpoint("small", replace(ONE_LAYER, **changes)), dtype=dtype)


def chunk_of(start, stop, *slots, adapter=0):
    """Return the chunk that scores some of the tokens, with these fields of its `StateSlots`."""
    return Chunk(start, TOKENS[start:stop], TOKENS[start + 1 : stop + 1], (), adapter=adapter, state=StateSlots(*slots))


def hidden_of(runner, *chunks):
    return runner.step(chunks, keep_hidden=True).hidden


def test_softplus_keeps_its_relative_error_where_it_is_small():
    x = np.linspace(-30, 30, 4001).astype(np.float32).astype(np.float64)
    with float64_on_cpu():
        errors = np.abs(np.asarray(jax.jit(softplus)(x)) / np.logaddexp(x, 0) - 1)
    assert (errors < 2.0**-22 * (1 + np.abs(x) / 2)).all()


def test_a_dot_deals_runs_of_four_to_eight_chains_that_meet_as_neighbours():
    """A 1 that meets 2^24 alone is lost, and two that meet each other first are not."""
    places_of_ones = {(1, 2): 0, (1, 32): 0, (4, 5): 2, (4, 36): 2, (4, 8): 0, (8, 12): 2, (8, 16): 0, (16, 28): 2}
    matrix = np.zeros((1, len(places_of_ones), 40))
    matrix[..., 0] = 2.0**24
    for row, places in enumerate(places_of_ones):
        matrix[0, row, list(places)] = 1
    with float64_on_cpu():
        sums = np.asarray(jax.jit(delta.dot)(matrix, np.ones((1, 40))))
    assert (sums[0] - 2.0**24).tolist() == list(places_of_ones.values())


def test_a_state_that_gets_no_new_values_decays_through_the_subnormals():
    count = 320
    decay = np.float32(0.7)
    state = gaussian((1, 8, 8), "float32")
    q = np.tile(np.eye(8)[0], (count, 1, 1))
    tokens = delta.RuleInputs(q, 0 * q, 0 * q, np.ones((count, 1)), np.full((count, 1), np.float64(decay)))
    with float64_on_cpu():
        last_state, out = delta.take_tokens(state.astype(np.float64), tokens, 0, count, 0 * q)

    expected = []
    for _ in range(count):
        state = decay * state
        expected.append(state[:, 0])
    assert (np.abs(state) == np.finfo(np.float32).smallest_subnormal).all()
    assert_same_bits(np.asarray(out).astype(np.float32), np.stack(expected))
    assert_same_bits(np.asarray(last_state).astype(np.float32), state)


@pytest.mark.parametrize(
    ("changes", "arithmetic"),
    [
        ({}, "exact"),
        pytest.param({"blocks": (INTERLEAVED,), "quantization": "fp8-token"}, "hopper", marks=pytest.mark.slow),
    ],
    ids=["exact", "hopper in FP8"],
)
def test_no_cut_batch_snapshot_or_tp_size_changes_a_bit(changes, arithmetic):
    model = model_of(**changes)
    whole = hidden_of(ReferenceRunner(model, Settings(predicted=arithmetic)), chunk_of(0, 12))
    true, _ = float64_scores(model, [TOKENS])
    assert np.linalg.norm(whole - true) < (0.1 if changes else 0.02) * np.linalg.norm(true)

    runner = ReferenceRunner(model, Settings(predicted=arithmetic, tp=3))
    decoded = [hidden_of(runner, chunk_of(row, row + 1, 0 if row else -1, 0)) for row in range(12)]
    assert_same_bits(np.concatenate(decoded), whole)

    # Slot 0 is used again. One snapshot lies inside the convolution's reach of the start, and one at a chunk's end.
    first = hidden_of(runner, chunk_of(0, 7, -1, 0, 1, 2), chunk_of(0, 9, -1, 2, 3, 9))
    assert_same_bits(first, np.concatenate([whole[:7], whole[:9]]))
    second = hidden_of(runner, chunk_of(7, 12, 0, 0), chunk_of(2, 6, 1, 4), chunk_of(2, 5, 1), chunk_of(9, 12, 3))
    assert_same_bits(second, np.concatenate([whole[7:], whole[2:6], whole[2:5], whole[9:]]))
    assert compare_bits(hidden_of(runner, chunk_of(2, 12, 3)), whole[2:]).differing


def test_scheduled_requests_start_from_snapshots_and_keep_their_bits():
    model = model_of()
    trunk = (TOKENS * 6)[:66]
    requests = [Request((*trunk, last), max_tokens=3) for last in range(3)]
    results = {}
    row_counts = {}
    for is_shared in (True, False):
        settings = Settings(predicted="exact", max_num_batched_tokens=16, enable_prefix_caching=is_shared)
        runner = ReferenceRunner(model, settings)
        with mock.patch.object(runner, "step", wraps=runner.step) as step:
            results[is_shared] = np.stack([result.logprobs for result in serve(runner, requests, settings)])
        row_counts[is_shared] = sum(len(chunk.tokens) for call in step.call_args_list for chunk in call.args[0])
    assert row_counts[False] - row_counts[True] == 2 * 64
    assert_same_bits(results[True], results[False])


def test_the_bits_are_pinned():
    assert digest(model_of()(TOKENS, arithmetic="exact")) == "cfdef39f72736c899561820b"


@pytest.mark.slow
def test_the_steps_gradients_over_a_tree_are_those_of_float64():
    """The tree forks twice after two blocks and once after one. A branch is shorter than the taps, and one a root."""
    tree = PrefixTree(lengths=(130, 5, 2, 70, 9), starts=(0, 128, 128, 64, 0))
    count = sum(tree.lengths)
    shapes = [
        (count, 2, 40),
        (count, 2, 40),
        (count, 24),
        (24, TAPS),
        (count, 2),
        (count, 2),
        (2,),
        (2,),
        (count, 2, 12),
    ]
    *inputs, grad = (gaussian(shape, "float32", seed=seed).astype(np.float64) for seed, shape in enumerate(shapes))

    def ours(q, k, x, taps, b, a, a_log, dt_bias):
        v = delta.convolution(delta.tree_windows(x, tree, TAPS), taps, "float32").reshape(grad.shape)
        tokens = delta.rule_inputs(q, k, v, b, a, a_log, dt_bias)
        rule = gradients.rule(jnp.asarray(grad), tokens, delta.tree_rule(tokens, tree).delta, tree)
        return (
            gradients.unit_length(rule.q * 40**-0.5, q, "float32"),
            gradients.unit_length(rule.k, k, "float32"),
            *gradients.convolution(rule.v.reshape(x.shape), x, taps, tree, "float32"),
            rule.b,
            *gradients.log_decay(rule.log_decay, a, a_log, dt_bias, "float32"),
        )

    # In float64 the paths lie one after the other, and only a branch's own rows count.
    rows = np.concatenate(tree.paths())
    positions = np.concatenate([np.arange(stop) for stop in tree.stops])
    is_in_branch = positions >= np.repeat(tree.starts, tree.stops)

    def loss(q, k, x, taps, b, a, a_log, dt_bias):
        v = jax.nn.silu(plain_convolution(x[rows], taps, positions)).reshape(-1, 2, 12)
        decay = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a[rows] + dt_bias))
        return (plain_rule(q[rows], k[rows], v, jax.nn.sigmoid(b[rows]), decay, positions)[is_in_branch] * grad).sum()

    with float64_on_cpu():
        true_gradients = jax.grad(loss, argnums=range(len(inputs)))
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        true = Program("float64's gradients", true_gradients, types)(*inputs)
        for index, (computed, expected) in enumerate(zip(jax.jit(ours)(*inputs), true, strict=True)):
            bound = 2e-5 if index < 5 else 5e-4  # the last three come from the decay's running sum
            assert np.linalg.norm(computed - expected) < bound * np.linalg.norm(expected), index


def test_the_gradient_of_a_decay_starts_afresh_where_a_head_forgets_all():
    q, k, v, grad = (gaussian((6, 1, 8), "float32", seed=seed).astype(np.float64) for seed in range(4))
    decay = np.array([0.5, 0.5, 2.0**-17, 0.5, 2.0**-16, 0.5])[:, None]
    tokens = delta.RuleInputs(q, k, v, np.full((6, 1), 0.125), decay)
    tree = PrefixTree.unshared([6])
    with float64_on_cpu():
        rule = jax.jit(lambda grad: gradients.rule(grad, tokens, delta.tree_rule(tokens, tree).delta, tree))(grad)
        assert (np.asarray(rule.log_decay)[1:, 0] == 0).tolist() == [False, True, False, False, False]


@pytest.mark.large
def test_a_trees_gradients_are_those_of_its_sequences_in_float64_with_an_adapter_too():
    """The tree forks twice after one block and once after two. Two of its branches are shorter than the taps."""
    spec = replace(ONE_LAYER, blocks=(INTERLEAVED,))
    trunk = np.random.default_rng(0).integers(0, 150, 134)
    sequences = [trunk, np.r_[trunk[:128], 1, 2, 3], np.r_[trunk[:64], 4, 5], np.r_[trunk[:64], trunk[:9]], trunk[5:9]]
    weights = [gaussian(len(tokens) - 1, "float32", seed=seed) for seed, tokens in enumerate(sequences)]
    pack = pack_of(sequences, weights, share_prefixes=True)
    assert pack.tree.starts == (0, 128, 64, 64, 0)

    checkpoint = Checkpoint("small", spec)
    trainable = Trainable.of(spec, lora=LoRA(r=3, alpha=5))
    adapter = dummy_adapter(spec, trainable.adapted, seed=1)
    runner, learner = learner_of(with_adapter(checkpoint, adapter), trainable, "float32")
    sampled = runner.step([Chunk(0, tuple(x[:-1]), tuple(x[1:]), (), adapter=LEARNED_SLOT) for x in sequences[2:3]])
    scored = pack.by_token(learner.accumulate(PassInputs([pack]))[0].logprobs)
    assert_same_bits(scored[133 + 130 :][:65], sampled.logprobs)
    learner.apply(None)
    _, grads = gradients_of_a_step(learner, spec, trainable, PassInputs([pack]))

    merged = Transformer(checkpoint, dtype="float32")
    base = merged.state_dict()
    merged.load_weights({f"{name}.weight": base[f"{name}.weight"] + s * b @ a for name, (a, b, s) in adapter.items()})
    # Tokens with no weight bring all sequences to one length, for which JAX compiles once.
    by_sequence = [
        float64_gradients(merged, np.pad(tokens, (0, 134 - len(tokens))), np.pad(row, (0, 134 - len(tokens))))
        for tokens, row in zip(sequences, weights, strict=True)
    ]
    assert sum("linear_attn" in name for name in adapter) == 3
    for name, (a, b, scale) in adapter.items():
        grad_merged = scale * sum(true[f"{name}.weight"] for true in by_sequence)
        for matrix, expected in ((LORA_A, b.T @ grad_merged), (LORA_B, grad_merged @ a.T)):
            assert np.linalg.norm(grads[name + matrix] - expected) <= 5e-5 * np.linalg.norm(expected), name + matrix


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "arithmetic", "bound"), [("float32", "exact", 5e-5), ("bfloat16", "hopper", 0.1)])
def test_a_traced_model_has_the_eager_bits_and_the_gradients_of_float64(dtype, arithmetic, bound):
    model = model_of(dtype, blocks=(DELTA,) * 2)
    weights = gaussian(len(TOKENS) - 1, "float32")

    def loss(model):
        [logprobs] = model.logprobs([TOKENS], arithmetic=arithmetic)
        return -logprobs @ jnp.asarray(weights), logprobs

    grads, logprobs = nnx.grad(loss, has_aux=True)(model)
    assert_same_bits(logprobs, model.logprobs([TOKENS], arithmetic=arithmetic)[0])
    ours = nnx.merge(nnx.graphdef(model), grads).state_dict()
    for name, true in float64_gradients(model, TOKENS, weights).items():
        assert np.linalg.norm(np.asarray(ours[name], np.float64) - true) < bound * np.linalg.norm(true), name
    if arithmetic == "hopper":
        assert (
            digest(np.concatenate([np.asarray(ours[name], np.float32).ravel() for name in sorted(ours)]))
            == "6e8f6693865e86578370a8ab"
        )
