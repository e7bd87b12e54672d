"""The whole model as a Flax NNX module."""

from contextlib import nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from samesum import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.jax_reference import Transformer, float64_logits
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from tests.specs import BIASED, GATED, GROUPED, SPARSE, SPEC, WINDOWED
from tests.values import gaussian

EXACT = {"arithmetic": "exact"}
TOKENS = np.array([[5, 149, 5, 7, 0, 5], [9, 8, 7, 6, 5, 4]])


def model_of(dtype="bfloat16", **changes):
    return Transformer(Checkpoint("small", replace(SPEC, **changes)), dtype=dtype)


def test_traced_logits_have_the_eager_bits_with_experts_and_fp8():
    model = model_of(blocks=(SPARSE,), quantization="fp8-token")
    options = {"invariance": "batch", "tp": 3, **EXACT}
    batched = nnx.jit(lambda model, x: jax.vmap(lambda row: (model(row, **options), float64_logits(model, row)))(x))
    *inside, outside = zip(*map(np.asarray, batched(model, np.vstack([TOKENS, TOKENS[0] + 1]))), strict=True)
    for tokens, (logits, wide) in zip(TOKENS, inside, strict=True):
        assert_same_bits(logits, model(tokens, **options))
        assert wide.dtype == np.float64 and np.array_equal(wide, float64_logits(model, tokens))
    assert np.isnan(outside).all() and not jax.config.jax_enable_x64
    with pytest.raises(NotImplementedError, match="Transformer has no backward pass in FP8"):
        nnx.grad(lambda model: model(TOKENS[0], **EXACT).sum())(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"blocks": (BIASED,)},
        {"blocks": (WINDOWED,), "norm_offset": 1, "logit_cap": 0.5},
        {"blocks": (GROUPED,)},
        pytest.param({"blocks": (GATED,)}, marks=pytest.mark.large),
        pytest.param(
            {
                "blocks": (
                    replace(
                        GATED, attention=replace(GATED.attention, heads=2, kv_heads=1, head_size=256, rotary_size=64)
                    ),
                )
            },
            marks=pytest.mark.large,
        ),
    ],
    ids=["experts", "gemma", "sigmoid", "gated", "heads of 256"],
)
def test_gradients_against_float64(changes):
    model, grad = model_of("float32", tied_head=False, **changes), gaussian((6, 150), "float32")
    graph, state = nnx.split(model)
    ours = jax.vjp(lambda params: nnx.merge(graph, params)(TOKENS[0], **EXACT), state)[1](jnp.asarray(grad))
    with jax.enable_x64():
        true = jax.vjp(lambda params: float64_logits(nnx.merge(graph, params), TOKENS[0]), state)[1](jnp.float64(grad))
    ours, true = (nnx.merge(graph, *grads).state_dict() for grads in (ours, true))
    assert sum(bool(x.any()) for name, x in true.items() if "experts" in name) >= 12 * (BIASED in changes["blocks"])
    for name, x in true.items():
        assert np.linalg.norm(ours[name] - x) <= 2e-5 * np.linalg.norm(x), name


@pytest.mark.slow
def test_optax_steps_lower_the_loss_and_the_weights_give_the_same_logprobs_in_torch():
    model, before = model_of(), model_of()
    optimizer = nnx.Optimizer(model, optax.sgd(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, tokens):
        def loss(model):
            logprobs = model.logprobs([tokens[0], tokens[1, :1], tokens[1, :4]], temperature=0.7, **EXACT)
            return -jnp.concatenate(logprobs).mean(), logprobs

        grads, logprobs = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, grads)
        return logprobs, grads

    def float64_loss(model):
        logits = [float64_logits(model, x[:-1]) for x in sequences[::2]]
        picked = jax.nn.log_softmax(jnp.concatenate(logits) / 0.7)[np.arange(8), np.r_[TOKENS[0, 1:], TOKENS[1, 1:4]]]
        return -picked.mean()

    sequences = [TOKENS[0], TOKENS[1, :1], TOKENS[1, :4]]
    first, grads = step(model, optimizer, TOKENS)
    with jax.enable_x64():
        true = nnx.grad(float64_loss)(before)
    ours, true = (np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(tree)]) for tree in (grads, true))
    assert np.linalg.norm(ours - true) < 0.03 * np.linalg.norm(true)

    theirs = nn.CausalLM(SPEC)
    nn.load_weights(theirs, model.state_dict())
    before.load_weights(model.state_dict())
    second, _ = step(model, optimizer, TOKENS)
    with torch.no_grad():
        jax.tree.map(assert_same_bits, second, theirs.logprobs(sequences, temperature=0.7))
    jax.tree.map(assert_same_bits, second, before.logprobs(sequences, temperature=0.7, **EXACT))
    assert np.concatenate(second).sum() > np.concatenate(first).sum()
    assert not any(x.committed for x in model.state_dict().values())  # or the second step would be compiled anew


def test_loaded_weights_are_quantised():
    model, other = model_of(quantization="fp8-token"), Checkpoint("other", SPEC, seed=1)
    untied = model_of().state_dict().keys() - {"lm_head.weight"}
    model.load_weights({name: other.read(name, "bfloat16") for name in untied})
    expected = Transformer(replace(other, spec=model.spec))
    jax.tree.map(assert_same_bits, nnx.state(model), nnx.state(expected))


@pytest.mark.parametrize("tokens", [np.zeros(65, int), np.zeros(0, int), TOKENS, np.ones(3)])
def test_bad_tokens_get_the_same_error_under_jit(tokens):
    with pytest.raises(InputError) as eagerly:
        (model := model_of())(tokens)
    with pytest.raises(InputError) as traced:
        nnx.jit(Transformer.__call__)(model, tokens)
    assert str(traced.value) == str(eagerly.value)


def test_weights_in_another_dtype_are_refused():
    model = model_of()
    model.final_norm.set_value(jnp.ones(16))
    with pytest.raises(InputError, match=r"model\.norm\.weight is float32, and the model holds it in bfloat16"):
        model([1, 2])


@pytest.mark.parametrize("split", [False, True], ids=["replicated", "sharded"])
def test_an_eager_call_takes_weights_that_lie_on_a_mesh(split):
    model = model_of(tied_head=True)
    logprobs, logits = model.logprobs(TOKENS, **EXACT), model(TOKENS[0], **EXACT)
    mesh = jax.make_mesh((2,), ("devices",))

    def placed(weight):
        axes = ["devices"] if split and len(weight) % 2 == 0 else []
        return jax.device_put(weight, NamedSharding(mesh, PartitionSpec(*axes)))

    nnx.update(model, jax.tree.map(placed, nnx.state(model)))
    for context in (nullcontext, lambda: jax.set_mesh(mesh)):
        with context():
            assert_same_bits(model.logprobs(TOKENS, **EXACT), logprobs)
            assert_same_bits(model(TOKENS[0], **EXACT), logits)
    assert all(len(weight.devices()) == 2 for weight in jax.tree.leaves(nnx.state(model)))


def test_a_tied_table_is_one_leaf_of_the_models_pytree():
    model = model_of(tied_head=True)
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(nnx.state(model)))
    doubled = jax.tree.map(lambda weight: 2 * weight, model)
    assert doubled.head is doubled.embedding


@pytest.mark.large
def test_plain_jax_gives_a_tied_table_its_whole_gradient():
    model = model_of(tied_head=True)

    def loss(model):
        return model.logprobs(TOKENS[:1], **EXACT)[0].sum()

    expected = nnx.grad(loss)(model)["embedding"].get_value()
    assert_same_bits(jax.jit(jax.grad(loss))(model).embedding.get_value(), expected)
