"""Runs a user's JAX collective under `shard_map`, on host devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from samesum.core.errors import InputError, RankError

Value = TypeVar("Value")
OnAll = Callable[[np.ndarray], np.ndarray]  # every device's input -> every device's result


def _on_all(fn: Callable[[Any], Any], size: int, axis_name: str) -> OnAll:
    """Wrap `fn` so that it runs on `size` host devices, and maps [size, ...] inputs to [size, ...] results."""
    import jax
    from jax.sharding import Mesh, PartitionSpec

    mesh = Mesh(np.array(jax.devices("cpu")[:size]), (axis_name,))
    spec = PartitionSpec(axis_name)

    def on_device(x: Any) -> Any:
        if not isinstance(result := fn(x[0]), jax.Array):
            raise AssertionError(f"the function gave a {type(result).__name__}; expected an array")
        return result[None]

    run = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

    def on_all(x: np.ndarray) -> np.ndarray:
        with jax.set_mesh(mesh):  # in place of one that the caller has set
            return np.asarray(run(x))

    return on_all


def _use_host_devices(size: int) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", size)


def run_on_mesh(
    job: Callable[[OnAll], Value], fn: Callable[[Any], Any], size: int, axis_name: str, *, device: str, setup: Any
) -> Value:
    """Call `job` with `fn` mapped over a mesh of `size` host devices, and return its result.

    It runs in this process if its JAX has that many host devices, and otherwise in a new one.
    """
    import jax

    if not callable(fn):
        raise InputError(f"the function is {fn!r:.40}; give a callable")
    if device != "cpu" or setup is not None:
        raise InputError("with axis_name the function runs on JAX's host devices; drop device and setup")
    if len(jax.devices("cpu")) >= size:
        return job(_on_all(fn, size, axis_name))

    from samesum.torch_backend import Ranks

    with Ranks(1) as ranks:
        try:
            ranks.run(lambda _: _use_host_devices(size))  # before anything in the function can start JAX
            return ranks.run(lambda _: job(_on_all(fn, size, axis_name)))[0]
        except RankError as error:
            raise AssertionError(str(error).replace("rank 0 raised AssertionError: ", "")) from None
