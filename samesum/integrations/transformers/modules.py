"""Finds a model's modules, and refuses whatever would make it compute something other than the engine does."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from samesum.core.adapters.names import why_not_adaptable
from samesum.core.errors import InputError
from samesum.core.model.family import read_spec
from samesum.core.model.names import joined_shapes, our_name, stacked_experts
from samesum.core.model.spec import BlockSpec, GatedDeltaMixer, ModelSpec
from samesum.core.model.spec.token_mixers.latent import ABSORBED
from samesum.core.model.tensors import HEAD, SELECTION_BIAS, Shape, norm_names
from samesum.integrations.transformers import layers
from samesum.integrations.transformers.peft import is_lora_layer, lora_fault, without_fsdp

_TORCH_CLASSES = (nn.Linear, nn.Conv1d, nn.Embedding, nn.ModuleList, nn.SiLU)  # those that a patched model may hold
# The names under which torch's activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")
_NOISE = {"attention_dropout": "dropout", "jitter_noise": "noise in its router", "neftune_noise_alpha": "noise"}
_LORA_TENSOR = re.compile(r"\.lora_[^.]+\.")


class PatchTarget(NamedTuple):
    """Names a module to patch, the function that replaces its `forward`, and the spec which that function takes."""

    module: Any
    forward: Callable[..., Any]
    spec: BlockSpec | ModelSpec


def unwrapped(module: Any) -> Any:
    """Return the module inside any wrappers of activation checkpointing and torch.compile."""
    for name in _WRAPPED:
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module


def count_parameters(model: nn.Module) -> int:
    """Count the model's parameters, with tied ones as one. `parameters` is slower, as it also makes their names."""
    identities: set[int] = set()
    modules: list[Any] = [model]
    while modules:
        if (module := modules.pop()) is not None:
            identities.update(map(id, module._parameters.values()))
            modules += module._modules.values()
    return len(identities - {id(None)})


def decoder_of(model: Any) -> Any:
    """Return the module that holds a causal LM's embedding, layers and last norm."""
    return getattr(model.model, "language_model", model.model)


def spec_of(model: Any) -> ModelSpec:
    """Read the spec from a model's config. Raises `InputError` unless it is a causal LM that the engine computes."""
    kind = without_fsdp(type(model))
    if not (kind.__module__.startswith("transformers.models.") and hasattr(model, "lm_head")):
        raise InputError(f"the model is a {kind.__name__}; give a causal LM of transformers, before it is wrapped")
    return read_spec(model.config.to_dict() | {"architectures": [kind.__name__]})


def require_tensors(model: nn.Module, spec: ModelSpec) -> None:
    """Raise `InputError` unless the model has exactly the spec's parameters in their shapes, beside adapters."""
    # transformers stacks a layer's experts, where the spec lists tensors for each expert.
    wanted: dict[str, Shape] = {name: shape for name, shape in joined_shapes(spec).items() if ".experts." not in name}
    wanted |= {name: shape for name, shape, _ in stacked_experts(spec)}
    wanted[HEAD] = (spec.vocabulary, spec.width)
    selection_biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(SELECTION_BIAS)]
    for name, parameter in (*model.named_parameters(remove_duplicate=False), *selection_biases):
        if _LORA_TENSOR.search(name) or (spec.ignored and re.match(spec.ignored, our_name(name, ()))):
            continue
        shape = wanted.pop(our_name(name.replace(".base_layer", ""), spec.renamings), None)
        if shape != parameter.shape:
            expected = "no such tensor" if shape is None else list(shape)
            raise InputError(f"{name} has shape {list(parameter.shape)}, but by its config the engine has {expected}")
    if wanted:
        raise InputError(f"the model lacks {min(wanted)}")


def parts_of(model: Any, spec: ModelSpec) -> Iterator[PatchTarget]:
    """Yield each module whose `forward` the patch replaces, apart from the model itself and its decoder."""
    decoder = decoder_of(model)
    if len(decoder.layers) != spec.layers:
        raise InputError(
            f"the model has {len(decoder.layers)} layers, not {spec.layers}; mend its config, and patch it"
        )
    yield PatchTarget(unwrapped(decoder.embed_tokens), layers.embedding, spec)
    for layer, block in zip(map(unwrapped, decoder.layers), spec.blocks, strict=True):
        for name in norm_names(block).values():
            yield PatchTarget(unwrapped(getattr(layer, name)), layers.norm, block)
        if isinstance(block.token_mixer, GatedDeltaMixer):
            yield PatchTarget(unwrapped(layer.linear_attn), layers.gated_delta, block)
        else:
            yield PatchTarget(unwrapped(layer.self_attn), layers.attention, block)
        feed_forward = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        forward = layers.interleaved_experts if spec.interleaved_experts else layers.feed_forward
        yield PatchTarget(unwrapped(feed_forward), forward, block)
    yield PatchTarget(unwrapped(decoder.norm), layers.norm, spec)
    yield PatchTarget(unwrapped(model.lm_head), layers.head, spec)


