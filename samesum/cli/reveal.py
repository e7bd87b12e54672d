"""`samesum reveal`."""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from samesum.cli.flags import Json
from samesum.core.errors import InputError, RankError
from samesum.core.launchers import is_first_process
from samesum.core.numerics import trees
from samesum.core.numerics.orders import Observation, Order
from samesum.core.records import record_text
from samesum.options import whole_numbers
from samesum.testing import reveal_order
from samesum.testing.subjects import DEFAULT_DEADLINE

SPANS_SHOWN = 8


def _distributed(x: Any, group: Any) -> None:
    """Sum `x` in place with torch.distributed, over the group's gloo or NCCL."""
    import torch.distributed as dist

    dist.all_reduce(x, group=group.process_group)


def _symmetric(op: str) -> Callable[..., Any]:
    """Return an all-reduce that calls this op of PyTorch's symmetric memory."""

    def all_reduce(x: Any, group: Any, buffers: dict[int, Any]) -> Any:
        import torch
        import torch.distributed._symmetric_memory as symmetric_memory

        name = group.process_group.group_name
        padded = len(x) + -len(x) % 64  # the ops take only whole vectors
        if padded not in buffers:
            buffers[padded] = symmetric_memory.empty(padded, dtype=x.dtype, device=x.device).zero_()
            symmetric_memory.rendezvous(buffers[padded], name)
        buffers[padded][: len(x)] = x
        return getattr(torch.ops.symm_mem, op)(buffers[padded], "sum", name)[: len(x)]

    return all_reduce


def _jax_psum(x: Any) -> Any:
    import jax

    return jax.lax.psum(x, AXIS)


class Collective(NamedTuple):
    """An all-reduce, the device that it runs on, and its set-up on each rank."""

    fn: Callable[..., Any]
    device: str
    setup: Callable[[Any], Any] | None = None


JAX_PSUM = "jax-psum"
AXIS = "tp"
LIBRARIES = {
    "gloo": Collective(_distributed, "cpu"),
    "nccl": Collective(_distributed, "cuda"),
    "one-shot": Collective(_symmetric("one_shot_all_reduce"), "cuda", setup=lambda _: {}),
    "two-shot": Collective(_symmetric("two_shot_all_reduce_"), "cuda", setup=lambda _: {}),
}


def _load(name: str) -> Callable[..., Any]:
    """Import a user's function from module:function or file.py:function, also from the current folder."""
    if ":" not in name:
        raise InputError(f"there is no collective {name!r}; give {', '.join(LIBRARIES)}, {JAX_PSUM} or module:function")
    sys.path.insert(0, "")
    try:
        return resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot load {name}: {error}") from None


def _row(observation: Observation) -> dict[str, Any]:
    spans = [[start, stop, trees.text(tree_sum.tree), tree_sum.narrow] for start, stop, tree_sum in observation.spans]
    return {"elements": observation.elements, "spans": spans}


def _print(order: Order, dtype: str) -> None:
    print(f"order: {order.name or 'none that is known'}")
    print(f"depends on the element's position: {'yes' if order.depends_on_position else 'no'}")
    print(f"depends on the message's size: {'yes' if order.depends_on_size else 'no'}")
    for _, elements, _, spans in order.observed:
        print(f"{elements} elements:")
        for start, stop, tree_sum in spans[:SPANS_SHOWN]:
            rounding = f"rounded to {dtype} after each add" if tree_sum.narrow else "added in float32"
            print(f"  {start} to {stop - 1}: {trees.text(tree_sum.tree)}, {rounding}")
        if len(spans) > SPANS_SHOWN:
            print(f"  and {len(spans) - SPANS_SHOWN} more spans, which --json lists")


def reveal(
    collective: Annotated[
        str, Argument(help=f"{', '.join(LIBRARIES)}, {JAX_PSUM}, or module:function that takes (x, group).")
    ],
    world_size: Annotated[int, Option("--world-size", "--tp", help="Ranks.")] = 4,
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="the library's, or cpu")] = None,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    elements: Annotated[list[str] | None, Option(help="Message sizes.", show_default="2 KiB to 8 MiB")] = None,
    timeout: Annotated[float, Option(help="Seconds for each size.")] = DEFAULT_DEADLINE,
    axis_name: Annotated[str | None, Option(help="The function is JAX's, takes (x), and sums over this axis.")] = None,
    as_json: Json = False,
) -> None:
    """Print the tree of additions of an all-reduce. Exits 1 if it has none."""
    if collective == JAX_PSUM:
        chosen = Collective(_jax_psum, "cpu")
        axis_name = AXIS
    else:
        chosen = LIBRARIES.get(collective) or Collective(_load(collective), device or "cpu")
    shapes = whole_numbers("--elements", elements) or None
    if device not in (None, chosen.device):
        raise InputError(f"{collective} runs on {chosen.device}; drop --device")
    find_order = partial(
        reveal_order,
        chosen.fn,
        world_size,
        device=chosen.device,
        dtype=dtype,
        shapes=shapes,
        setup=chosen.setup,
        timeout=timeout,
    )
    try:
        if axis_name:
            card = "CPU"
            order = find_order(axis_name=axis_name)
        else:
            from samesum.torch_backend import Ranks

            with Ranks(world_size, device=chosen.device) as ranks:
                card = ranks.run(lambda group: group.channel.device_name)[0]
                order = find_order(ranks=ranks)
    except AssertionError as error:
        raise RankError(str(error)) from None
    if is_first_process() and as_json:
        dependence = {name: getattr(order, name) for name in ("depends_on_position", "depends_on_size")}
        context = {"collective": collective, "ranks": world_size, "dtype": dtype, "order": order.name, **dependence}
        print(record_text("reveal", card, list(map(_row, order.observed)), **context), end="")
    elif is_first_process():
        _print(order, dtype)
