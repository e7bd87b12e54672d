"""Gives a command the shared options as flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from samesum.options import Options

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def with_options(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces a command's first parameter, an `Options`, by that class's flags."""
    shared = {name: flag for name, flag in inspect.signature(Options).parameters.items() if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def expanded(**flags: Any) -> None:
            command(Options(**{name: flags.pop(name) for name in shared}), **flags)

        parameters = [*own, *shared.values()]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return expanded

    return decorate
