"""Turns the tensors of a PEFT adapter, under any family's names, into a term for each of our projections."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from samesum.core.adapters.adapter import Adapter, LowRank
from samesum.core.adapters.lora import RankAndScale
from samesum.core.adapters.names import adaptable, why_not_adaptable
from samesum.core.adapters.peft_config import PeftConfig
from samesum.core.errors import InputError, require_choice
from samesum.core.model.families import mixtral
from samesum.core.model.names import ALL_EXPERTS, our_name, parts_of_joined
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import STORED_AS
from samesum.core.numerics.formats import DTYPES

PREFIX = "base_model.model."  # that PEFT puts before the names of the model's modules
# In a model's own state dict, the adapter's name comes before ".weight".
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<matrix>[AB])(\.[^.]+)?\.weight")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")

Terms = Iterator[tuple[str, LowRank]]


def _pairs(tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the A and B of each module, by its name in the model. Refuse any other tensor."""
    matrices: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, values in tensors:
        match = _MATRIX.fullmatch(name.removeprefix(PREFIX))
        if "lora_" not in name:
            raise InputError(
                f"tensor {name} is a weight of the model itself; give only the lora_A and lora_B tensors, "
                "or if that weight was changed, save the result of merge_and_unload() as a model"
            )
        if reason := why_not_adaptable(name):
            raise InputError(f"tensor {name}: {reason}")
        if not match:
            raise InputError(f"tensor {name} is no lora_A.weight or lora_B.weight, and only those are supported")
        require_choice(f"tensor {name}: dtype", values.dtype.name, STORED_AS)
        if match["matrix"] in matrices[match["module"]]:
            raise InputError(f"{match['module']} has two lora_{match['matrix']}; give the tensors of one adapter")
        matrices[match["module"]][match["matrix"]] = values
    for module, pair in matrices.items():
        for missing in {"A", "B"} - pair.keys():
            raise InputError(f"tensor {module}.lora_{missing}.weight is missing")
    return {module: (pair["A"], pair["B"]) for module, pair in matrices.items()}


def _require_shapes(module: str, a: np.ndarray, b: np.ndarray, *, rank: int, outputs: int, inputs: int) -> None:
    for matrix, values, shape in (("A", a, (rank, inputs)), ("B", b, (outputs, rank))):
        if values.shape != shape:
            raise InputError(
                f"tensor {module}.lora_{matrix}.weight has shape {list(values.shape)}, but this model and the "
                f"adapter's rank imply {list(shape)}"
            )


def _is_block_diagonal(parts: list[np.ndarray]) -> bool:
    """Say whether each of the parts of a B, which are [... N rank], is zero outside its own share of the rank."""
    share, left_over = divmod(parts[0].shape[-1], len(parts))
    return not left_over and not any(
        part[..., : index * share].any() or part[..., (index + 1) * share :].any() for index, part in enumerate(parts)
    )


