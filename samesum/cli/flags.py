"""Gives a command the shared options as flags."""

import copy
import functools
import inspect
import shlex
from collections.abc import Callable
from typing import Annotated, Any, get_args

from typer import Option, Typer

from samesum.core.errors import InputError
from samesum.core.launchers import take_for_command
from samesum.options import Options

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _hidden_from_help(flag: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(flag.annotation)
    option = copy.copy(option)
    option.hidden = True
    return flag.replace(annotation=Annotated[kind, option])


def with_options(
    *, without: tuple[str, ...] = (), hidden: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace a command's first parameter, an `Options`, by that class's flags.

    The `hidden` ones are for the command to refuse by name, so its help leaves them out.
    """
    shared = {name: flag for name, flag in inspect.signature(Options).parameters.items() if name not in without}
    shared |= {name: _hidden_from_help(shared[name]) for name in hidden}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *command_flags = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def expanded(**flags: Any) -> None:
            options = Options(**{name: flags.pop(name) for name in shared})
            take_for_command(options.launcher)
            command(options, **flags)

        parameters = [*command_flags, *shared.values()]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return expanded

    return decorate


def options_from(flags: str, base: Options) -> Options:
    """Return `base` with the changes that a text of flags asks for, like "--tp 2"."""
    parsed: list[Options] = []
    app = Typer(add_completion=False)
    app.command()(with_options()(lambda options: parsed.append(options)))
    try:
        words = shlex.split(flags)
    except ValueError as error:
        raise InputError(f"cannot read the flags {flags!r}: {error}") from None
    try:
        app(words, prog_name="a run's flags:", default_map=vars(base))
    except SystemExit:  # also after a success
        if not parsed:
            raise
    return parsed[0]
