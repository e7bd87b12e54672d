"""Puts an adapter of ours into the names and the config under which PEFT and vLLM load it."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from samesum.core.adapters.lora import RankAndScale
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.adapters.peft_tensors import PREFIX
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import peft_names_of
from samesum.core.model.names import ALL_EXPERTS, STACKED, apply_renamings, joined_name, parts_of_joined
from samesum.core.model.tensors import ROUTER, Shape, tensor_shape
from samesum.core.numerics.constants import fp32

_OF_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.\d+\.(?P<kind>\w+)")
_PARAMETER_OF = {kind: parameter for parameter, kinds in ALL_EXPERTS.items() for kind in kinds}


class _SavedModule(NamedTuple):
    """One A and B in an adapter's file."""

    name: str  # in the file
    projections: list[str]  # whose matrices it holds
    stack: str | None = None  # the parameter, if it holds all of a layer's experts

    def matrices(self) -> Iterator[str]:
        """Yield our names of its matrices, from the last to the first, so that a search for a missing one is short."""
        return (name + suffix for name in reversed(self.projections) for suffix in (LORA_B, LORA_A))


def _alpha(size: RankAndScale, *, use_rslora: bool) -> float:
    """Return the alpha with the fewest digits that gives exactly this fp32 scale."""
    divisor = math.sqrt(size.rank) if use_rslora else size.rank
    candidates = (float(f"{size.scale * divisor:.{digits}g}") for digits in range(1, 18))
    alpha = next(alpha for alpha in candidates if fp32(alpha / divisor) == size.scale)
    return int(alpha) if alpha.is_integer() else alpha


def _pattern_for_all_experts(name: str) -> str:
    """Return a regular expression for a name, which for an expert's projection also matches the other experts'."""
    return re.sub(r"experts\\\.\d+", r"experts\\.\\d+", re.escape(name))


def _patterns(sizes: Mapping[str, RankAndScale]) -> dict[str, RankAndScale]:
    """Return a few regular expressions that give each name its size. Layers that agree share one."""
    by_layer: dict[str, dict[str, RankAndScale]] = defaultdict(dict)
    for name, size in sizes.items():
        pattern = _pattern_for_all_experts(name)
        by_layer[re.sub(r".*layers\\\.\d+\\\.", "", pattern)][pattern] = size
    patterns: dict[str, RankAndScale] = {}
    for in_any_layer, by_pattern in by_layer.items():
        distinct = set(by_pattern.values())
        patterns |= {in_any_layer: distinct.pop()} if len(distinct) == 1 else by_pattern
    return patterns


