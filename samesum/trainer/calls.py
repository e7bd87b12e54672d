"""The calls that train: `forward_backward`, `optim_step`, and `step`, which is both."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from samesum.backends.learning import TrainingClient
from samesum.core.errors import InputError, NotFiniteError, require_positive_number, warn
from samesum.core.interrupts import SignalHold, holding_signals
from samesum.core.settings.filters import Filters, checked_entropy, checked_filters
from samesum.core.training.contents import Contents
from samesum.core.training.learner import Distribution
from samesum.core.training.recipe import Progress, Recipe
from samesum.core.training.step_digests import StepDigests, digest_of_call, digest_of_inputs
from samesum.engine import Engine
from samesum.trainer.batch_run import BatchRun
from samesum.trainer.inputs import checked_sequences, checked_weights
from samesum.trainer.losses import BatchLossFunction, LossFunction, exact_sum


@dataclass(frozen=True)
class ForwardBackward:
    """What `forward_backward` gives for its own sequences."""

    loss: float
    logprobs: list[list[float]]  # for each sequence, of each token after the first
    metrics: dict[str, float]  # those of the loss function; with `loss=`, each is summed over the sequences
    entropies: list[list[float]] | None = None  # in the places of `logprobs`, if they were asked for
    computed_tokens: int = 0  # the rows of all packs: every token but a sequence's last, and a shared one once a pack
    expert_load: dict[int, list[int]] = field(default_factory=dict)  # by layer, those rows that went to each expert


@dataclass(frozen=True)
class OptimStep:
    """What `optim_step` gives."""

    grad_norm: float  # before clipping


@dataclass(frozen=True)
class Step:
    """What `step` gives: the fields of `ForwardBackward` and of `OptimStep`."""

    loss: float
    grad_norm: float  # before clipping
    logprobs: list[list[float]]  # for each sequence, of each token after the first, before the step
    metrics: dict[str, float] = field(default_factory=dict)
    entropies: list[list[float]] | None = None  # in the places of `logprobs`, if they were asked for
    computed_tokens: int = 0  # the rows of all packs: every token but a sequence's last, and a shared one once a pack
    expert_load: dict[int, list[int]] = field(default_factory=dict)  # by layer, those rows that went to each expert


class _AddedCall(NamedTuple):
    """What a step's digests need of a call whose gradient is in the sum."""

    pack_hashes: list[bytes]
    loss: float


