"""The host's account of the gradients that the ranks have summed since the last step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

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
from samesum.core.training.learner import PackOutputs, PassInputs, norm_and_update
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Progress, Recipe

_REMEDY = "call zero_grad, and start the step again"


class Accumulator:
    """Has the learners run packs and sum their gradients, and knows whether that sum is whole.

    Attributes:
        packs: The packs that have been added since the last step, in their order.
        calls: The number of calls that brought them.
    """

    def __init__(self, backend: Backend, initial_states: Callable[[], InitialStates]) -> None:
        self._backend = backend
        self._initial_states = initial_states
        self.packs: list[Pack] = []
        self.calls = 0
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

    def apply(self, recipe: Recipe, progress: Progress) -> float:
        """Make a step from the sum, and return the gradient's norm. If that is not finite, no weight has changed.

        The sum is empty afterwards, even after a failure. The norm takes a message of its own, so that a failure there
        leaves the weights whole.
        """
        try:
            squares = self._send(FinishSum())[0]  # every rank has the same
        except BaseException as error:
            with suppress(InputError, RankError):
                self.drop()
            error.add_note("The gradients since the last step are gone; start the step again.")
            raise
        grad_norm, update = norm_and_update(squares, recipe, progress)
        self._forget()
        self._send(ApplyUpdate(update))
        return grad_norm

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
