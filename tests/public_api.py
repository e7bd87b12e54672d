"""Lists what users may rely on. `python -m tests.public_api` adds what is new to the pinned list."""

import inspect
import json
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import typer

PINNED = Path(__file__).with_name("data") / "public_api.json"
MODULES = (
    "",
    "core",
    "families",
    "interop",
    "jax_reference",
    "torch_backend",
    "torch_backend.nn",
    "testing",
    "verify",
    "experiments",
)
NOT_PROMISED = re.compile(r"\.nn\.Batch(?!\.of$)|\.extra_repr$|\.run_job$|\.GRPOConfig\.")


def _parameters(function):
    """One that may be given by place has its place."""
    found = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, parameter.name)
        given = "a function" if inspect.isfunction(parameter.default) else parameter.default
        default = "" if given is parameter.empty else f"={given!r}"
        found.append(
            f"{place}:{name}{default}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else name + default
        )
    return found


def _of_class(name, kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("samesum")]
    members = {key: value for base in ours for key, value in vars(base).items()}
    found = {name: _parameters(kind) if members.keys() & {"__init__", "__new__"} else []}
    attributes = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    for key in (*attributes, *members):
        if not key.startswith("_") or key == "__call__":
            value = getattr(kind, key, None)
            found[f"{name}.{key}"] = _parameters(value) if inspect.isroutine(value) and callable(value) else []
    return found


def _flags(command, path):
    found = {path: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]}
    for name, inner in getattr(command, "commands", {}).items():
        found |= _flags(inner, f"{path} {name}")
    return found


def current(modules=(*MODULES, "integrations.lm_eval", "integrations.transformers", "integrations.trl")):
    """By name, its parameters or flags."""
    found = _flags(typer.main.get_command(import_module("samesum.cli.app").app), "samesum")
    for module in (import_module(f"samesum.{name}".rstrip(".")) for name in modules):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                found |= _of_class(name, value)
            else:
                found[name] = _parameters(value) if callable(value) else []
    return {name: parts for name, parts in found.items() if not NOT_PROMISED.search(name)}


def lacking(wanted, found):
    names = [name for name in wanted if name not in found]
    return names + [
        f"{name}: {part}" for name in wanted for part in wanted[name] if part not in found.get(name, [part])
    ]


if __name__ == "__main__":
    pinned, now = json.loads(PINNED.read_text()), current()
    merged = {name: list(dict.fromkeys(pinned.get(name, []) + now.get(name, []))) for name in sorted(pinned | now)}
    PINNED.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in merged.items()) + "\n}\n")