class TrainingCalls(Engine):
    """The part of `Trainer` that sums gradients and makes steps. `Trainer` sets the attributes below."""

    _recipe: Recipe
    _recompute: bool
    _progress: Progress
    _learning: TrainingClient
    _contents: Contents
    _digests: list[StepDigests]
    _added_calls: list[_AddedCall]  # only the first `accumulated_calls` are in the sum
    _is_in_call = False  # if so, the lock's owner can only be a loss function, or a signal's handler during one

    def _note_change(self, change: object) -> None:
        """Record that the ranks now hold weights that no file has."""
        raise NotImplementedError

    def _check_replay(self, step: StepDigests | None = None) -> None:
        """If a run is being verified, compare it with the weights that have just changed, and with this step."""
        raise NotImplementedError

    @contextmanager
    def _alone(self, call: str) -> Iterator[None]:
        """Hold the lock for a call that changes the gradients, and refuse to start it inside another."""
        with self._model.exclusively():
            self._require_outside_loss(call)
            self._is_in_call = True
            try:
                yield
            finally:
                self._is_in_call = False

    def _require_outside_loss(self, call: str) -> None:
        if self._is_in_call:
            raise InputError(f"a loss function may score and sample, but not call {call}")

    def _require_no_gradients(self, call: str) -> None:
        """Refuse a call that changes the weights, if the next step would then use gradients of the old ones."""
        self._require_outside_loss(call)
        if self._learning.accumulator.packs:
            raise InputError(f"{call} would make the accumulated gradients stale; call optim_step or zero_grad first")

    def _warn_of_gradients(self, fate: str) -> None:
        """Warn of what happens to accumulated gradients, if there are any."""
        if self._learning.accumulator.packs:
            warn(f"the gradients since step {self._progress.steps} {fate}; call optim_step or zero_grad first")

    @property
    def accumulated_calls(self) -> int:
        """The number of `forward_backward` calls that have added their gradient since the last step."""
        return self._learning.accumulator.calls

    def _recipe_at(self, lr: float | None) -> Recipe:
        return self._recipe if lr is None else replace(self._recipe, lr=lr)

    def _forward_backward(
        self,
        hold: SignalHold,
        token_ids: Iterable[Sequence[int]],
        weights: Iterable[Sequence[float]] | None,
        *,
        loss: LossFunction | None,
        batch_loss: BatchLossFunction | None,
        entropy_weights: Iterable[Sequence[float]] | None,
        distribution: Distribution,
    ) -> ForwardBackward:
        """Check a call's inputs, and add their gradient within a call of the accumulator."""
        functions = [function for function in (loss, batch_loss) if function is not None]
        if len(functions) + (weights is not None) != 1 or not all(map(callable, functions)):
            raise InputError("give either weights, or a function as loss or as batch_loss")
        if functions and entropy_weights is not None:
            raise InputError("entropy_weights go with weights; give entropy=True, and the function gets the entropies")
        sequences = checked_sequences(token_ids, self._model.checkpoint.spec)
        accumulator = self._learning.accumulator
        earlier_packs = len(accumulator.packs)
        run = BatchRun(
            self._model.backend,
            accumulator,
            hold,
            sequences,
            pack_tokens=self._recipe.pack_tokens,
            share_prefixes=self._recipe.share_prefixes,
            distribution=distribution,
            recompute=self._recompute,
        )
        if loss is not None:
            result = run.with_loss(loss)
        elif batch_loss is not None:
            result = run.with_batch_loss(batch_loss)
        else:
            result = run.with_weights(
                checked_weights("weights", weights, sequences),
                [] if entropy_weights is None else checked_weights("entropy_weights", entropy_weights, sequences),
            )
        pack_hashes = digest_of_call(accumulator.packs[earlier_packs:], distribution)
        self._added_calls[accumulator.calls :] = [_AddedCall(pack_hashes, result.value)]
        logprobs = [run.logprobs[index].tolist() for index in range(len(sequences))]
        entropies = [run.entropies[index].tolist() for index in range(len(sequences))] if distribution.entropy else None
        return ForwardBackward(result.value, logprobs, result.metrics, entropies, run.computed_tokens, run.expert_load)

    def _optim_step(self, recipe: Recipe) -> OptimStep:
        """Make a step from the accumulated gradients. The caller holds signals, and is `changing_weights`."""
        model = self._model
        accumulator = self._learning.accumulator
        progress = self._progress.after_step(recipe)
        packs = accumulator.packs
        calls = self._added_calls[: accumulator.calls]
        applied = accumulator.apply(recipe, progress)
        grad_norm = applied.grad_norm
        if not math.isfinite(grad_norm):
            raise NotFiniteError(
                f"the gradient of step {progress.steps} is not finite, so it was dropped and nothing was changed"
            )
        self._progress = progress
        self._note_change((grad_norm, recipe.as_saved()))
        generation = self._contents.with_learned_ends(model.checkpoint.generation, packs)
        model.backend.checkpoint = replace(model.checkpoint, generation=generation)
        digests = StepDigests(
            step=progress.steps,
            start=f"{applied.start_digest:016x}",
            inputs=digest_of_inputs((pack_hash for call in calls for pack_hash in call.pack_hashes), recipe),
            loss=exact_sum([call.loss for call in calls]),
            grad_norm=grad_norm,
            masters=f"{applied.masters_digest:016x}",
        )
        self._digests.append(digests)
        self._check_replay(digests)
        return OptimStep(grad_norm)

    def _require_same_step(self, recipe: Recipe) -> None:
        """Refuse a step whose settings differ between a launcher's processes."""
        self._model.backend.require_same(settings=lambda: (recipe, self._progress))

    def forward_backward(
        self,
        token_ids: Iterable[Sequence[int]],
        weights: Iterable[Sequence[float]] | None = None,
        *,
        loss: LossFunction | None = None,
        batch_loss: BatchLossFunction | None = None,
        entropy_weights: Iterable[Sequence[float]] | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
    ) -> ForwardBackward:
        """Add the gradient of a loss to that of the earlier calls since the last step. No weight changes.

        Give one of `weights`, `loss` and `batch_loss`. A function gets float32 torch tensors on the CPU, and returns a
        scalar tensor, or that and a dictionary of metrics. It may use no other tensor that requires grad.

        A call that fails adds nothing. If the earlier calls' gradients are lost with it, a note on the exception says
        so, and training is refused until `zero_grad`. Ctrl-C lets the call end first, unless a loss function is
        still to return. `accumulated_calls` says whether it has ended.

        Args:
            token_ids: The sequences. Each call starts a new pack.
            weights: For the loss -sum(weight * logprob), a weight for each token after a sequence's first.
            loss: For the sum of `loss(index, logprobs)` over the sequences. It runs between a pack's forward and
                backward pass.
            batch_loss: For `batch_loss(logprobs)`, with a list of all sequences' logprobs. All packs but the first of
                each replica then run forward twice.
            entropy_weights: Adds -sum(entropy weight * entropy) to the loss of `weights`, and has their shape. So a
                positive one raises the entropy. It turns on `entropy`.
            entropy: Whether to compute the entropy in each token's place, at the temperature and with no filter or
                penalty. The result then has `entropies`, and a function gets them as one more argument.
            temperature: Divides the logits, as in the sampler's `processed_logprobs`.
            top_k: As in the sampler, but a sequence's own token always stays in. The threshold has no gradient.
            top_p: The same, for top-p.
            min_p: The same, for min-p.
            repetition_penalty: As in the sampler, on each sequence's tokens so far.

        Raises:
            InputError: The inputs are bad, or a pack does not fit in memory.
            NotFiniteError: A weight, or a function's gradient, is not finite.
        """
        filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
        distribution = _checked_distribution(temperature, filters, entropy, entropy_weights)
        with (
            self._alone("forward_backward"),
            SignalHold("finishing forward_backward") as hold,
            self._learning.accumulator.call(),
        ):
            return self._forward_backward(
                hold,
                token_ids,
                weights,
                loss=loss,
                batch_loss=batch_loss,
                entropy_weights=entropy_weights,
                distribution=distribution,
            )

    def optim_step(self, *, lr: float | None = None, in_flight: str | None = None) -> OptimStep:
        """Clip the accumulated gradient, run AdamW on it, and start a new sum. `lr` is for this step only.

        With `in_flight="recompute"`, unfinished requests go on under the new weights, as in `Engine.load_weights`.

        Raises:
            InputError: There is no gradient, a part of it was lost, or a request is unfinished with no `in_flight`.
            NotFiniteError: The gradient is not finite. It is dropped, and nothing else changes.
            RankError: The replicas' weights differ. The gradient is dropped then too.
        """
        recipe = self._recipe_at(lr)
        accumulator = self._learning.accumulator
        with self._alone("optim_step"), self._model.changing_weights(in_flight):
            accumulator.require_whole()
            if not accumulator.packs:
                raise InputError("there is no gradient to make a step from; call forward_backward first")
            self._require_same_step(recipe)
            with holding_signals(f"finishing step {self._progress.steps + 1}"):
                return self._optim_step(recipe)

    def step(
        self,
        token_ids: Iterable[Sequence[int]],
        weights: Iterable[Sequence[float]] | None = None,
        *,
        loss: LossFunction | None = None,
        batch_loss: BatchLossFunction | None = None,
        entropy_weights: Iterable[Sequence[float]] | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        lr: float | None = None,
        in_flight: str | None = None,
    ) -> Step:
        """Call `forward_backward` and then `optim_step`, whose arguments these are.

        A step that fails, as for a gradient that is not finite or a lack of memory, changes no weight. Ctrl-C lets the
        step end first, unless a loss function is still to return. `steps` says whether it was made.
        """
        filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
        distribution = _checked_distribution(temperature, filters, entropy, entropy_weights)
        recipe = self._recipe_at(lr)
        with (
            self._alone("step"),
            self._model.changing_weights(in_flight),
            SignalHold(f"finishing step {self._progress.steps + 1}") as hold,
        ):
            with self._learning.accumulator.call():
                result = self._forward_backward(
                    hold,
                    token_ids,
                    weights,
                    loss=loss,
                    batch_loss=batch_loss,
                    entropy_weights=entropy_weights,
                    distribution=distribution,
                )
                with self._model.changing_weights(in_flight):  # a loss function may have submitted one
                    self._require_same_step(recipe)
            grad_norm = self._optim_step(recipe).grad_norm
        return Step(grad_norm=grad_norm, **vars(result))

    def zero_grad(self) -> None:
        """Drop the gradients that have been accumulated since the last step, if there are any."""
        with self._alone("zero_grad"), holding_signals():
            self._learning.accumulator.drop()


def _checked_distribution(temperature: float, filters: Filters, entropy: bool, entropy_weights: object) -> Distribution:
    """Check a call's sampling settings, and return them as one record."""
    wants_entropies = checked_entropy(entropy) or entropy_weights is not None
    return Distribution(require_positive_number("the temperature", temperature), filters, wants_entropies)
