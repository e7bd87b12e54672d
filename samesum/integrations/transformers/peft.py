"""Finds the LoRA in a model of PEFT, and lends its matrices to the engine's layers. PEFT itself is never imported.

PEFT replaces an `nn.Linear` with a wrapper that holds it. For a bare parameter, such as a router's or the stacked
experts', it wraps the module that has the parameter, with one wrapper inside another for each that it adapts.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.adapters.adapter import padded_rank
from samesum.core.errors import InputError
from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.nn.lora import Lora

_LORA_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.ParamWrapper"}
_LENT_PARAMETERS = ("weight", "gate_up_proj", "down_proj")


class Term(NamedTuple):
    """One projection's adapter, for each of E experts. Without experts E is 1."""

    a: Tensor  # [E rank K]
    b: Tensor  # [E N rank]
    scale: float


def without_fsdp(kind: type) -> type:
    """Return a module's class, ignoring the subclass that FSDP2 puts in front of it."""
    return next(base for base in kind.__mro__ if not base.__module__.startswith("torch.distributed."))


@lru_cache(maxsize=1024)
def _is_lora_class(kind: type) -> bool:
    kind = without_fsdp(kind)
    return f"{kind.__module__}.{kind.__name__}" in _LORA_LAYERS


def is_lora_layer(module: object) -> bool:
    """Say whether a module is one of PEFT's wrappers for plain LoRA."""
    kind: type = type(module)
    return _is_lora_class(kind)


