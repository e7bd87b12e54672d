"""Loads a checkpoint as a model of transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.context import with_chosen_angles
from samesum.core.model.family import with_layers
from samesum.core.model.names import ALL_EXPERTS, our_name, parts_of_joined
from samesum.core.model.presets import config_of
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import tensor_shapes
from samesum.core.model.tied_head import stored_name
from samesum.core.numerics.formats import dtype_name
from samesum.torch_backend.arrays import to_torch


def preset_config(spec: ModelSpec) -> Any:
    """Return the config of transformers for a preset, which has no config file."""
    return transformers.AutoConfig.for_model(**config_of(spec), attn_implementation="sdpa")


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers' warnings and progress bars. We have already given our own about the checkpoint."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@torch.no_grad()
def _with_dummy_weights(model: Any, checkpoint: Checkpoint) -> Any:
    """Fill `model` with the checkpoint's dummy weights, and return it."""
    our_shapes = dict(tensor_shapes(checkpoint.spec))
    for theirs, parameter in model.state_dict(keep_vars=True).items():
        if stored_name(checkpoint.spec, theirs) != theirs:
            continue  # it shares its parameter with that other tensor
        name = our_name(theirs, checkpoint.spec.renamings)
        names = parts_of_joined(name)
        if parameter.dim() == 3 and name not in our_shapes:  # transformers stacks all experts in one tensor
            parent, _, last = name.rpartition(".")
            names = [f"{parent}.{e}.{part}.weight" for e in range(len(parameter)) for part in ALL_EXPERTS.get(last, ())]
        if not (names and our_shapes.keys() >= set(names)):
            raise InputError(f"there are no dummy weights for transformers' {theirs}; use a checkpoint")
        values = np.concatenate([checkpoint.read(x, dtype_name(parameter.dtype)) for x in names])
        parameter.copy_(to_torch(values).view_as(parameter))
    return model


def load_model(checkpoint: Checkpoint, dtype: str) -> Any:
    """Return transformers' model in eval mode. It reads the files by itself, so a fault of our reader shows too."""
    spec = checkpoint.spec
    fields = with_chosen_angles(checkpoint.fields, spec)
    if fields and fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no model_type {fields['model_type']!r}")
    attention = "eager" if any(attention.sinks for attention in spec.attentions) else "sdpa"
    options = {"dtype": getattr(torch, dtype), "attn_implementation": attention, "trust_remote_code": False}
    with _quietly():
        try:
            config = transformers.AutoConfig.for_model(**with_layers(fields, spec)) if fields else preset_config(spec)
        except (StrictDataclassError, ValueError) as error:
            raise InputError(f"transformers refuses the config: {' '.join(str(error).split())}") from None
        is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto_model = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
        if checkpoint.files:
            return auto_model.from_pretrained(checkpoint.folder, config=config, use_safetensors=True, **options).eval()
        return _with_dummy_weights(auto_model.from_config(config, **options), checkpoint).eval()
