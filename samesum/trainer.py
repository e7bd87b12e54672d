"""An engine that can also learn."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from samesum.backends.learning import Learning
from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError, NotFiniteError, require_choice, require_positive_number
from samesum.core.model.tensors import EMBEDDING, HEAD, tensor_shapes
from samesum.core.serving.prompts import as_tokens, require_fit
from samesum.core.serving.sampling import scoring_at
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training import saved
from samesum.core.training.learner import MASTERS, STATES, Lesson, saved_dtype
from samesum.core.training.memory import require_host_room
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe, require_trainable
from samesum.engine import Engine
from samesum.options import Options

WEIGHTS = "weights"


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float  # before clipping
    logprobs: list[list[float]]  # for each sequence, of each token after the first, before the step


def _listed(what: str, given: Any) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{what} is a {type(given).__name__}; give a list, with an entry for each sequence")
    return list(given)


def _checked_weights(where: str, given: Any, tokens: Sequence[int]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            weights = as_numpy(given).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{where} must be a list of numbers") from None
    if weights.shape != (len(tokens) - 1,):
        raise InputError(
            f"{where} has shape {list(weights.shape)}; give one for each token after the first: {len(tokens) - 1}"
        )
    if not np.isfinite(weights).all():
        raise NotFiniteError(f"{where} has a number that is not finite, so the step changed nothing")
    return weights


def _loss_and_weights(loss: Callable[[int, Any], Any], index: int, logprobs: Sequence[float]) -> tuple[float, Any]:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        given = torch.tensor(logprobs, dtype=torch.float32, device="cpu", requires_grad=True)
        if not (isinstance(value := loss(index, given), torch.Tensor) and value.numel() == 1 and value.requires_grad):
            raise InputError(
                f"the loss of sequence {index} is {value!r:.60}; compute one number from the logprobs, "
                "such as 0 * logprobs.sum() to leave a sequence out"
            )
        [grad] = torch.autograd.grad(value, given, materialize_grads=True)
    return value.item(), -grad


class Trainer(Engine):
    """An `Engine`, with all its options and methods, whose weights `step` changes in place.

    In `full` mode they depend on the sequences, their order and `pack_tokens`, and on nothing of the layout. The
    optimiser is AdamW, and decays no norm or bias. With `recompute` a step keeps fewer activations, and takes longer.
    """

    def __init__(
        self,
        model: str | Path = Options.model,
        *,
        lr: float = Recipe.lr,
        betas: tuple[float, float] = Recipe.betas,
        eps: float = Recipe.eps,
        weight_decay: float = Recipe.weight_decay,
        max_grad_norm: float | None = Recipe.max_grad_norm,
        pack_tokens: int = Recipe.pack_tokens,
        recompute: bool = False,
        **options: Any,
    ) -> None:
        optimiser: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._recipe = Recipe(**optimiser, max_grad_norm=max_grad_norm, pack_tokens=pack_tokens)
        if lora := [name for name in options if "lora" in name or "peft" in name]:
            raise InputError(f"training with LoRA is not supported; drop {lora[0]}")
        require_choice("for training, backend", backend := options.get("backend", Options.backend), ("torch", "jax"))
        super().__init__(model, **options)
        require_trainable(self._model.checkpoint.spec, settings := self._model.settings)
        if backend == "jax" and not settings.in_leaves:
            raise InputError(f"JAX predicts training in full mode only; drop --invariance {settings.invariance}")
        if backend == "jax" or settings.device == "cpu":
            require_host_room(self._model.checkpoint.spec, settings)
        self._recompute, self._progress, self._learning = bool(recompute), Progress(), Learning(self._model.backend, {})
        self.notes: dict[str, Any] = {}  # yours: they are saved as JSON, and resumed

    @classmethod
    def resume(cls, folder: str | Path, **options: Any) -> Self:
        """Goes on from a `save`, on any layout. `options` are the constructor's, and replace those that were saved."""
        if fixed := options.keys() & {"model", "layers", "load_format", "revision"}:
            raise InputError(f"a saved run has its own model; drop {min(fixed)}")
        manifest = saved.read_manifest(path := saved.settled(folder))
        trainer = cls(path, **asdict(manifest.recipe) | manifest.options | options)
        model, trainer._progress, trainer.notes = trainer._model, manifest.progress, manifest.notes
        trainer._learning = Learning(model.backend, saved.saved_states(path, model.checkpoint))
        if manifest.takes_bytes:
            model.tokenizer = Tokenizer(replace(model.checkpoint, source=None))
        return trainer

    @property
    def steps(self) -> int:
        """Those that were made, before a save too."""
        return self._progress.steps

    def _mark_as_trained(self) -> None:
        self._model.backend.if_lost = (
            f"the trainer's weights after step {self.steps} ended with its ranks; use Trainer.resume on the last save"
        )

    def step(
        self,
        token_ids: Iterable[Sequence[int]],
        weights: Iterable[Sequence[float]] | None = None,
        *,
        loss: Callable[[int, Any], Any] | None = None,
        temperature: float = 1.0,
        lr: float | None = None,
    ) -> Step:
        """Lowers -sum(weight * logprob), with a weight for each token after a sequence's first.

        Or it lowers the sum of `loss(index, logprobs)` over the sequences. That gets a torch tensor on the CPU, from a
        forward pass of its own. `lr` is for this step only. A gradient that is not finite raises, and changes nothing.
        """
        model, temperature = self._model, require_positive_number("the temperature", temperature)
        scoring_at(temperature)
        recipe = self._recipe if lr is None else replace(self._recipe, lr=lr)
        if (weights is None) == (loss is None) or not (loss is None or callable(loss)):
            raise InputError("give either weights, or a function as loss")
        sequences = [
            require_fit(where := f"token_ids[{index}]", as_tokens(where, given), model.checkpoint.spec)
            for index, given in enumerate(_listed("token_ids", token_ids))
        ]
        if all(len(tokens) == 1 for tokens in sequences):
            raise InputError("there is nothing to learn from; give a sequence of at least two tokens")
        with model.between_requests():
            losses, what = None, "weights"
            if loss:
                scores = enumerate(self.score(sequences, temperature=temperature))
                losses, weights = zip(*(_loss_and_weights(loss, index, x.logprobs) for index, x in scores), strict=True)
                what = "the loss's gradient"
            if len(given := _listed("weights", weights)) != len(sequences):
                raise InputError(f"there are {len(sequences)} sequences, and weights for {len(given)}")
            checked = [_checked_weights(f"{what}[{index}]", x, sequences[index]) for index, x in enumerate(given)]
            return self._step(sequences, checked, losses, temperature, recipe)

    def _step(
        self, sequences: Sequence[Sequence[int]], weights: Sequence[np.ndarray], losses: Sequence[float] | None,
        temperature: float, recipe: Recipe,
    ) -> Step:  # fmt: skip
        packs, progress = packs_of(sequences, weights, recipe.pack_tokens), self._progress.after_step(recipe)
        lesson = Lesson(packs, temperature, recipe, progress, self._recompute)
        self._model.backend.require_same(
            sequences=lambda: sequences, weights=lambda: [x.tobytes() for x in weights], settings=lambda: lesson[1:]
        )
        by_pack, grad_norm = self._learning.step(lesson)
        if not math.isfinite(grad_norm):
            raise NotFiniteError(f"the gradient of step {progress.steps} is not finite, so the step changed nothing")
        self._progress = progress
        self._mark_as_trained()
        logprobs = np.concatenate([by_pack[index] for index in range(len(packs))], dtype=np.float64)
        total = math.fsum(losses or (logprobs * -np.concatenate(weights)).tolist())
        return Step(total, grad_norm, [x.tolist() for x in np.split(logprobs, np.cumsum([*map(len, weights)])[:-1])])

    def load_weights(self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """As `Engine.load_weights`. They become the master weights, and the moments stay."""
        with (model := self._model).between_requests():
            source = model.updated(replace(model.checkpoint, updates={}), state_dict)
            for name in source.updates:
                if not np.isfinite(source.read(name, "float32")).all():
                    raise NotFiniteError(f"{name} has a number that is not finite, so no weight was loaded")
            self._learning.load_masters(source, set(source.updates))
            self._mark_as_trained()

    def state_dict(self, part: str = WEIGHTS) -> dict[str, Any]:
        """Whole tensors, by the names that `load_weights` takes: torch's on the CPU, or with JAX, NumPy's.

        `part` may also be "masters", "first_moments" or "second_moments", which are float32.
        """
        require_choice("part", part, (WEIGHTS, *STATES))
        spec, dtype, found = self._model.checkpoint.spec, self._model.settings.dtype, dict[str, Any]()
        names = [name for name, _ in tensor_shapes(spec)]
        with self._model.lock:
            for name, x in zip(names, self._learning.tensors(MASTERS if part == WEIGHTS else part, names), strict=True):
                found[name] = x.astype(saved_dtype(spec, name, dtype)) if part == WEIGHTS else x
        if self._model.options.backend == "torch":
            from samesum.torch_backend.arrays import to_torch

            found = {name: to_torch(x) for name, x in found.items()}
        return found | {HEAD: found[EMBEDDING if spec.tied_head else HEAD]}

    def save(self, folder: str | Path) -> None:
        """A model that transformers and `Engine` load, and all that `resume` needs. It replaces an earlier save there.

        If it fails, the earlier save stays as it was.
        """
        model = self._model
        try:
            notes = json.loads(json.dumps(self.notes))
        except (TypeError, ValueError) as error:
            raise InputError(f"the notes cannot be saved as JSON: {error}") from None
        options = {name: getattr(model.settings, name) for name in ("dtype", "invariance", "bits_version")}
        options["seed"] = model.options.seed
        with model.lock:
            manifest = saved.Manifest(self._recipe, self._progress, options, model.tokenizer.takes_bytes, notes)
            self._learning.save(partial(saved.settled, folder), manifest)