def _defined_in(function: object) -> str:
    """Return the name of the Python module that defines a function or a partial's function, or "" if there is none."""
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_patched(module: nn.Module) -> bool:
    """Return whether this package has replaced the module's `forward`."""
    return _defined_in(vars(module).get("forward")).startswith(__package__)


def _has_foreign_hook(module: nn.Module) -> bool:
    """Return whether the module has a hook that is not from transformers, whose own hooks only record."""
    tables = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    if not any(tables):
        return False
    return any(not _defined_in(hook).startswith("transformers.") for hooks in tables for hook in hooks.values())


@lru_cache(maxsize=1024)
def _class_fault(kind: type, known_sources: tuple[str, ...]) -> str | None:
    """Do as `_fault`, for what follows from a module's class alone."""
    kind = without_fsdp(kind)
    if kind.__module__.startswith("peft."):
        purpose = "modules_to_save" if kind.__name__ == "ModulesToSaveWrapper" else f"{kind.__module__}.{kind.__name__}"
        return f"is wrapped by PEFT's {purpose}, and the engine applies only plain LoRA"
    if kind not in _TORCH_CLASSES and kind.__module__ not in known_sources:
        return f"is a {kind.__module__}.{kind.__name__}, which the engine does not compute"
    return None


def _fault(module: nn.Module, known_sources: tuple[str, ...], is_called: bool) -> str | None:
    """Return why the patch cannot take this module, as words to follow its name, or None if it can.

    `known_sources` are the Python modules that its class may come from. `is_called` says whether the patched model
    still calls it, and so runs its hooks.
    """
    kind: type = type(module)
    if fault := _class_fault(kind, known_sources):
        is_dropout = is_called and without_fsdp(kind) is nn.Dropout  # as in Phi's layers
        if not is_dropout:
            return fault
        if module.p:
            return "has dropout, which the engine has not; set its p to 0"
    attributes = vars(module)
    if "forward" in attributes and not is_patched(module):
        return "has a forward of another library, as from a device_map or fused kernels; load the model without it"
    if not is_called and _has_foreign_hook(module):
        return "has a hook, but the patch never calls it; hook or shard the module that holds it"
    for name in _NOISE:
        if attributes.get(name):
            return f"has {_NOISE[name]}, which the engine has not; set {name} to 0"
    return None


def _wrapper_fault(wrapper: nn.Module, is_called: bool) -> str | None:
    """Do as `_fault`, for one of PEFT's LoRA wrappers. The patch reads their matrices, and calls none of them."""
    if is_called:
        return "has an adapter, and the engine applies one only to the projections in attention, MLPs and experts"
    if any(_defined_in(hook).startswith("peft.") for hook in wrapper._forward_pre_hooks.values()):
        return "is told its adapters row by row, as by adapter_names; choose one with set_adapter"
    if fault := lora_fault(wrapper):
        return fault
    parts = [part for name, child in wrapper.named_children() if name != "base_layer" for part in child.modules()]
    if "forward" in vars(wrapper) or any(map(_has_foreign_hook, [wrapper, *parts])):
        return "has an adapter with a hook or another forward, which the patch never calls; hook or shard its block"
    return None


def require_modules(model: Any) -> None:
    """Raise `InputError` for the first module of the decoder or the head that the patch cannot take.

    Each forward pass starts with this, while the GPU waits.
    """
    decoder = unwrapped(decoder_of(model))
    known_sources: tuple[str, ...] = (without_fsdp(type(model)).__module__, "transformers.activations")
    if (decoder_source := without_fsdp(type(decoder)).__module__).startswith("transformers.models."):
        known_sources += (decoder_source,)  # a multimodal model may take its decoder from another family

    def visit(path: str, module: nn.Module, is_called: bool) -> None:
        module = unwrapped(module)
        while is_lora_layer(module):
            if path.endswith(f".{ABSORBED}"):
                raise InputError(f'{path}: {why_not_adaptable(path)}; give exclude_modules=["{ABSORBED}"]')
            if fault := _wrapper_fault(module, is_called):
                raise InputError(f"{path} {fault}")
            module = module.base_layer
        if fault := _fault(module, known_sources, is_called):
            raise InputError(f"{path} {fault}")
        # A patched attention or mixer reads its children's weights, and does not call them.
        calls_children = is_called and not path.endswith((".self_attn", ".linear_attn", ".mlp", ".block_sparse_moe"))
        for name, child in module._modules.items():
            if child is not None:
                visit(f"{path}.{name}", child, calls_children)

    visit("model", decoder, is_called=True)
    visit("lm_head", model.lm_head, is_called=True)
