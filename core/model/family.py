"""A family turns a config into a spec. Ours are the files in `families`, and other packages can add theirs."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from samesum.core.errors import InputError
from samesum.core.model.config import Config
from samesum.core.model.spec import ModelSpec, require_part

ENTRY_POINTS = "samesum.families"
_BUILT_IN = "samesum.core.model.families"


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    architecture: str  # its class in transformers, with or without "ForCausalLM"
    read: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for a field that is left out
    handles: tuple[str, ...] = ()  # fields that `read` takes care of, and `Config` would otherwise refuse
    text_part_of: str | None = None  # the `model_type` whose `text_config` is of this family


_registered: dict[str, Family] = {}


@cache
def _built_in() -> dict[str, Family]:
    names = (module.name for module in pkgutil.iter_modules(import_module(_BUILT_IN).__path__))
    return {family.model_type: family for family in (import_module(f"{_BUILT_IN}.{name}").FAMILY for name in names)}


def register(family: Family) -> Family:
    """For this process, in place of any family with the same `model_type`. Ranks get the spec, and need no family."""
    if not isinstance(family, Family):
        raise InputError(f"the family is a {type(family).__name__}; give a samesum.families.Family")
    _registered[family.model_type] = family
    return family


def _find(model_type: Any) -> Family:
    known = _built_in() | _registered
    known = {family.text_part_of: family for family in known.values() if family.text_part_of} | known
    if isinstance(model_type, str) and model_type in known:
        return known[model_type]
    installed = entry_points(group=ENTRY_POINTS)
    for entry in installed:
        if entry.name == model_type:
            return register(entry.load())
    names = ", ".join(sorted(known.keys() | installed.names))
    raise InputError(f"model_type {model_type!r} is not supported; use one of {names}, or register a family")


def _text_part(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := fields.get("text_config") or {}, dict):
        raise InputError(f"text_config is {text!r:.80}; use an object")
    outer = {name: fields[name] for name in ("dtype", "torch_dtype", "tie_word_embeddings") if name in fields}
    return text | {name: value for name, value in outer.items() if value is not None}


def read_spec(fields: Mapping[str, Any], layers: int | None = None) -> ModelSpec:
    """From the contents of a config.json, with another count of `layers` if one is given."""
    family = _find(fields.get("model_type"))
    is_part = fields["model_type"] != family.model_type
    own = {**family.defaults, **(_text_part(fields) if is_part else fields)}
    config = Config(own | ({"num_hidden_layers": layers} if layers else {}), handled=family.handles)
    ends = ("ForConditionalGeneration", "Model") if is_part else ("ForCausalLM", "Model", "TextModel")
    classes = [family.architecture.removesuffix("ForCausalLM") + end for end in ends]
    for architecture in fields.get("architectures") or ():
        if str(architecture).lower() not in map(str.lower, classes):
            raise InputError(f"architecture {architecture!r} is not supported; use {classes[0]}")
    return require_part("what the family read", family.read(config), ModelSpec)


def with_layers(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """A config.json for `--layers`."""
    if text := fields.get("text_config"):
        return fields | {"text_config": with_layers(text, spec)}
    cut = fields | {"num_hidden_layers": spec.layers}
    if kinds := fields.get("layer_types"):
        cut["layer_types"] = (kinds * spec.layers)[: spec.layers]
    return cut
