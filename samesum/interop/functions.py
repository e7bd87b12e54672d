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

Flat = Callable[..., Sequence[Tensor]]


def _shape_of(x: Any) -> ShapeDtypeStruct:
    """Without 64-bit mode, a JAX program holds 32 bits."""
    dtype = np.dtype(dtype_name(x.dtype)) if isinstance(x, Tensor) else x.dtype
    return ShapeDtypeStruct(tuple(x.shape), jax.dtypes.canonicalize_dtype(dtype))


class _AllFake(TorchDispatchMode):
    """`FakeTensorMode` would really run a step on the function's own tensors alone, such as a counter's."""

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


def _tried(function: Callable[..., Any], inputs: Sequence[Array], name: str) -> Any:
    """Its results on tensors that have no values."""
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
    """XLA has the CPU flush them in the thread that calls us."""
    flushes = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushes)


def _run(function: Flat, shapes: Sequence[ShapeDtypeStruct], inputs: Sequence[Array]) -> list[Array]:
    wide = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    def callback(context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        kind, index = outs[0].__dlpack_device__()
        on_gpu = kind == torch.utils.dlpack.DLDeviceType.kDLCUDA
        stream = torch.cuda.stream(torch.cuda.ExternalStream(context.stream, index)) if on_gpu else nullcontext()
        with stream, _keeping_subnormals(), torch.inference_mode(False), torch.no_grad():
            results = function(*(arguments := list(map(_view, buffers))))
            _require_unchanged(arguments, "the function")
            for out, result in zip(map(_view, outs), results, strict=True):
                narrowed = not wide and dtype_name(result.dtype).replace("64", "32") == dtype_name(out.dtype)
                if result.shape != out.shape or not (result.dtype == out.dtype or narrowed):
                    raise InputError(f"a result is {describe(result)}, and {describe(out)} was expected")
                out.copy_(result.detach())

    results = buffer_callback(callback, list(shapes), vmap_method="sequential")(*inputs)
    return jax.lax.pcast(results, tuple(varying_axes(inputs[0])) if inputs else (), to="varying")


def _view(buffer: Any) -> Tensor:
    """We are on the buffer's own stream, so nothing has to be waited for."""
    return torch.from_dlpack(buffer.__dlpack__())


def _floats(arrays: Sequence[Any]) -> list[int]:
    return [place for place, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)]


def _random_state(like: Tensor) -> Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(like.device)] if like.is_cuda else [])])


@contextmanager
def _keeping_buffers(fn: object) -> Iterator[None]:
    """Such as a batch norm's statistics, which the first run has already moved."""
    saved = [(x, x.clone()) for x in fn.buffers()] if isinstance(fn, torch.nn.Module) and fn.training else []
    try:
        yield
    finally:
        for x, before in saved:
            x.copy_(before)


def _gradients(
    fn: object, function: Flat, opaque: bool, inputs: Sequence[Array], grads: Sequence[Any]
) -> tuple[Array | None, ...]:
    """By torch's autograd, which runs the function again. It may not see into an `opaque` one."""
    wanted, given = _floats(inputs), _floats(grads)

    @_keeping_buffers(fn)
    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        own = [x.detach().requires_grad_(place in wanted) for place, x in enumerate(tensors[: len(inputs)])]
        before = _random_state(own[0])
        with torch.enable_grad():
            results = function(*own)
        if not torch.equal(before, _random_state(own[0])):
            raise NotImplementedError("the function draws random numbers; pass them in, or put a module in eval mode")
        pairs = [(results[i], x) for i, x in zip(given, tensors[len(inputs) :], strict=True)]
        followed = [(result, grad) for result, grad in pairs if result.requires_grad]
        if not followed or (opaque and any(grad.any() for result, grad in pairs if not result.requires_grad)):
            raise NotImplementedError("torch has no gradient for a result of this function; use jax.lax.stop_gradient")
        outputs, arrived = zip(*followed, strict=True)
        return torch.autograd.grad(outputs, [own[i] for i in wanted], arrived, materialize_grads=True)

    found = _run(backward, [_shape_of(inputs[i]) for i in wanted], [*inputs, *(grads[i] for i in given)])
    return tuple(found[wanted.index(place)] if place in wanted else None for place in range(len(inputs)))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def _as_nest(x: Any) -> Any:
    """JAX does not know torch's named results, or the outputs of transformers."""
    if type(x).__module__ == "torch.return_types":
        return _named_tuple(type(x).__name__, x.__match_args__)(*x)
    return jax.tree.map(_as_nest, dict(x)) if isinstance(x, Mapping) else x


def from_torch(fn: Callable[..., Any], *, results: Any = None) -> Callable[..., Any]:
    """`fn` for JAX arrays, also under `jit`, `vmap`, `scan`, `shard_map` and `grad`. Other arguments pass as they are.

    The shapes of its results come from a call on tensors with no values. Where that cannot work, as for a bare Triton
    kernel, `results` is a nest of `jax.ShapeDtypeStruct`, or a function of the same arguments that gives one.
    """
    if not callable(fn):
        raise InputError(f"the function is {fn!r:.40}; give a callable")
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [place for place, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)]
        inputs, others = alike([jnp.asarray(leaves[place]) for place in places]), dict(enumerate(leaves))
        others |= dict.fromkeys(places)  # the program must not hold on to tracers

        def nested(*tensors: Tensor) -> Any:
            own_args, own_kwargs = jax.tree.unflatten(
                structure, (others | dict(zip(places, tensors, strict=True))).values()
            )
            return jax.tree.map(_as_nest, fn(*own_args, **own_kwargs))

        def flat(*tensors: Tensor) -> list[Tensor]:
            return jax.tree.leaves(nested(*tensors))

        expected = (
            _tried(nested, inputs, name)
            if results is None
            else results(*args, **kwargs)
            if callable(results)
            else results
        )
        likes, nest = jax.tree.flatten(expected)
        if not likes or not all(hasattr(x, "shape") for x in likes):
            raise InputError(f"{name} must return a tensor, or a nest of tensors")
        shapes = list(map(_shape_of, likes))
        call = jax.custom_vjp(lambda *arrays: _run(flat, shapes, arrays))
        call.defvjp(
            lambda *arrays: (_run(flat, shapes, arrays), arrays),
            functools.partial(_gradients, fn, flat, results is not None),
        )
        return jax.tree.unflatten(nest, call(*inputs))

    return wrapped
