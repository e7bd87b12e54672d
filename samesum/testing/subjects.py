"""A user's function on ranks, with a deadline for each case."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self
from unittest import SkipTest

from samesum.core.errors import InputError, RankError

DEFAULT_DEADLINE = 60.0  # seconds for a case, with any compilation

_CALLS: dict[str, "Call"] = {}  # in a rank's process


class Call:
    """The function with its group, and with the result of `setup` if there is one."""

    def __init__(self, fn: Callable[..., Any], group: Any, setup: Callable[[Any], Any] | None) -> None:
        self._fn, self._last_arguments = fn, (group,) if setup is None else (group, setup(group))

    def __call__(self, *inputs: Any, shapes: Sequence[Sequence[int]]) -> list[Any]:
        """Copies of the results, which must have these shapes. A function that returns None has worked in place."""
        returned = self._fn(*inputs, *self._last_arguments)
        results = (
            inputs[: len(shapes)]
            if returned is None
            else returned
            if isinstance(returned, tuple | list)
            else [returned]
        )
        got, wanted = [_describe(x) for x in results], [f"{inputs[0].dtype}{list(shape)}" for shape in shapes]
        if got != wanted:
            raise AssertionError(
                f"the function gave {', '.join(got)}; expected {', '.join(wanted)}".replace("torch.", "")
            )
        return [x.clone() for x in results]


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "is_cuda") else f"a {type(x).__name__}"


def require_device(device: str) -> None:
    import torch

    if device == "cuda" and not torch.cuda.device_count():
        raise SkipTest("needs a GPU")


class Subject:
    """On `ranks` if they are given, whose device then counts, and otherwise on ranks of its own."""

    def __init__(
        self, fn: Callable[..., Any], world_size: int, device: str, setup: Any, ranks: Any, timeout: float
    ) -> None:
        from samesum.torch_backend import Ranks

        if not callable(fn):
            raise InputError(f"the function is {fn!r:.40}; give a callable")
        self.device, self._key = ranks.device if ranks else device, uuid.uuid4().hex
        require_device(self.device)
        self._ranks, self._owns_ranks = ranks or Ranks(world_size, device=device), ranks is None
        self._options: dict[str, Any] = {"world_size": world_size, "timeout": timeout}
        self._parts, self._timeout, self._alive = (fn, setup), timeout, False

    def __enter__(self) -> Self:
        key, (fn, setup) = self._key, self._parts
        try:
            # Starting the ranks, and importing what the functions need, counts towards no deadline.
            self._ranks.run(lambda _: len([fn, setup]), **self._options)
            self._run("set-up", lambda group: _calls().update({key: Call(fn, group, setup)}))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        key = self._key
        if self._owns_ranks:
            self._ranks.close()
        elif self._alive:
            with suppress(RankError):
                self._ranks.run(lambda _: _calls().pop(key) and None, **self._options)

    def _run(self, what: str, job: Callable[[Any], Any]) -> list[Any]:
        self._alive = False
        try:
            results = self._ranks.run(job, deadline=self._timeout, **self._options)
        except (RankError, InputError) as error:
            raise AssertionError(f"{what}: {error}".replace(" raised AssertionError", "")) from error
        self._alive = True
        return results

    def run(self, what: str, job: Callable[[Call, Any], Any]) -> list[Any]:
        """`job(call, group)` by rank. Any failure is an AssertionError that starts with `what`."""
        key = self._key
        return self._run(what, lambda group: job(_calls()[key], group))


def _calls() -> dict[str, Call]:
    """A job travels with copies of the globals that it names, so it reaches the rank's own through a function."""
    return _CALLS
