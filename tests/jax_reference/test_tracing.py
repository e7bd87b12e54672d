"""Every function keeps the bits of its eager call inside a user's program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

from samesum import InputError
from samesum import jax_reference as reference
from samesum.testing import assert_same_bits
from tests.values import gaussian, special_values

X = gaussian((2, 3, 16, 16), "bfloat16")  # two inputs, each of 3 ranks
X[0, :, 0] *= 2.0**-130  # subnormals, which XLA flushes if it can
EXACT, FP8 = {"arithmetic": "exact"}, {"scheme": "fp8-token"}
W, E4M3, ONES = X[1], X[1].astype("float8_e4m3fn"), np.ones((3, 1, 16), "f")


def scaled(x):
    values, scales = reference.quantize(x, **FP8)
    return values, E4M3, scales, ONES


CALLS = {
    "matmul": lambda x: reference.matmul(x[0], W[1], acc=np.ones((16, 16), "f"), arithmetic="ampere"),
    "linear": lambda x: reference.linear(x, W[1], bias=x[0, 1], leaves=2, unit=8, **EXACT),
    "norm": lambda x: reference.norm(x, W[0, 0]),
    "add_norm": lambda x: reference.add_norm(x, x, W[0, 0]),
    "exp2": lambda x: reference.exp2(x.astype("f") * 40),
    "swiglu": reference.swiglu,
    "rope": lambda x: reference.rope(x, (x[:, 1, 1] > 0) * 4000),
    "attention": lambda x: reference.attention(x, W[:, :2], x[:, :2], lengths=[2, 1], **EXACT),
    "logprobs": lambda x: reference.logprobs(x[:, 1], W[1], (x[:, 1, 1] > 0) * 9, temperature=0.5, **EXACT),
    "all_reduce": partial(reference.all_reduce, order="two-stage"),
    "reduce_scatter": partial(reference.reduce_scatter, order="nccl-ring"),
    "all_gather": partial(reference.all_gather, rows=40),
    "all_gather_matmul": lambda x: reference.all_gather_matmul(x, W, rows=47, **EXACT),
    "matmul_reduce_scatter": lambda x: reference.matmul_reduce_scatter(x, W, bias=x[0, 0], **EXACT),
    "all_reduce_norm": lambda x: reference.all_reduce_norm(x, x[0], W[0, 0]),
    "sequence_parallel_block": lambda x: reference.sequence_parallel_block(x, W[0, 0], W, W[:, :8], **EXACT),
    "quantize": lambda x: reference.quantize(x, scheme="fp8-tensor", scale=np.float32(0.01)),
    "quantize_weight": lambda x: reference.quantize_weight(x[0], **FP8),
    "scaled_matmul": lambda x: reference.scaled_matmul(*(y[0] for y in scaled(x)), **FP8, **EXACT),
    "all_gather_scaled_matmul": lambda x: reference.all_gather_scaled_matmul(*scaled(x), **FP8, **EXACT),
    "scaled_matmul_reduce_scatter": lambda x: reference.scaled_matmul_reduce_scatter(*scaled(x), **FP8, **EXACT),
    "all_reduce_norm_quantize": lambda x: reference.all_reduce_norm_quantize(x, None, W[0, 0], **FP8),
}
ON_AN_AXIS = {
    "psum",
    "psum_scatter",
    "pgather",
    "pvary",
    "pgather_matmul",
    "matmul_psum_scatter",
    "psum_norm",
    "sharded_norm",
    "tensor_parallel_block",
}


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("dp",))


def scanned(f):
    return lambda xs: jax.lax.scan(lambda _, x: (None, f(x)), None, xs)[1]


def sharded(f):
    return jax.shard_map(f, mesh=mesh(), in_specs=P("dp"), out_specs=P("dp"))


def one_by_one(f):
    return lambda xs: jax.tree.map(lambda *results: np.stack(results), *map(f, xs))


def assert_same_nests(actual, expected):
    jax.tree.map(assert_same_bits, actual, expected)


def test_every_public_function_is_covered():
    optimiser = {"adamw", "apply_updates"}  # test_adamw.py traces these
    assert set(reference.__all__) - ON_AN_AXIS - optimiser - {"Transformer", "float64_logits"} == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_under_jit_shard_map_scan_and_vmap_at_once(name):
    program = jax.jit(sharded(scanned(jax.vmap(CALLS[name]))))
    assert_same_nests(jax.tree.map(lambda x: np.asarray(x)[:, 0], program(X[:, None])), one_by_one(CALLS[name])(X))
    assert not jax.config.jax_enable_x64


TRANSFORMS = {
    "jit": lambda f: one_by_one(jax.jit(f)),
    "jit of known arrays": lambda f: one_by_one(lambda x: jax.jit(lambda: f(x))()),
    "vmap": jax.vmap,
    "vmap of jit": lambda f: jax.vmap(jax.jit(f)),
    "scan": scanned,
    "shard_map": lambda f: sharded(jax.vmap(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_each_transform_alone_and_with_the_users_settings(transform):
    call = CALLS["linear"]
    expected = one_by_one(call)(X)
    assert_same_nests(TRANSFORMS[transform](call)(X), expected)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same_nests(TRANSFORMS[transform](call)(X), expected)
        assert jax.config.jax_enable_x64


def test_on_a_mesh_with_explicit_axes():
    expected = CALLS["norm"](X)
    with jax.set_mesh(jax.make_mesh((2,), ("dp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])):
        split = jax.device_put(X, P("dp"))
        for call in (CALLS["norm"], jax.jit(CALLS["norm"])):
            assert_same_bits(call(split), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_special_values_and_a_users_rounding_survive(dtype):
    terms = np.stack(np.meshgrid(*[special_values(dtype)] * 2))
    assert_same_bits(jax.jit(reference.reduce_scatter)(terms), reference.reduce_scatter(terms))
    wide = gaussian((3, 50), "float32")
    assert_same_bits(
        jax.jit(lambda x: reference.all_reduce(x.astype(dtype)))(wide), reference.all_reduce(wide.astype(dtype))
    )


def test_attention_over_several_segments_on_tensor_cores():
    q, k = gaussian((530, 2, 8), "bfloat16"), gaussian((530, 1, 8), "bfloat16", 1)
    assert_same_bits(jax.jit(reference.attention)(q, k, k), reference.attention(q, k, k))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: reference.linear(x, W[0, :, :5]),
        lambda x: reference.all_reduce(x, order="ring"),
        lambda x: reference.norm(x, np.ones(16)),
        lambda x: reference.rope(x, [0, 1, -1]),
        lambda x: reference.logprobs(x[:, 0], W[0], [0, 1, 16]),
    ],
)
def test_bad_input_gets_the_same_error_as_outside(call):
    with pytest.raises(InputError) as eagerly:
        call(X[0])
    with pytest.raises(InputError) as traced:
        jax.jit(call)(X[0])
    assert str(traced.value) == str(eagerly.value)


def test_what_cannot_be_checked_while_tracing_is_nan_and_an_option_must_be_static():
    logprobs = jax.jit(partial(reference.logprobs, **EXACT))(W[:, 0], W[0], np.array([0, 16, -1]))
    rotated = jax.jit(reference.rope)(W, np.array([0, -1, 5]))
    assert (np.isnan(logprobs).tolist(), np.isnan(rotated).all(axis=(1, 2)).tolist()) == ([0, 1, 1], [0, 1, 0])
    with pytest.raises(InputError, match="eps is traced"):
        jax.jit(reference.norm)(W, W[0, 0], eps=1e-6)


def test_a_torch_tensor_in_bfloat16_is_an_array_too():
    x = torch.randn(3, 4).bfloat16()
    assert_same_bits(reference.all_gather(x[None].requires_grad_()), x)


@pytest.mark.parametrize("name", [name for name in CALLS if "scaled" in name or "quantize" in name])
def test_a_gradient_in_fp8_is_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"samesum's {name} has no backward pass in FP8"):
        jax.eval_shape(jax.grad(lambda x: jax.tree.leaves(CALLS[name](x))[-1].astype(jnp.float32).sum()), X[0])


def test_an_option_that_is_changed_after_a_call_changes_no_gradient():
    x, positions = jnp.ones((1, 1, 6)), np.zeros(1, int)
    _, backward = jax.vjp(lambda x: reference.rope(x, positions), x)
    positions += 100
    assert_same_bits(backward(x)[0], x)


def test_an_input_that_is_split_over_an_explicit_axis():
    x = jax.device_put(gaussian((4, 8), "float32"), jax.NamedSharding(jax.make_mesh((2,), ("d",)), P("d")))
    assert_same_bits(jax.jit(reference.swiglu)(x), reference.swiglu(x))
