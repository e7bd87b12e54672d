"""Calls torch inside a JAX program, on the program's own buffers and, on a GPU, in its stream."""

import functools
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from samesum.core.errors import InputError
from samesum.core.numerics.formats import dtype_name
from samesum.jax_reference.tracing import alike, varying_axes
from samesum.torch_backend.arrays import describe

FlatFunction = Callable[..., Sequence[Tensor]]


def _shape_of(x: Any) -> ShapeDtypeStruct:
    """Return the shape and dtype that `x` has in a JAX program, which holds 32 bits unless 64-bit mode is on."""
    dtype = np.dtype(dtype_name(x.dtype)) if isinstance(x, Tensor) else x.dtype
    return ShapeDtypeStruct(tuple(x.shape), jax.dtypes.canonicalize_dtype(dtype))


class _AllFake(TorchDispatchMode):
    """Makes every operand a fake tensor.

    `FakeTensorMode` alone would really run an op that uses only the function's own tensors, such as a counter's update.
    """

    def __init__(self, fakes: FakeTensorMode) -> None:
        super().__init__()
        self._fakes = fakes

    def _fake(self, x: Tensor) -> Tensor:
        return x if isinstance(x, FakeTensor) else self._fakes.from_tensor(x, static_shapes=True)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.lift_fresh.default:
            args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _require_unchanged(arguments: Sequence[Tensor], name: str) -> None:
    if any(x._version for x in arguments):
        raise InputError(f"{name} writes to an argument, and JAX's arrays never change; clone it first")


def _dry_run(function: Callable[..., Any], inputs: Sequence[Array], name: str) -> Any:
    """Return the function's results on fake tensors, which have the shapes of `inputs` and no values."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    try:
        with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = [torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device=device) for x in inputs]
            with _AllFake(mode):
                results = function(*fakes)
    except InputError:
        raise
    except Exception as error:  # whatever the user's function raises without values
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot work out what {name} returns ({reason}); give from_torch its results=") from error
    _require_unchanged(fakes, name)
    return results


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """Keep subnormals within the block. XLA has the CPU flush them to zero in the thread that calls us."""
    flushes = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushes)


def _run(function: FlatFunction, shapes: Sequence[ShapeDtypeStruct], inputs: Sequence[Array]) -> list[Array]:
    """Add a call of the torch `function` to the JAX program, and return its results, which must have `shapes`."""
    has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    def callback(context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        kind, index = outs[0].__dlpack_device__()
        on_gpu = kind == torch.utils.dlpack.DLDeviceType.kDLCUDA
        stream = torch.cuda.stream(torch.cuda.ExternalStream(context.stream, index)) if on_gpu else nullcontext()
        with stream, _keeping_subnormals(), torch.inference_mode(False), torch.no_grad():
            arguments = [_view(buffer) for buffer in buffers]
            results = function(*arguments)
            _require_unchanged(arguments, "the function")
            for out, result in zip(map(_view, outs), results, strict=True):
                narrowed = not has_64_bits and dtype_name(result.dtype).replace("64", "32") == dtype_name(out.dtype)
                if result.shape != out.shape or not (result.dtype == out.dtype or narrowed):
                    raise InputError(f"a result is {describe(result)}, and {describe(out)} was expected")
                out.copy_(result.detach())

    results = buffer_callback(callback, list(shapes), vmap_method="sequential")(*inputs)
    return jax.lax.pcast(results, tuple(varying_axes(inputs[0])) if inputs else (), to="varying")


def _view(buffer: Any) -> Tensor:
    """Return a tensor over an XLA buffer. We are on the buffer's own stream, so nothing has to be waited for."""
    return torch.from_dlpack(buffer.__dlpack__())


def _float_indices(arrays: Sequence[Any]) -> list[int]:
    return [place for place, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)]


def _random_state(like: Tensor) -> Tensor:
    """Return the state of torch's random generators: the CPU's, and the GPU's if `like` is on one."""
    states = [torch.get_rng_state()]
    if like.is_cuda:
        states.append(torch.cuda.get_rng_state(like.device))
    return torch.cat(states)


@contextmanager
def _keeping_buffers(fn: object) -> Iterator[None]:
    """Restore a module's buffers after the block. The forward run has already updated a batch norm's statistics."""
    saved = [(x, x.clone()) for x in fn.buffers()] if isinstance(fn, torch.nn.Module) and fn.training else []
    try:
        yield
    finally:
        for x, before in saved:
            x.copy_(before)


