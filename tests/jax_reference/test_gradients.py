import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from samesum import jax_reference as reference
from samesum.testing import assert_same_bits
from tests.values import gaussian

X = jnp.asarray(gaussian((2, 32, 32), "bfloat16", 0))
EXACT, FP8 = {"arithmetic": "exact"}, {"scheme": "fp8-token"}


def operands(x):
    return X.astype("float8_e4m3fn"), X.astype("float8_e4m3fn"), x[..., :1].astype("float32"), np.ones((2, 1, 32), "f")


CALLS = {
    "matmul": lambda x: reference.matmul(x[0], X[1], **EXACT),
    "linear": lambda x: reference.linear(X[0], X[1], bias=x[0, 0], **EXACT),
    "norm": lambda x: reference.norm(x, X[0, 0]),
    "add_norm": lambda x: reference.add_norm(X, x, X[0, 0])[1],
    "swiglu": reference.swiglu,
    "rope": lambda x: reference.rope(x, [0, 5]),
    "attention": lambda x: reference.attention(X, X, x, **EXACT),
    "logprobs": lambda x: reference.logprobs(X[0, :2], x[1], [3, 4], **EXACT),
    "all_reduce": reference.all_reduce,
    "reduce_scatter": reference.reduce_scatter,
    "all_gather_matmul": lambda x: reference.all_gather_matmul(x, X, **EXACT),
    "matmul_reduce_scatter": lambda x: reference.matmul_reduce_scatter(X, x, **EXACT),
    "all_reduce_norm": lambda x: reference.all_reduce_norm(x, None, X[0, 0])[0],
    "quantize": lambda x: reference.quantize(x, **FP8)[1],
    "quantize_weight": lambda x: reference.quantize_weight(x[0], **FP8)[1],
    "scaled_matmul": lambda x: reference.scaled_matmul(*(y[0] for y in operands(x)), **FP8, **EXACT),
    "all_gather_scaled_matmul": lambda x: reference.all_gather_scaled_matmul(*operands(x), **FP8, **EXACT),
    "scaled_matmul_reduce_scatter": lambda x: reference.scaled_matmul_reduce_scatter(*operands(x), **FP8, **EXACT),
    "all_reduce_norm_quantize": lambda x: reference.all_reduce_norm_quantize(x, None, X[0, 0], **FP8)[2],
}


@pytest.mark.parametrize("name", CALLS)
def test_the_forward_call_keeps_its_bits_and_the_backward_pass_names_the_op(name):
    result, backward = jax.vjp(CALLS[name], X)
    assert_same_bits(result, CALLS[name](X))
    with pytest.raises(NotImplementedError, match=f"samesum's {name} has no backward pass"):
        backward(jnp.ones_like(result))


def test_a_gradient_that_needs_no_op_of_ours_is_right():
    gradient = jax.grad(lambda x: (x[0] * jax.lax.stop_gradient(CALLS["matmul"](x))).sum())(X)
    assert_same_bits(gradient[0], CALLS["matmul"](X).astype(X.dtype))
    assert_same_bits(jax.grad(lambda x: reference.all_gather(x).sum())(X), jnp.ones_like(X))


def test_the_model_refuses_a_gradient_by_name():
    with pytest.raises(NotImplementedError, match="Transformer has no backward pass"):
        nnx.grad(lambda model: model([1, 2], **EXACT).sum())(reference.Transformer("tiny", layers=1))
