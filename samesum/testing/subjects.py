"""Runs a user's function on ranks, with a deadline for each case."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self
from unittest import SkipTest

from samesum.core.errors import InputError, RankError

DEFAULT_DEADLINE = 60.0  # seconds for a case, with any compilation

_CALLS: dict[str, "Call"] = {}  # in a rank's process


class Call:
    """A user's function, bound to its rank's group and to the result of `setup` if there is one."""

    def __init__(self, fn: Callable[..., Any], group: Any, setup: Callable[[Any], Any] | None) -> None:
        self._fn = fn
        self._last_arguments = (group,) if setup is None else (group, setup(group))

    def __call__(self, *inputs: Any, shapes: Sequence[Sequence[int]]) -> list[Any]:
        """Call the function, assert that its results have these shapes, and return copies of them."""
        returned = self._fn(*inputs, *self._last_arguments)
        results: Sequence[Any]
        if returned is None:  # the function has worked in place
            results = inputs[: len(shapes)]
        elif isinstance(returned, tuple | list):
            results = returned
        else:
            results = [returned]
        actual = [_describe(x) for x in results]
        expected = [f"{inputs[0].dtype}{list(shape)}" for shape in shapes]
        if actual != expected:
            message = f"the function gave {', '.join(actual)}; expected {', '.join(expected)}"
            raise AssertionError(message.replace("torch.", ""))
        return [x.clone() for x in results]


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "is_cuda") else f"a {type(x).__name__}"


def require_device(device: str) -> None:
    """Skip the running test if `device` is "cuda" and there is no GPU."""
    import torch

    if device == "cuda" and not torch.cuda.device_count():
        raise SkipTest("needs a GPU")


class Subject:
    """The function under test, set up on every rank for the length of a `with` block.

    It runs on `ranks` if they are passed, whose device then overrides `device`. Otherwise it starts ranks of its own.
    """

    def __init__(
        self, fn: Callable[..., Any], world_size: int, device: str, setup: Any, ranks: Any, timeout: float
    ) -> None:
        from samesum.torch_backend import Ranks

        if not callable(fn):
            raise InputError(f"the function is {fn!r:.40}; give a callable")
        self.device = ranks.device if ranks else device
        self._key = uuid.uuid4().hex
        require_device(self.device)
        self._ranks = ranks or Ranks(world_size, device=device)
        self._owns_ranks = ranks is None
        self._options: dict[str, Any] = {"world_size": world_size, "timeout": timeout}
        self._fn = fn
        self._setup = setup
        self._timeout = timeout
        self._alive = False  # whether the last job succeeded

    def __enter__(self) -> Self:
        # The jobs are pickled, so they use locals and not `self`.
        key = self._key
        fn = self._fn
        setup = self._setup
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
        """Return each rank's `job(call, group)`. Any failure becomes an AssertionError that starts with `what`."""
        key = self._key
        return self._run(what, lambda group: job(_calls()[key], group))


def _calls() -> dict[str, Call]:
    """Return this process's table of calls.

    A job travels with copies of the globals that it names, so it must reach the rank's table through a function.
    """
    return _CALLS
