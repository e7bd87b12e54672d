"""Finds a PEFT adapter's config and tensors: in a folder, on the hub, in a model of PEFT, or in a state dict."""

import math
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samesum.core.adapters.peft_config import PeftConfig, config_from, read_config
from samesum.core.adapters.peft_tensors import PREFIX
from samesum.core.arrays import named_arrays
from samesum.core.errors import InputError, placed
from samesum.core.model.source import ADAPTER_CONFIG, Source, is_hub_name, on_hub
from samesum.core.model.storage import require_tensor, tensors_in
from samesum.core.numerics.constants import fp32

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
_CONFIG_ATTRIBUTE = "adapter_config"


class PeftAdapter(NamedTuple):
    """An adapter's checked config, and its tensors under the names that it came with."""

    config: PeftConfig
    tensors: Iterable[tuple[str, np.ndarray]]


def with_config(tensors: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict of an adapter's tensors that also carries the fields of its adapter_config.json.

    They are an attribute of an `OrderedDict`, because `torch.load` reads that, and refuses any class of ours.
    """
    state_dict = OrderedDict(tensors)
    setattr(state_dict, _CONFIG_ATTRIBUTE, fields)
    return state_dict


def find_adapter(name: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Return the source of an adapter that is a folder, or has a name on the hub."""
    name = os.fspath(name)
    path = Path(name).expanduser().absolute()
    if name and path.is_dir():
        if revision not in (None, "main"):
            raise InputError(f"{name} is a folder, and only an adapter on the hub has a revision; drop it")
        return Source(path)
    if not is_hub_name(name):
        raise InputError(f"no adapter {name!r}: give the folder with its {ADAPTER_CONFIG}, or a hub name like org/name")
    return on_hub(name, revision or "main")


def _config_fields(source: Source) -> dict[str, Any]:
    fields = source.json(ADAPTER_CONFIG)
    if fields is None:
        raise InputError(f"{source.folder} has no {ADAPTER_CONFIG}; give a folder that PEFT's save_pretrained wrote")
    return fields


def base_model(source: Source) -> tuple[str, str | None]:
    """Return the name and the revision of the model that an adapter was made for."""
    fields = _config_fields(source)
    name = fields.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise InputError(
            f"the {ADAPTER_CONFIG} in {source.folder} has no base_model_name_or_path; "
            "open the base model, and give the adapter to load_adapter or --lora-modules"
        )
    revision = fields.get("revision")
    return name, str(revision) if revision else None


def stored_arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor of a safetensors file, unread. All are views of one memory map, which keeps the file open."""
    tensors = tensors_in(path)
    file_bytes = np.memmap(path, np.uint8, "r")
    for name in tensors:
        yield name, require_tensor(tensors, name).view_of(file_bytes)


def in_folder(source: Source) -> PeftAdapter:
    """Return the adapter in a folder. The config is checked first, so one that we refuse costs no download."""
    fields = _config_fields(source)
    with placed(ADAPTER_CONFIG):
        config = read_config(fields)
    path = source.find(ADAPTER_WEIGHTS)
    if path is None:
        is_pickled = (source.folder / _PICKLED_WEIGHTS).exists()
        remedy = f"; {_PICKLED_WEIGHTS} is pickled and is not read, so save it again with PEFT" if is_pickled else ""
        raise InputError(f"{source.folder} has no {ADAPTER_WEIGHTS}{remedy}")
    return PeftAdapter(config, stored_arrays(path))


def _scales_in(model: Any, adapter_name: str) -> dict[str, float]:
    """Return the scale with which each of a model's modules applies an adapter now."""
    scales = {}
    for name, module in model.named_modules():
        if "lora_A" in dict(module.named_children()) and adapter_name in module.scaling:
            scale = fp32(module.scaling[adapter_name])
            if not math.isfinite(scale):
                raise InputError(f"the scale of {name} is not finite in float32")
            scales[name.removeprefix(PREFIX)] = scale
    return scales


def _in_model(model: Any) -> PeftAdapter:
    """Return the active adapter of a model of PEFT, or of a model of transformers that has loaded one."""
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InputError(f"the model has {len(active)} active adapters; choose one with set_adapter")
    config = config_from(model.peft_config[active[0]])._replace(scales=_scales_in(model, active[0]))
    tensors = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if ".lora_" in name and active[0] in name.partition(".lora_")[2].split(".")[1:2]
    }
    return PeftAdapter(config, named_arrays(tensors))


def in_memory(weights: Any, settings: object = None, fallback: PeftConfig | None = None) -> PeftAdapter:
    """Return the adapter of a model of PEFT, or that of a state dict.

    A state dict lacks the scale. That comes from `settings`, or from the trainer that made it, or else from `fallback`.
    """
    if hasattr(weights, "peft_config"):
        if settings is not None:
            raise InputError("a model of PEFT has its own settings; drop lora")
        return _in_model(weights)
    if settings is not None:
        return PeftAdapter(config_from(settings), named_arrays(weights))
    fields = getattr(weights, _CONFIG_ATTRIBUTE, None)
    config = fallback if fields is None else read_config(fields)
    if config is None:
        raise InputError("a state dict does not hold its alpha; add lora=LoRA(r=..., alpha=...), or PEFT's LoraConfig")
    return PeftAdapter(config, named_arrays(weights))
