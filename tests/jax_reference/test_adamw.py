"""`adamw` has the roundings that `Update` states."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from samesum import InputError
from samesum.core.training.learner import norm_and_update
from samesum.core.training.recipe import Progress, Recipe, Update
from samesum.jax_reference import adamw, apply_updates, optimizer
from samesum.jax_reference.ieee import float64_on_cpu
from samesum.testing import assert_same_bits

RECIPE = Recipe(lr=0.03, betas=(0.8, 0.95), weight_decay=0.1, max_grad_norm=0.7)
SHAPES = {"matrix": (6, 8), "norm": (5,)}


def exact_squares(grads):
    return sum(int(float(square) * 2.0**149) for grad in grads for square in (grad * grad).ravel())


def numpy_step(states, grads, recipe, progress):
    """Return each tensor's masters and moments after a step, and the gradient's norm."""
    norm, update = norm_and_update(exact_squares(grads.values()), recipe, progress)
    after = {}
    for name, (master, m, v) in states.items():
        c = Update(*np.float32(update.for_tensor(master.ndim)))
        g = grads[name] * c.clip
        m = m * c.beta1 + g * c.share1
        v = v * c.beta2 + (g * g) * c.share2
        after[name] = (master * c.decay - c.rate * (m / (np.sqrt(v) * c.correction + c.eps)), m, v)
    return after, np.float32(norm)


def test_steps_on_a_mesh_have_numpys_bits_and_skip_a_gradient_that_is_not_finite():
    random = np.random.default_rng(0)
    rates = np.float32([0.03, 0.01, 0.02])
    tx = adamw(lambda count: jnp.asarray(rates)[count], betas=RECIPE.betas, weight_decay=0.1, max_grad_norm=0.7)
    mesh = jax.make_mesh((4,), ("tp",))
    shardings = {"matrix": NamedSharding(mesh, PartitionSpec(None, "tp")), "norm": NamedSharding(mesh, PartitionSpec())}

    def normal(scale):
        return {name: np.float32(scale * random.normal(size=shape)) for name, shape in SHAPES.items()}

    traces = []

    @jax.jit
    def step(params, state, grads):
        traces.append(state)
        updates, state = tx.update(grads, state, params)
        return apply_updates(params, updates), state

    expected = {name: (master, np.zeros_like(master), np.zeros_like(master)) for name, master in normal(1).items()}
    params = jax.device_put({name: states[0] for name, states in expected.items()}, shardings)
    state = tx.init(params)
    progress = Progress()
    for scale in (1e-20, math.inf, 3, 0.01):  # subnormal squares, a skipped step, a clipped one, and a plain one
        grads = normal(scale)
        params, state = step(params, state, jax.device_put(grads, shardings))
        if scale == math.inf:
            assert np.isnan(state.grad_norm)
        else:
            recipe = replace(RECIPE, lr=float(rates[progress.steps]))
            progress = progress.after_step(recipe)
            expected, norm = numpy_step(expected, grads, recipe, progress)
            assert_same_bits(state.grad_norm, norm)
        for name in SHAPES:
            ours = (params[name], state.first_moments[name], state.second_moments[name])
            jax.tree.map(assert_same_bits, ours, expected[name])
    assert state.count == 3 and len(traces) == 1
    assert params["matrix"].addressable_shards[0].data.shape == (6, 2)


def test_the_norm_is_rounded_once_from_the_exact_sum():
    # The squares 1 and 2 * 2^-54 make a tie in float64, which only the last square breaks.
    rows = [[1, 2**-27, 2**-27, 2**-26, 2**-26, 2**-70], [1, 2**-27, 2**-27, 0, 0, 2**-70], [1.8e19] * 6, [0] * 6]
    rows += list(np.random.default_rng(0).normal(size=(50, 6)) * np.logspace(-24, 0, 6))
    with float64_on_cpu():
        norm_of = jax.jit(lambda grad: optimizer._exact_norm([grad]))
        for grad in np.float32(rows):
            assert float(norm_of(np.float64(grad))) == math.sqrt(exact_squares([grad]) / 2**149)


def test_bad_input_is_refused():
    params = {"weight": np.ones((2, 2), np.float32)}
    tx = adamw(0.1)
    state = tx.init(params)
    refusals = {
        "lr is -1": lambda: adamw(-1),
        "param_dtype='float32'": lambda: tx.init({"weight": jnp.ones(2, jnp.bfloat16)}),
        "gradients differ": lambda: tx.update({"weight": np.ones(4, np.float32)}, state),
        "one number": lambda: adamw(lambda _: [1, 2]).update(params, state),
        "use optax.apply_updates": lambda: apply_updates(params, params),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(ValueError):  # optax cannot take these updates by mistake
        optax.apply_updates(params, optimizer.Updates(params, 1.0))