def _joined_pair(names: list[str], matrices: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the A and B of a module that joins these projections, which have one rank.

    Their A go one above the other, and their B become the blocks on a diagonal.
    """
    blocks = []
    for index, name in enumerate(names):
        b = matrices[name + LORA_B]
        rank = b.shape[1]
        blocks.append(np.pad(b, ((0, 0), (index * rank, (len(names) - 1 - index) * rank))))
    return np.concatenate([matrices[name + LORA_A] for name in names]), np.concatenate(blocks)


class PeftExport:
    """Writes an adapter with these ranks and scales, of this model, as PEFT does.

    Raises:
        InputError: PEFT could not load such an adapter.
    """

    def __init__(self, checkpoint: Checkpoint, model_type: str, adapted: Mapping[str, RankAndScale]) -> None:
        self._adapted = adapted
        self._names = peft_names_of(model_type)
        self._spec = checkpoint.spec
        # The projections of each parameter that holds all experts in transformers, by expert and then by kind.
        self._stacks: dict[str, list[str]] = defaultdict(list)
        self._joined: dict[str, list[str]] = {}  # the projections of each module that joins several
        self._others: list[str] = []
        for name in adapted:
            if match := _OF_EXPERT.fullmatch(name):
                self._stacks[f"{match['experts']}.{_PARAMETER_OF[match['kind']]}"].append(name)
            elif (joined := joined_name(checkpoint.spec, name)) != name:
                self._joined[joined] = parts_of_joined(joined)
            else:
                self._others.append(name)
        self._require_loadable(checkpoint)

    def _require_loadable(self, checkpoint: Checkpoint) -> None:
        for parameter, names in self._stacks.items():
            experts, _, kind = parameter.rpartition(".")
            count, _ = tensor_shape(checkpoint.spec, f"{experts.removesuffix('experts')}gate.weight")
            if len(names) != count * len(ALL_EXPERTS[kind]) or len({self._adapted[name] for name in names}) > 1:
                raise InputError(
                    f"PEFT holds {parameter} as one tensor, so it could not load this adapter; give "
                    f"{' and '.join(ALL_EXPERTS[kind])} of all of a layer's experts the same rank and alpha"
                )
        for module, names in self._joined.items():
            if len({self._adapted.get(name) for name in names}) > 1:
                kinds = ", ".join(name.rpartition(".")[2] for name in names)
                raise InputError(
                    f"PEFT holds {module} as one module, so it could not load this adapter; target "
                    f"{module.rpartition('.')[2]}, or give {kinds} the same rank and alpha"
                )
        for name in self._others:
            stored = checkpoint.files.get(f"{name}.weight")
            if stored and stored.saved_as.removesuffix(".weight").endswith(tuple(STACKED)):
                raise InputError(
                    f"this model holds {name} as a part of {stored.saved_as}, so PEFT could not load an adapter on it; "
                    "leave it out of target_modules"
                )

    def _apart(self) -> list[str]:
        """Return the adapted projections that no module of transformers joins with others."""
        joined = {name for names in self._joined.values() for name in names}
        return [name for name in self._adapted if name not in joined]

    def _in_model(self, name: str) -> str:
        return apply_renamings(name, self._names.in_model)

    def _in_file(self, name: str) -> str:
        return apply_renamings(self._in_model(name), self._names.in_file)

    def config(self, *, use_rslora: bool) -> dict[str, Any]:
        """Return the fields of adapter_config.json that give the targets, ranks and alphas.

        The patterns cover each name by which a reader may know a projection: that in the file, and that of the module
        or parameter in transformers' model.
        """
        sizes = {self._in_file(name): self._adapted[name] for name in self._apart()}
        modules = []
        parameters = []
        for name in self._others:
            if name.endswith(f".{ROUTER}"):  # it is no Linear in transformers
                parameters.append(f"{self._in_model(name)}.weight")
                sizes[parameters[-1]] = self._adapted[name]
            else:
                modules.append(self._in_model(name))
        for module, names in self._joined.items():
            rank, scale = self._adapted[names[0]]
            modules.append(self._in_model(module))
            sizes[modules[-1]] = RankAndScale(rank * len(names), scale)
        for parameter, names in self._stacks.items():
            rank, scale = self._adapted[names[0]]
            parameters.append(self._in_model(parameter))
            sizes[parameters[-1]] = RankAndScale(rank * len(ALL_EXPERTS[parameter.rpartition(".")[2]]), scale)

        [(default, _)] = Counter(self._adapted.values()).most_common(1)
        default_alpha = _alpha(default, use_rslora=use_rslora)
        patterns = _patterns(sizes)
        alphas = {pattern: _alpha(size, use_rslora=use_rslora) for pattern, size in patterns.items()}
        fields = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": default.rank,
            "lora_alpha": default_alpha,
            "use_rslora": use_rslora,
            "rank_pattern": {pattern: size.rank for pattern, size in patterns.items() if size.rank != default.rank},
            "alpha_pattern": {pattern: alpha for pattern, alpha in alphas.items() if alpha != default_alpha},
            "target_modules": modules,
        }
        return fields | ({"target_parameters": parameters} if parameters else {})

    def _stacked(self, parameter: str, matrices: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the A [experts * rank, K] and B [N, rank * experts] of a parameter that holds all experts.

        The A of an expert's gate and up go one above the other, and their B become the blocks on a diagonal. Where the
        experts are interleaved, so are the rows of those blocks.
        """
        names = self._stacks[parameter]
        kinds = len(ALL_EXPERTS[parameter.rpartition(".")[2]])
        first_b = matrices[names[0] + LORA_B]
        outputs, rank = first_b.shape
        b = np.zeros((kinds, outputs, kinds, rank, len(names) // kinds), first_b.dtype)
        for index, name in enumerate(names):
            expert, kind = divmod(index, kinds)
            b[kind, :, kind, :, expert] = matrices[name + LORA_B]
        if self._spec.interleaved_experts:
            b = b.swapaxes(0, 1)
        return np.concatenate([matrices[name + LORA_A] for name in names]), b.reshape(kinds * outputs, -1)

    def _saved_modules(self) -> list[_SavedModule]:
        """Return the modules of the adapter's file, in the order of their last projections in the model."""
        apart = self._others if self._names.stacks_experts else self._apart()
        modules = [_SavedModule(self._in_file(name), [name]) for name in apart]
        modules += [_SavedModule(self._in_file(module), names) for module, names in self._joined.items()]
        for parameter, names in self._stacks.items() if self._names.stacks_experts else ():
            experts, _, kind = parameter.rpartition(".")
            is_inner = kind != "down_proj" and f"{experts}.down_proj" in self._stacks  # PEFT nests the two wrappers
            modules.append(_SavedModule(self._in_file(experts) + ".base_layer" * is_inner, names, parameter))
        places = {name: place for place, name in enumerate(self._adapted)}
        return sorted(modules, key=lambda module: places[module.projections[-1]])

    def shapes(self) -> dict[str, Shape]:
        """Return the shapes of the tensors in the adapter's file, in the order in which a `converter` yields them."""
        shapes: dict[str, Shape] = {}
        for name, projections, stack in self._saved_modules():
            rank = sum(self._adapted[projection].rank for projection in projections)
            side_by_side = len(ALL_EXPERTS[stack.rpartition(".")[2]]) if stack else len(projections)
            weights = [tensor_shape(self._spec, f"{projection}.weight") for projection in projections[:side_by_side]]
            _, inputs = weights[0]
            shapes[PREFIX + name + LORA_A] = (rank, inputs)
            shapes[PREFIX + name + LORA_B] = (sum(outputs for outputs, _ in weights), rank)
        return shapes

    def converter(self) -> Callable[[str, np.ndarray], Iterator[tuple[str, np.ndarray]]]:
        """Return a function that takes each matrix under our name, and yields the file's tensors that it completes.

        If the matrices come in the model's order, it holds no more of them than one layer's stacked experts have.
        """
        modules = deque(self._saved_modules())
        held: dict[str, np.ndarray] = {}

        def convert(name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
            held[name] = values
            while modules and all(map(held.__contains__, modules[0].matrices())):
                module = modules.popleft()
                a, b = self._stacked(module.stack, held) if module.stack else _joined_pair(module.projections, held)
                for used in module.matrices():
                    del held[used]
                yield PREFIX + module.name + LORA_A, a
                yield PREFIX + module.name + LORA_B, b

        return convert

    def tensors(self, matrices: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the tensors of the adapter's file, given its matrices under our names."""
        convert = self.converter()
        return dict(tensor for name, values in matrices.items() for tensor in convert(name, values))