def without_peft(model: Any) -> Any:
    """Return the model inside PEFT's model, or any other as it is. Raises `InputError` for a method other than LoRA."""
    if not any(kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        return model
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            raise InputError(f"the model has PEFT's {config.peft_type.value}; the engine applies only LoRA")
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _wrappers(module: Any) -> Iterator[Any]:
    """Yield the LoRA wrappers that a module is or holds, from the outermost in."""
    while is_lora_layer(module):
        yield module
        module = module.base_layer


def base_layer(module: Any) -> Any:
    """Return the module inside any LoRA wrappers."""
    return module.get_base_layer() if is_lora_layer(module) else module


def _adapted_parameter(wrapper: Any) -> str:
    return vars(wrapper).get("parameter_name", "weight")


def _active_adapter(wrapper: Any) -> str | None:
    """Return the name of the adapter that a wrapper applies now, if there is one."""
    if wrapper.disable_adapters:
        return None
    return next((name for name in wrapper.active_adapters if name in wrapper.lora_A), None)


def lora_fault(wrapper: Any) -> str | None:
    """Return why the engine does not compute what a LoRA wrapper does now, as words to follow its name, or None."""
    if wrapper.merged:
        return "has an adapter merged into its weight, which rounds otherwise; call unmerge_adapter or merge_and_unload"
    parameter = _adapted_parameter(wrapper)
    if parameter not in _LENT_PARAMETERS:
        return f"has an adapter on {parameter}, which the engine does not apply"
    name = _active_adapter(wrapper)
    if name is None:
        return None
    if len(wrapper.active_adapters) > 1:
        return f"has {len(wrapper.active_adapters)} active adapters; choose one with set_adapter"
    if any(
        _adapted_parameter(inner) == parameter and _active_adapter(inner) for inner in _wrappers(wrapper.base_layer)
    ):
        return f"has two adapters on {parameter}; name it in target_modules or in target_parameters, and not in both"
    if name in wrapper.lora_variant:
        variant = "DoRA" if wrapper.use_dora.get(name) else type(wrapper.lora_variant[name]).__name__
        return f"has {variant}, and the engine applies only plain LoRA"
    if wrapper.lora_B[name].bias is not None:
        return "has lora_bias, which the engine does not apply"
    dropout = wrapper.lora_dropout[name]
    if dropout.training and getattr(dropout, "p", 0):
        return "has dropout, which the engine has not; set lora_dropout to 0"
    return None


def term_of(module: Any, parameter: str = "weight") -> Term | None:
    """Return the adapter that PEFT applies now to a module's parameter, if there is one, in float32.

    In float32, the gradients of an A that two projections share are added before they are rounded.
    """
    for wrapper in _wrappers(module):
        name = _active_adapter(wrapper)
        if name is not None and _adapted_parameter(wrapper) == parameter:
            experts = vars(wrapper).get("num_experts", 1)
            a = wrapper.lora_A[name].weight.float().unflatten(0, (experts, -1))
            b = wrapper.lora_B[name].weight.float().unflatten(1, (-1, experts)).permute(2, 0, 1)
            return Term(a, b, float(wrapper.scaling[name]))
    return None


def _with_shares_first(parts: list[Term]) -> list[Term]:
    """Return the parts of a joined adapter. If its B is block-diagonal, each has its own share of the rank first.

    The engine keeps only that share, and a tensor core's sum depends on which products fall into one group. The other
    columns stay, because their zeros have a gradient. The choice is made on the device, so the host does not wait.
    """
    rank = parts[0].a.shape[1]
    share, left_over = divmod(rank, len(parts))
    if left_over or share == next_power_of_two(share) or share == padded_rank(share):  # the groups are the same
        return parts
    starts = range(0, rank, share)
    rolled_b = [part.b.roll(-start, dims=2) for part, start in zip(parts, starts, strict=True)]
    is_dense = torch.stack([b[..., share:].any() for b in rolled_b]).any()
    return [
        Term(torch.where(is_dense, part.a, part.a.roll(-start, dims=1)), torch.where(is_dense, part.b, b), part.scale)
        for part, start, b in zip(parts, starts, rolled_b, strict=True)
    ]


def split_term(term: Term | None, outputs: Sequence[int]) -> Sequence[Term | None]:
    """Return the adapters of the projections that one module joins, which have so many outputs and share its A."""
    if term is None:
        return [None] * len(outputs)
    return _with_shares_first([term._replace(b=rows) for rows in term.b.split(list(outputs), dim=1)])


def gate_and_up_terms(experts: Any, *, interleaved: bool = False) -> Sequence[Term | None]:
    """Return the adapters of the stacked experts' gate and up projections, which share their A.

    If `interleaved`, the outputs of the two alternate.
    """
    term = term_of(experts, "gate_up_proj")
    if term is None:
        return [None]
    halves = term.b.unflatten(1, (-1, 2)).unbind(2) if interleaved else term.b.chunk(2, dim=1)
    return _with_shares_first([term._replace(b=half) for half in halves])


@lru_cache(maxsize=256)
def _scales_on(device: torch.device, scales: tuple[float, ...]) -> Tensor:
    """Return the scales of one slot. They are cached, because a copy from the host would wait for the GPU."""
    with torch.inference_mode(False):  # a later call may be in grad mode
        return torch.tensor([scales], dtype=torch.float32, device=device)


def lent_lora(terms: Sequence[Term | None], outputs: Sequence[int] = ()) -> Lora | None:
    """Join the adapters of a layer's projections into one slot, or return None if there are none.

    `outputs` has each projection's N. It is needed only where some have an adapter and others have none.
    """
    present = [term for term in terms if term is not None]
    if not present:
        return None
    experts, _, inputs = present[0].a.shape
    rank = padded_rank(max(term.a.shape[1] for term in present))
    zeros = present[0].a.new_zeros
    a_blocks = []
    b_blocks = []
    for index, term in enumerate(terms):
        if term is None:
            a_blocks.append(zeros((experts, rank, inputs)))
            b_blocks.append(zeros((experts, outputs[index], rank)))
        else:
            missing = rank - term.a.shape[1]
            a_blocks.append(pad(term.a, (0, 0, 0, missing)))
            b_blocks.append(pad(term.b, (0, missing)))
    a = torch.cat(a_blocks, dim=1).reshape(1, -1, inputs)
    b = torch.cat(b_blocks, dim=1).reshape(1, -1, rank)
    scales = tuple(0.0 if term is None else term.scale for term in terms)
    return Lora(a.contiguous(), b.contiguous(), _scales_on(a.device, scales * experts), by_row=False)
