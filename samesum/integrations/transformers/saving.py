"""Makes `save_pretrained` keep the angles that `max_model_len` chose for a patched model with LongRoPE."""

from functools import partial
from pathlib import Path
from typing import Any

from samesum.core.model.context import with_chosen_angles
from samesum.core.model.spec import ModelSpec
from samesum.core.training.trained_context import CONTEXT_ATTRIBUTE, save_context

_SPEC_ATTRIBUTE = "_samesum_spec_to_save"


def _save_adapter_contexts(model: Any, folder: Path, spec: ModelSpec, options: dict[str, Any]) -> None:
    """Write the context beside each adapter that will be saved. PEFT gives all but the default a subfolder."""
    if not options.get("is_main_process", True):
        return
    is_peft_model = hasattr(model, "get_base_model")
    names = (options.get("selected_adapters") or model.peft_config) if is_peft_model else ["default"]
    for name in names:
        save_context(folder if name == "default" else folder / name, spec)


def _save_pretrained(model: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
    """Stand in for `save_pretrained`. A whole model has its angles in its config, and an adapter in a file."""
    save = partial(type(model).save_pretrained, model, save_directory, *arguments, **options)
    spec = getattr(model, _SPEC_ATTRIBUTE, None)
    if spec is None:  # PEFT's model keeps this function after `unpatch`
        return save()
    if getattr(model, "peft_config", None):
        _save_adapter_contexts(model, Path(save_directory), spec, options)
        return save()
    parameters = model.config.rope_parameters
    model.config.rope_parameters = with_chosen_angles({"rope_parameters": parameters}, spec)["rope_parameters"]
    try:
        return save()
    finally:
        model.config.rope_parameters = parameters


def keep_angles(model: Any, wrapper: Any, spec: ModelSpec) -> None:
    """Make the saves of a model keep the spec's angles, if it has a choice. `wrapper` is PEFT's model, or `model`."""
    if spec.long_context is None:
        forget_angles(model)
        return
    setattr(model, _SPEC_ATTRIBUTE, spec)
    setattr(model, CONTEXT_ATTRIBUTE, spec.context)
    for saver in (model, wrapper):
        vars(saver).setdefault("save_pretrained", partial(_save_pretrained, saver))


def forget_angles(model: Any) -> None:
    """Undo `keep_angles`."""
    vars(model).pop(_SPEC_ATTRIBUTE, None)
    vars(model).pop(CONTEXT_ATTRIBUTE, None)
    if getattr(vars(model).get("save_pretrained"), "func", None) is _save_pretrained:
        del model.save_pretrained
