"""A family turns a config into a spec. Ours are the files in `families`, and other packages can add theirs."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from samesum.core.errors import InputError
from samesum.core.model import multimodal
from samesum.core.model.config import Config
from samesum.core.model.spec import ModelSpec, Renamings, require_part

ENTRY_POINTS = "samesum.families"
_BUILT_IN = "samesum.core.model.families"


@dataclass(frozen=True, kw_only=True)
class PeftNames:
    """How a family's adapters are named in PEFT, where that differs from our names.

    Attributes:
        in_model: Pairs for `re.sub` that lead from our names to the modules of transformers' model.
        in_file: Pairs that lead on from those to the tensors in an adapter's file.
        stacks_experts: Whether the file must hold the experts stacked. For most families PEFT stacks them as it loads
            a file that has them apart, which is vLLM's usual form too.
    """

    in_model: Renamings = ()
    in_file: Renamings = ()
    stacks_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family of models: how to turn its config.json into a `ModelSpec`.

    Attributes:
        model_type: The value of `model_type` in config.json.
        architecture: The name of its class in transformers, with or without "ForCausalLM".
        read: The function that builds the spec.
        defaults: The values that transformers assumes for fields that a config leaves out.
        handles: The fields that `read` takes care of, and that `Config` would otherwise refuse.
        text_part_of: The `model_type` of a multimodal model whose `text_config` is of this family, if any.
            The spec then finds its tensors under `language_model` too, and ignores a `vision_tower` and a
            `multi_modal_projector`. `read` names any other parts in the spec's `ignored`.
        peft_names: The names under which a trained adapter is saved.
    """

    model_type: str
    architecture: str
    read: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    handles: tuple[str, ...] = ()
    text_part_of: str | None = None
    peft_names: PeftNames = field(default_factory=PeftNames)


_registered: dict[str, Family] = {}


@cache
def _built_in() -> dict[str, Family]:
    """Import every file in `families`, and return their families by `model_type`."""
    modules = pkgutil.iter_modules(import_module(_BUILT_IN).__path__)
    families = [import_module(f"{_BUILT_IN}.{module.name}").FAMILY for module in modules]
    return {family.model_type: family for family in families}


def register(family: Family) -> Family:
    """Make a family known to this process, in place of any with the same `model_type`, and return it.

    Ranks receive the spec, so they need no family. Anything but a `Family` raises an `InputError`.
    """
    if not isinstance(family, Family):
        raise InputError(f"the family is a {type(family).__name__}; give a samesum.families.Family")
    _registered[family.model_type] = family
    return family


def _find(model_type: Any) -> Family:
    """Return the family for a `model_type`: a registered one, a built-in one, or one from an installed package."""
    known = _built_in() | _registered
    known = {family.text_part_of: family for family in known.values() if family.text_part_of} | known
    if isinstance(model_type, str) and model_type in known:
        return known[model_type]
    installed = entry_points(group=ENTRY_POINTS)
    for entry in installed:
        if entry.name == model_type:
            return register(entry.load())
    names = ", ".join(sorted(known.keys() | installed.names))
    raise InputError(
        f"model_type {model_type!r} is not supported; use one of {names}, "
        "or register a family, as docs/architecture.md shows under 'A family'"
    )


def peft_names_of(model_type: str) -> PeftNames:
    """Return PEFT's names for a `model_type`. A multimodal model has its text part under `language_model`."""
    family = _find(model_type)
    if model_type == family.model_type:
        return family.peft_names
    return replace(family.peft_names, in_model=(*family.peft_names.in_model, *multimodal.IN_MODEL))


def _classes(family: Family, *, is_multimodal: bool) -> list[str]:
    """Return the classes of transformers that a family's config may name as its architecture, the usual one first."""
    stem = family.architecture.removesuffix("ForCausalLM").removesuffix(multimodal.ARCHITECTURE_SUFFIX)
    if is_multimodal or family.architecture.endswith(multimodal.ARCHITECTURE_SUFFIX):
        return [stem + multimodal.ARCHITECTURE_SUFFIX, f"{stem}Model"]
    return [f"{stem}ForCausalLM", f"{stem}Model", f"{stem}TextModel"]


def read_spec(fields: Mapping[str, Any], layers: int | None = None) -> ModelSpec:
    """Return the spec for the contents of a config.json. `layers` replaces its layer count, if given."""
    family = _find(fields.get("model_type"))
    is_multimodal = fields["model_type"] != family.model_type
    text_fields = multimodal.text_fields(fields) if is_multimodal else fields
    layer_count = {"num_hidden_layers": layers} if layers else {}
    config = Config({**family.defaults, **text_fields, **layer_count}, handled=family.handles)
    classes = _classes(family, is_multimodal=is_multimodal)
    for architecture in fields.get("architectures") or ():
        if str(architecture).lower() not in map(str.lower, classes):
            raise InputError(f"architecture {architecture!r} is not supported; use {classes[0]}")
    spec = require_part("what the family read", family.read(config), ModelSpec)
    # transformers may keep the multimodal model's names when it saves the text part alone.
    return multimodal.as_text_part(spec) if family.text_part_of else spec


def with_layers(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of a config.json, changed to the spec's layer count, as `--layers` needs."""
    if text_config := fields.get("text_config"):
        return fields | {"text_config": with_layers(text_config, spec)}
    changed = fields | {"num_hidden_layers": spec.layers}
    for name in ("layer_types", "no_rope_layers"):
        if by_layer := fields.get(name):
            changed[name] = (by_layer * spec.layers)[: spec.layers]
    return changed
