import subprocess
import sys
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

from samesum import InputError, jax_reference, torch_backend
from samesum.interop import from_torch, to_jax, to_torch
from samesum.testing import assert_same_bits
from tests.commands import ENVIRONMENT
from tests.values import gaussian

X, WEIGHT = gaussian((2, 5, 64), "bfloat16"), gaussian((8, 64), "bfloat16", 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64, torch.int64])
def test_every_bit_survives_and_nothing_is_copied(dtype):
    x = torch.randint(256, (64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x[0] = 255  # a NaN with a payload
    shared = to_jax(x.view(dtype))
    assert shared.unsafe_buffer_pointer() == to_torch(shared).data_ptr() == x.data_ptr()
    for view in (x.view(dtype), x.view(dtype).T, x.view(dtype)[1:, 1::2], x.view(dtype)[0, 0], x.view(dtype)[:0]):
        back = to_torch(to_jax(view))
        assert back.dtype == dtype and back.shape == view.shape
        assert torch.equal(*(y.flatten().contiguous().view(torch.uint8) for y in (back, view)))


def test_a_nest_keeps_its_form_and_its_other_leaves():
    nest = OrderedDict(b=[torch.nn.Parameter(torch.ones(2)), None, "text"], a=(np.ones(1, "bfloat16"), 3))
    back = to_torch(there := to_jax(nest))
    assert isinstance(there["a"][0], jax.Array) and list(back) == ["b", "a"]
    assert (back["b"][1:], back["a"][1], back["a"][0].dtype) == ([None, "text"], 3, torch.bfloat16)
    split = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",)), P("i")))
    assert_same_bits(to_torch(split), X)


def test_our_torch_ops_run_under_each_transform():
    linear, expected = from_torch(torch_backend.linear), jax_reference.linear(X, WEIGHT, leaves=2, arithmetic="exact")

    def call(x):
        return linear(x, WEIGHT, leaves=2)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",))
    sharded = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    for transformed in (call, jax.jit(call), jax.vmap(call), lambda x: jax.lax.map(call, x), sharded):
        assert_same_bits(transformed(X), expected)


def test_a_module_a_nest_of_results_and_a_gradient():
    layer, x = torch.nn.Linear(4, 3), gaussian((2, 4), "float32")
    call = from_torch(lambda x, scale: {"y": layer(x) * scale, "best": layer(x).argmax(1)})
    found = jax.jit(lambda x: call(x, 2))(x)
    assert_same_bits(found["y"], 2 * layer(torch.tensor(x)))
    assert found["best"].dtype == np.int32
    gradient = jax.grad(lambda x: call(x, 2)["y"].sum())(x)
    np.testing.assert_allclose(gradient[0], 2 * layer.weight.detach().sum(0), rtol=1e-6)


def test_a_gradient_moves_a_modules_buffers_only_once():
    norm = torch.nn.BatchNorm1d(4)
    jax.block_until_ready(jax.value_and_grad(lambda x: from_torch(norm)(x).sum())(jnp.ones((3, 4))))
    assert (norm.running_mean.tolist(), int(norm.num_batches_tracked)) == ([pytest.approx(0.1)] * 4, 1)


def test_a_function_that_reads_values_needs_its_results_stated():
    def largest(x):
        return torch.full((2,), max(x.numpy().tolist()))

    with pytest.raises(InputError, match=r"cannot work out what largest returns .* results="):
        from_torch(largest)(jnp.arange(3.0))
    assert jax.jit(from_torch(largest, results=jax.ShapeDtypeStruct((2,), "f")))(jnp.arange(3.0)).tolist() == [2, 2]


def test_torch_behaves_as_it_does_outside_jax():
    assert_same_bits(jax.jit(from_torch(lambda x: x * 0.5))(np.float32([2e-38])), np.float32([2e-38]) / 2)
    assert from_torch(lambda x: x.topk(2))(jnp.arange(3.0)).indices.tolist() == [2, 1]
    jax.jit(from_torch(norm := torch.nn.BatchNorm1d(2)))(jnp.eye(2)).block_until_ready()
    assert norm.num_batches_tracked == 1
    with torch.inference_mode():
        assert jax.grad(from_torch(lambda x: x * torch.tensor(3.0)))(jnp.float32(1)) == 3
    assert not to_jax(torch.ones(2)).committed


def stated(function):
    return from_torch(function, results=lambda x: (x, x))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (jax.grad(lambda x: from_torch(torch.nn.Dropout())(x).sum()), "draws random numbers"),
        (jax.grad(lambda x: stated(lambda x: (x.detach(), x * 1))(x)[0].sum()), "no gradient for a result"),
        (stated(lambda x: (x.relu_(), x)), "writes to an argument"),
        (stated(lambda x: (x.half(), x)), r"is float16\[2\], and float32\[2\] was expected"),
    ],
)
def test_what_would_be_wrong_is_refused_when_it_runs(call, cause):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=cause):
        jax.block_until_ready(call(jnp.ones(2)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jax.jit(to_torch)(X), "wrap the torch function in interop.from_torch"),
        (lambda: from_torch(torch.relu_)(X), "writes to an argument"),
        (lambda: from_torch(len)(X), "must return a tensor"),
        (lambda: jax.jit(from_torch(torch_backend.linear))(X, WEIGHT.T), "cannot multiply"),
        (lambda: to_jax(torch.empty(2, device="meta")), "no dense values"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


ON_THE_GPU = """
import jax, numpy as np, torch
from samesum import interop, jax_reference, testing, torch_backend
from tests.values import gaussian, telling_terms

assert not torch.cuda.is_initialized() and jax.default_backend() == "gpu"
x, weight = (jax.numpy.asarray(gaussian((n, 256), "bfloat16", n)) for n in (70, 64))
shared = interop.to_torch(x)
assert shared.data_ptr() == x.unsafe_buffer_pointer() == interop.to_jax(shared).unsafe_buffer_pointer()
linear = interop.from_torch(torch_backend.linear)
chained = jax.jit(lambda x, w: -linear(-x, w, leaves=8))
expected = -np.asarray(jax_reference.linear(-x, weight, leaves=8))
for result in [chained(x, weight) for _ in range(200)]:
    testing.assert_same_bits(result, expected)
testing.assert_same_bits(jax.jit(lambda x, w: -jax_reference.linear(-x, w, leaves=8))(x, weight), expected)

terms = telling_terms((4, 300), "bfloat16")
total = jax.jit(jax.vmap(lambda x: jax_reference.psum(x, "tp", order="nccl-ring"), axis_name="tp"))(terms)
assert total.device.platform == "gpu"
testing.assert_same_bits(total[3], jax_reference.all_reduce(terms, order="nccl-ring"))
"""


@pytest.mark.gpu
def test_our_kernels_run_on_jaxs_buffers_and_the_reference_on_its_gpu():
    own = {name: value for name, value in ENVIRONMENT.items() if name != "JAX_PLATFORMS"}
    subprocess.run(
        [sys.executable, "-c", ON_THE_GPU],
        env=own | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        check=True,
        timeout=200,
    )


def test_a_tensor_is_exported_while_its_own_gpu_is_current(monkeypatch):
    """A tensor on the CPU poses as one on the second GPU, and refuses as `Tensor.__dlpack__` does."""
    current = [0]

    def exchange_device(index):
        previous, current[0] = current[0], index
        return previous

    class OnSecondGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

        def __dlpack__(self, **options):
            if current != [1]:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return super().__dlpack__(**options)

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange_device)
    assert to_jax(torch.arange(3.0).as_subclass(OnSecondGpu)).tolist() == [0, 1, 2]
    assert current == [0]


ON_EVERY_GPU = """
import torch
from samesum.interop import to_jax, to_torch

for index in range(torch.cuda.device_count()):
    tensor = torch.randn(64, 64, device=f"cuda:{index}")
    array = to_jax(tensor)
    assert (array.device.local_hardware_id, array.unsafe_buffer_pointer()) == (index, tensor.data_ptr())
    assert torch.equal(to_torch(2 * array), 2 * tensor) and torch.cuda.current_device() == 0
"""


@pytest.mark.parametrize("gpus", [pytest.param(1, marks=pytest.mark.gpu), pytest.param(2, marks=pytest.mark.multi_gpu)])
def test_a_tensor_on_any_gpu_goes_to_jax_and_back(gpus):
    assert torch.cuda.device_count() >= gpus
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "JAX_PLATFORMS"}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    subprocess.run([sys.executable, "-c", ON_EVERY_GPU], env=environment, check=True, timeout=200)
