"""The host's account of the gradients that the ranks have summed since the last step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from samesum.backends.backend import Backend
from samesum.backends.messages import (
    ApplyUpdate,
    FinishSum,
    Message,
    Reply,
    RollBack,
    RunBackward,
    RunPacks,
)
from samesum.backends.replica import InitialStates
from samesum.core.errors import InputError, RankError
from samesum.core.numerics.tensor_digests import total
from samesum.core.training.learner import PackOutputs, PassInputs, norm_and_update
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Progress, Recipe
from samesum.core.training.step_digests import require_replicas_agree

_REMEDY = "call zero_grad, and start the step again"


class AppliedStep(NamedTuple):
    """The gradient's norm in a step, and the digests of the master weights before and after it."""

    grad_norm: float
    start_digest: int
    masters_digest: int


class Accumulator:
    """Has the learners run packs and sum their gradients, and knows whether that sum is whole.

    Attributes:
        packs: The packs that have been added since the last step, in their order.
        calls: The number of calls that brought them.
        masters_digest: That of the ranks' master weights, if it is known. Whoever else changes them resets it.
    """

    def __init__(self, backend: Backend, initial_states: Callable[[], InitialStates]) -> None:
        self._backend = backend
        self._initial_states = initial_states
        self.packs: list[Pack] = []
        self.calls = 0
        self.masters_digest: int | None = None
        self._has_call_started = False  # on the ranks

    def _send(self, message: Message[Reply]) -> list[Reply]:
        """Send a message to the learners, and return their replies by rank."""
        self._backend.start_afresh()  # the weights may change, and the KV cache give way
        return self._backend.send(message)

    @property
    def _is_on_ranks(self) -> bool:
        """Say whether the ranks still hold what they were sent since the last step."""
        return self._backend.is_loaded and self._backend.holds_gradients

    def require_whole(self) -> None:
        """Raise `InputError` if gradients were lost, and the caller has not given them up with `drop`."""
        if (self.packs or self._has_call_started) and not self._is_on_ranks:
            if not self._backend.is_loaded:
                self._backend.require_reloadable()
            raise InputError(f"the gradients since the last step were lost in a failure or in close; {_REMEDY}")

    @contextmanager
    def call(self) -> Iterator[None]:
        """Make the block one call, whose packs count only if it raises nothing.

        After an exception the sum is that of the earlier calls. If it cannot be, a note on the exception says so.
        """
        self.require_whole()
        pack_count = len(self.packs)
        try:
            yield
        except BaseException as error:
            del self.packs[pack_count:]
            if self._has_call_started:
                self._roll_back()
            self._note_loss(error)
            raise
        else:
            self.calls += 1
        finally:
            self._has_call_started = False

    def _note_loss(self, error: BaseException) -> None:
        if self.packs and not self._is_on_ranks:
            error.add_note(f"The gradients of the earlier calls since the last step are gone; {_REMEDY}.")

    def _roll_back(self) -> None:
        """Bring back the sum of `packs` on the ranks, or else empty it."""
        backend = self._backend
        is_back = False
        with suppress(InputError, RankError):  # the caller is about to raise the first cause
            try:
                is_back = backend.is_loaded and all(self._send(RollBack(len(self.packs))))
            finally:
                if not (is_back and self.packs):
                    backend.holds_gradients = False
                if not is_back and backend.is_loaded:
                    self._send(ApplyUpdate(None))

    def _run(self, inputs: PassInputs, *, waits_for_loss: bool) -> list[PackOutputs]:
        self.require_whole()
        starts_call = not self._has_call_started
        self._has_call_started = True
        message = RunPacks(self._initial_states(), inputs, starts_call=starts_call, waits_for_loss=waits_for_loss)
        by_pack = {index: outputs for reply in self._send(message) for index, outputs in reply.items()}
        self._backend.holds_gradients = True
        return [by_pack[index] for index in range(len(inputs.packs))]

    def accumulate(self, inputs: PassInputs) -> list[PackOutputs]:
        """Within a `call`, run packs forward and backward, and return their outputs."""
        outputs = self._run(inputs, waits_for_loss=False)
        self.packs += inputs.packs
        return outputs

    def forward(self, inputs: PassInputs) -> list[PackOutputs]:
        """Within a `call`, run a round forward, and return its packs' outputs. No rank waits until the next message."""
        return self._run(inputs, waits_for_loss=True)

    def backward(self, packs: Sequence[Pack]) -> None:
        """Run the round of the last `forward` backward. `packs` are its packs, now with their gradients."""
        self.require_whole()
        self._send(RunBackward(packs))
        self.packs += packs

    def apply(self, recipe: Recipe, progress: Progress) -> AppliedStep:
        """Make a step from the sum. If the gradient's norm is not finite, no weight has changed.

        The sum is empty afterwards, even after a failure. The norm takes a message of its own, so that a failure there
        leaves the weights whole. The replicas' weights are compared then too, so a gradient that came from damaged ones
        is never applied.
        """
        start_digest = self.masters_digest
        try:
            replies = self._send(FinishSum(progress.steps, digests_masters=start_digest is None))
            require_replicas_agree([reply.shared_digest for reply in replies], self._backend.settings.tp)
        except BaseException as error:
            with suppress(InputError, RankError):
                self.drop()
            error.add_note("The gradients since the last step are gone; start the step again.")
            raise
        if start_digest is None:
            start_digest = total(reply.masters_digest for reply in replies)
        grad_norm, update = norm_and_update(replies[0].squares, recipe, progress)
        self._forget()
        digests_by_rank = self._send(ApplyUpdate(update))
        self.masters_digest = total(digests_by_rank) if update else start_digest
        return AppliedStep(grad_norm, start_digest, self.masters_digest)

    def drop(self) -> None:
        """Empty the sum."""
        is_on_ranks = self._is_on_ranks
        self._forget()
        if is_on_ranks:
            self._send(ApplyUpdate(None))

    def _forget(self) -> None:
        self.packs = []
        self.calls = 0
        self._backend.holds_gradients = False
