"""Finds a model's modules, and refuses whatever would make it compute something other than the engine does."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from samesum.core.errors import InputError
from samesum.core.model.family import read_spec
from samesum.core.model.names import ALL_EXPERTS, our_name
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.model.tensors import HEAD, Shape, layer_prefix, norm_names, tensor_shapes
from samesum.integrations.transformers import layers

_PLAIN = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
_WRAPPED = {"_checkpoint_wrapped_module", "_orig_mod"}  # by torch's activation checkpointing, and by torch.compile
_NOISE = {"attention_dropout": "dropout", "jitter_noise": "noise in its router", "neftune_noise_alpha": "noise"}
_NO_PEFT = "the engine has no LoRA or other adapter, so merge it with merge_and_unload"


class Part(NamedTuple):
    module: Any
    forward: Callable[..., Any]
    spec: BlockSpec | ModelSpec


def unwrapped(module: Any) -> Any:
    for name in _WRAPPED & module._modules.keys():
        return unwrapped(module._modules[name])
    return module


def _class_of(module: object) -> type:
    """FSDP2 puts a class of its own in front."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed."))


def decoder_of(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def refuse_peft(model: Any) -> None:
    if (kind := _class_of(getattr(model, "module", model))).__module__.startswith("peft."):
        raise InputError(f"the model is a {kind.__name__}; {_NO_PEFT}")


def spec_of(model: Any) -> ModelSpec:
    refuse_peft(model)
    kind = _class_of(model)
    if not (kind.__module__.startswith("transformers.models.") and hasattr(model, "lm_head")):
        raise InputError(f"the model is a {kind.__name__}; give a causal LM of transformers, before it is wrapped")
    spec = read_spec(model.config.to_dict() | {"architectures": [kind.__name__]})
    for block in spec.block_counts:
        if block.attention.latent or block.attention.sinks:
            part = "latent attention" if block.attention.latent else "attention with sinks"
            raise InputError(f"{model.config.model_type} has {part}, which has no backward pass")
    return spec


def require_tensors(model: nn.Module, spec: ModelSpec) -> None:
    wanted: dict[str, Shape] = {name: shape for name, shape in tensor_shapes(spec) if ".experts." not in name}
    for index, block in enumerate(spec.blocks):
        if isinstance(mixer := block.mixer, ExpertsSpec):
            shapes = ((mixer.count, 2 * mixer.width, spec.width), (mixer.count, spec.width, mixer.width))
            wanted |= {
                f"{layer_prefix(index)}mlp.experts.{x}": shape for x, shape in zip(ALL_EXPERTS, shapes, strict=True)
            }
    wanted[HEAD] = (spec.vocabulary, spec.width)
    for theirs, parameter in model.named_parameters(remove_duplicate=False):
        if spec.ignored and re.match(spec.ignored, our_name(theirs, ())):
            continue
        if (shape := wanted.pop(our_name(theirs, spec.renamings), None)) != parameter.shape:
            expected = "no such tensor" if shape is None else list(shape)
            raise InputError(f"{theirs} has shape {list(parameter.shape)}, but by its config the engine has {expected}")
    if wanted:
        raise InputError(f"the model lacks {min(wanted)}")


def parts_of(model: Any, spec: ModelSpec) -> Iterator[Part]:
    """The modules whose forward is replaced, but for the model's and the decoder's."""
    decoder = decoder_of(model)
    if len(decoder.layers) != spec.layers:
        raise InputError(
            f"the model has {len(decoder.layers)} layers, not {spec.layers}; mend its config, and patch it"
        )
    yield Part(unwrapped(decoder.embed_tokens), layers.embedding, spec)
    for layer, block in zip(map(unwrapped, decoder.layers), spec.blocks, strict=True):
        yield from (Part(unwrapped(getattr(layer, name)), layers.norm, block) for name in norm_names(block).values())
        yield Part(unwrapped(layer.self_attn), layers.attention, block)
        mixer = unwrapped(layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe)
        yield Part(mixer, layers.experts if isinstance(block.mixer, ExpertsSpec) else layers.mlp, block)
    yield Part(unwrapped(decoder.norm), layers.norm, spec)
    yield Part(unwrapped(model.lm_head), layers.head, spec)


def _home(function: object) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_patched(module: nn.Module) -> bool:
    return _home(vars(module).get("forward")).startswith(__package__)


def _fault(module: nn.Module, homes: tuple[str, ...], is_called: bool) -> str | None:
    kind = _class_of(module)
    if kind.__module__.startswith("peft."):
        return f"is a wrapper of PEFT; {_NO_PEFT}"
    if kind not in _PLAIN and kind.__module__ not in homes:
        return f"is a {kind.__module__}.{kind.__name__}, which the engine does not compute"
    if "forward" in vars(module) and not is_patched(module):
        return "has a forward of another library, as from a device_map or fused kernels; load the model without it"
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    hooks = [hook for own in kinds for hook in own.values()]
    if hooks and not (
        is_called or all(_home(hook).startswith("transformers.") for hook in hooks)
    ):  # its own only record
        return "has a hook, but the patch never calls it; hook or shard the module that holds it"
    for name, noise in _NOISE.items():
        if vars(module).get(name):
            return f"has {noise}, which the engine has not; set {name} to 0"
    return None


def require_modules(model: Any) -> None:
    decoder = unwrapped(decoder_of(model))
    homes = (_class_of(model).__module__, "transformers.activations")

    def visit(path: str, module: nn.Module, is_called: bool) -> None:
        if fault := _fault(module := unwrapped(module), homes, is_called):
            raise InputError(f"{path} {fault}")
        calls_children = is_called and not path.endswith((".self_attn", ".mlp", ".block_sparse_moe"))
        for name, child in module.named_children():
            visit(f"{path}.{name}", child, calls_children)

    visit("model", decoder, True)
    visit("lm_head", model.lm_head, True)