def _gradients(
    fn: object, function: FlatFunction, opaque: bool, inputs: Sequence[Array], grads: Sequence[Any]
) -> tuple[Array | None, ...]:
    """Return each input's gradient, or None if it is no float, by running the function again under torch's autograd.

    `function` is the flat form of the user's `fn`. Autograd may not see into an `opaque` one, so there a result with a
    nonzero cotangent and no gradient is an error.
    """
    float_inputs = _float_indices(inputs)
    float_results = _float_indices(grads)

    @_keeping_buffers(fn)
    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        primals, cotangents = tensors[: len(inputs)], tensors[len(inputs) :]
        arguments = [x.detach().requires_grad_(index in float_inputs) for index, x in enumerate(primals)]
        state_before = _random_state(arguments[0])
        with torch.enable_grad():
            results = function(*arguments)
        if not torch.equal(state_before, _random_state(arguments[0])):
            raise NotImplementedError("the function draws random numbers; pass them in, or put a module in eval mode")
        pairs = [(results[i], grad) for i, grad in zip(float_results, cotangents, strict=True)]
        tracked = [(result, grad) for result, grad in pairs if result.requires_grad]
        if not tracked or (opaque and any(grad.any() for result, grad in pairs if not result.requires_grad)):
            raise NotImplementedError("torch has no gradient for a result of this function; use jax.lax.stop_gradient")
        outputs, grad_outputs = zip(*tracked, strict=True)
        return torch.autograd.grad(outputs, [arguments[i] for i in float_inputs], grad_outputs, materialize_grads=True)

    shapes = [_shape_of(inputs[i]) for i in float_inputs]
    grad_inputs = _run(backward, shapes, [*inputs, *(grads[i] for i in float_results)])
    grad_by_index = dict(zip(float_inputs, grad_inputs, strict=True))
    return tuple(grad_by_index.get(index) for index in range(len(inputs)))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def _as_pytree(x: Any) -> Any:
    """Convert torch's named results and the outputs of transformers, which JAX does not know, to pytrees."""
    if type(x).__module__ == "torch.return_types":
        return _named_tuple(type(x).__name__, x.__match_args__)(*x)
    return jax.tree.map(_as_pytree, dict(x)) if isinstance(x, Mapping) else x


def from_torch(fn: Callable[..., Any], *, results: Any = None) -> Callable[..., Any]:
    """Wrap a torch function or module so that it takes and returns JAX arrays.

    The wrapper also works under `jit`, `vmap`, `scan`, `shard_map` and `grad`. Arguments that are not arrays pass as
    they are.

    Args:
        fn: Returns a tensor or a pytree of tensors, and does not write to its arguments.
        results: The shapes of the results: a pytree of `jax.ShapeDtypeStruct`, or a function of the same arguments that
            returns one. By default they come from a call on tensors with no values, which cannot work for some
            functions, such as a bare Triton kernel.

    Raises:
        InputError: `fn` is not callable. The wrapper raises it if the shapes of the results cannot be worked out, or
            if that shows that `fn` writes to an argument or returns something other than tensors.
    """
    if not callable(fn):
        raise InputError(f"the function is {fn!r:.40}; give a callable")
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [place for place, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)]
        inputs = alike([jnp.asarray(leaves[place]) for place in places])
        static_leaves = dict(enumerate(leaves))
        static_leaves |= dict.fromkeys(places)  # the program must not hold on to tracers

        def call_on_tensors(*tensors: Tensor) -> Any:
            torch_leaves = static_leaves | dict(zip(places, tensors, strict=True))
            torch_args, torch_kwargs = jax.tree.unflatten(structure, torch_leaves.values())
            return jax.tree.map(_as_pytree, fn(*torch_args, **torch_kwargs))

        def flat_call(*tensors: Tensor) -> list[Tensor]:
            return jax.tree.leaves(call_on_tensors(*tensors))

        if results is None:
            expected = _dry_run(call_on_tensors, inputs, name)
        elif callable(results):
            expected = results(*args, **kwargs)
        else:
            expected = results
        expected_leaves, result_structure = jax.tree.flatten(expected)
        if not expected_leaves or not all(hasattr(x, "shape") for x in expected_leaves):
            raise InputError(f"{name} must return a tensor, or a nest of tensors")
        shapes = list(map(_shape_of, expected_leaves))
        call = jax.custom_vjp(lambda *arrays: _run(flat_call, shapes, arrays))
        call.defvjp(
            lambda *arrays: (_run(flat_call, shapes, arrays), arrays),
            functools.partial(_gradients, fn, flat_call, results is not None),
        )
        return jax.tree.unflatten(result_structure, call(*inputs))

    return wrapped
