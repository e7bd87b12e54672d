"""Gives a model in 16 bits the fp32 `A_log` of its checkpoint.

Qwen3.5 is published with that tensor in fp32. The engine keeps it so, and transformers rounds it as it loads the model.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache

from samesum.core.errors import InputError, warn
from samesum.core.model.names import our_name
from samesum.core.model.source import CONFIG, Source, is_hub_name
from samesum.core.model.spec import ModelSpec
from samesum.core.model.spec.token_mixers.gated_delta import DECAY_RATES
from samesum.core.model.storage import Stored, stored_tensors


def _tensors_in_files(model: Any) -> dict[str, Stored]:
    """Return the tensors of the files that a model was loaded from, or none if they are not on this machine."""
    name = model.name_or_path
    folder = Path(name) if name else None
    if is_hub_name(name):
        config = try_to_load_from_cache(name, CONFIG, revision=getattr(model.config, "_commit_hash", None))
        folder = Path(config).parent if isinstance(config, str) else None
    try:
        return stored_tensors(Source(folder)) if folder else {}
    except InputError:
        return {}


def restore_decay_rates(model: Any, spec: ModelSpec) -> None:
    """Undo the rounding of each frozen `A_log`, and warn of one that is trained.

    That one keeps its dtype, because FSDP needs one dtype for all trained parameters. A value that is not the rounded
    one of the checkpoint was changed on purpose, and stays.
    """
    narrow = {
        our_name(name, spec.renamings): parameter
        for name, parameter in model.named_parameters()
        if name.endswith(DECAY_RATES) and parameter.dtype.itemsize < 4 and not parameter.is_meta
        if not hasattr(parameter, "full_tensor")  # a DTensor holds only a shard
    }
    if not narrow:
        return
    is_left_rounded = False
    for name, stored in _tensors_in_files(model).items():
        parameter = narrow.get(our_name(name, spec.renamings))
        if parameter is None:
            continue
        exact = torch.from_numpy(np.array(stored.mapped(), np.float32)).to(parameter.device)
        if torch.equal(exact, parameter.float()) or not torch.equal(exact.to(parameter.dtype), parameter):
            continue
        if parameter.requires_grad:
            is_left_rounded = True
        else:
            parameter.data = exact
    if is_left_rounded:
        warn(
            f"transformers has rounded the fp32 {DECAY_RATES} of {model.name_or_path}, and an engine does not; "
            "call engine.load_weights(model) before it first samples, or load the model in float32 and use autocast"
        )