def _separate(a: np.ndarray, parts: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return an A and a B for each of the projections that one adapter joins. `parts` are their rows of its B.

    Each gets a copy of A. But separate adapters are joined by stacking their A and making B block-diagonal, and that
    is undone, so they keep their ranks and their bits.
    """
    if not _is_block_diagonal(parts):
        return [(a, part) for part in parts]
    share = a.shape[-2] // len(parts)
    ranges = [slice(index * share, (index + 1) * share) for index in range(len(parts))]
    return [(a[..., ranks, :], part[..., ranks]) for ranks, part in zip(ranges, parts, strict=True)]


class _Reader:
    """Finds the projections of a model that one of an adapter's modules stands for."""

    def __init__(self, spec: ModelSpec, config: PeftConfig) -> None:
        self._spec = spec
        self._config = config
        self._shapes = adaptable(spec)

    def terms(self, module: str, name: str, a: np.ndarray, b: np.ndarray) -> Terms:
        """Yield each projection's term. `module` is the name in the adapter, and `name` is ours for it."""
        if f"{name}.0.down_proj" in self._shapes:
            return self._stacked_experts(module, name, a, b)
        projections = parts_of_joined(name)
        if not all(projection in self._shapes for projection in projections):
            raise InputError(f"the model has no projection {module}; is the adapter for another model?")
        return self._linear(module, projections, a, b, self._config.rank_and_scale(module))

    def _linear(self, module: str, projections: list[str], a: np.ndarray, b: np.ndarray, size: RankAndScale) -> Terms:
        """Yield the terms of one module, whose outputs are those of the `projections` after each other."""
        outputs = [self._shapes[projection][0] for projection in projections]
        _, inputs = self._shapes[projections[0]]
        _require_shapes(module, a, b, rank=size.rank, outputs=sum(outputs), inputs=inputs)
        parts = np.split(b, np.cumsum(outputs)[:-1])
        for projection, (part_a, part_b) in zip(projections, _separate(a, parts), strict=True):
            yield projection, LowRank(part_a, part_b, size.scale)

    def _stacked_experts(self, module: str, name: str, a: np.ndarray, b: np.ndarray) -> Terms:
        """Yield the terms of a parameter that holds all experts, which PEFT adapts through `target_parameters`.

        Its A is [experts * rank, K] and its B is [N, rank * experts]. Only the shapes tell which parameter it is.
        """
        experts = self._shapes[name.removesuffix("experts") + "gate"][0]
        width, hidden = self._shapes[f"{name}.0.down_proj"]
        is_down = a.shape[1:] == (hidden,) and b.shape[:1] == (width,)
        parameter = "down_proj" if is_down else "gate_up_proj"
        outputs, inputs = (width, hidden) if is_down else (2 * hidden, width)
        rank, scale = self._config.lora.rank_and_scale(f"{module.replace('.base_layer', '')}.{parameter}")
        _require_shapes(module, a, b, rank=experts * rank, outputs=outputs, inputs=inputs)

        kinds = ALL_EXPERTS[parameter]
        b_by_expert = b.reshape(outputs, rank, experts).transpose(2, 0, 1)
        if self._spec.interleaved_experts:
            parts = [b_by_expert[:, index :: len(kinds)] for index in range(len(kinds))]
        else:
            parts = np.split(b_by_expert, len(kinds), axis=1)
        for kind, (kind_a, kind_b) in zip(kinds, _separate(a.reshape(experts, rank, inputs), parts), strict=True):
            for expert in range(experts):
                yield f"{name}.{expert}.{kind}", LowRank(kind_a[expert], kind_b[expert], scale)


def read_adapter(
    tensors: Iterable[tuple[str, np.ndarray]], config: PeftConfig, spec: ModelSpec, *, is_cut: bool = False
) -> Adapter:
    """Return the adapter that these tensors are, in the order of the model's projections, or raise `InputError`.

    As with a checkpoint, the tensors of parts that we do not run are left out: those of a vision tower, and if the
    model `is_cut`, those of its later layers. The matrices may be views of the tensors.
    """
    reader = _Reader(spec, config)
    renamings = spec.renamings or mixtral.RENAMINGS  # a preset has none, and its experts are saved as Mixtral's
    terms: dict[str, LowRank] = {}
    for module, (a, b) in _pairs(tensors).items():
        if spec.ignored and re.match(spec.ignored, our_name(module, ())):
            continue
        name = our_name(f"{module.replace('.base_layer', '')}.", renamings).removesuffix(".")
        if is_cut and (layer := _LAYER.match(name)) and int(layer[1]) >= spec.layers:
            continue
        for projection, term in reader.terms(module, name, a, b):
            if projection in terms:
                raise InputError(f"{projection} has two adapters, one of them in {module}")
            terms[projection] = term._replace(scale=config.scales.get(module, term.scale))
    if not terms:
        raise InputError("there is no lora_A.weight for any projection of this model")
    return {name: terms[name] for name in adaptable(spec) if name in terms}


def rounded(adapter: Adapter, dtype: str) -> Adapter:
    """Return a copy of an adapter in the model's dtype, or refuse one that is not finite in it.

    Rows with other adapters multiply its values by zero, so an infinity would reach them.
    """

    def copy(what: str, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            result = np.array(values.astype(np.float32, copy=False), DTYPES[dtype], order="C")
            if not np.isfinite(result).all():
                raise InputError(f"{what} has values that are not finite in {dtype}")
        return result

    return {
        name: LowRank(copy(f"lora_A of {name}", a), copy(f"lora_B of {name}", b), scale)
        for name, (a, b, scale) in adapter.items()
    }


def largest_rank(adapter: Adapter) -> int:
    """Return the largest rank among an adapter's projections."""
    return max(len(term.a) for term in adapter.values())
