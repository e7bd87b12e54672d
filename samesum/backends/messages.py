"""The messages that the host sends to every rank with `Backend.send`, each with what a rank does about it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar, cast

from samesum.backends.replica import InitialStates, RankState
from samesum.core.adapters.adapter import Adapter
from samesum.core.diff.runners import ModelRunner
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.notes import tell
from samesum.core.scheduling.messages import StepNews, Turn, TurnReport
from samesum.core.training.learner import MASTERS, OutputsByPack, PassInputs, Piece
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Update

if TYPE_CHECKING:
    from samesum.torch_backend.runtime.handover import Bucket
    from samesum.torch_backend.runtime.runner import TorchRunner

Reply = TypeVar("Reply")
Around = Callable[[ModelRunner], AbstractContextManager[object]]  # gives a context for a rank's turn, like a profiler


def torch_runner(runner: ModelRunner) -> "TorchRunner":
    """Return the runner of a rank on the PyTorch path, with its full type."""
    return cast("TorchRunner", runner)


class Message(Generic[Reply]):
    """Asks every rank for the same thing. A subclass is a frozen dataclass of what the ranks need to know."""

    changes_weights = False  # if so and it fails, the weights may be half changed
    replies_to_first_process = False  # if so, a launcher's other processes get no replies

    def handle(self, state: RankState) -> Reply:
        """Do the work on one rank, and return that rank's reply."""
        raise NotImplementedError


@dataclass(frozen=True)
class RunTurn(Message[TurnReport | None]):
    """Runs a turn of requests. Only the first rank of each replica tells news and replies with a report.

    The new tokens of the requests that are left unfinished go out as news, so the host stores them while the device
    still runs the last step. With `reports_tokens` they are in the report, which all of a launcher's processes get.
    """

    turn: Turn
    around: Around
    reports_tokens: bool = False

    def handle(self, state: RankState) -> TurnReport | None:
        runner = state.runner
        scheduler = state.scheduler
        runner.counts.clear()
        scheduler.counts.clear()
        with self.around(runner):
            finished = scheduler.run(
                self.turn, runner.replica, tells_news=state.is_first_of_replica, is_interrupted=state.is_interrupted
            )
        if not state.is_first_of_replica:
            return None
        new_tokens = scheduler.take_new_tokens()
        if new_tokens and not self.reports_tokens:
            tell(StepNews(tokens=0, finished={}, new_tokens=new_tokens))
        return TurnReport(
            finished=finished,
            idle_pages=scheduler.pages.idle,
            counts=runner.counts + scheduler.counts,
            new_tokens=new_tokens if self.reports_tokens else None,
            occupancy=scheduler.occupancy,
        )


@dataclass(frozen=True)
class LoadModel(Message[None]):
    """Asks only for what comes before any message: that the model is loaded, and its cache reserved."""

    def handle(self, state: RankState) -> None:
        pass


@dataclass(frozen=True)
class SetAdapters(Message[None]):
    """Puts adapters into the runner's slots, which no unfinished request uses."""

    by_slot: Mapping[int, Adapter]

    def handle(self, state: RankState) -> None:
        for slot, adapter in self.by_slot.items():
            state.runner.set_adapter(slot, adapter)


@dataclass(frozen=True)
class MakeRoomForAdapters(Message[bool]):
    """Lets the PyTorch runner's KV cache give way to slots for these projections. The reply says whether it did."""

    projections: Sequence[str]

    def handle(self, state: RankState) -> bool:
        return torch_runner(state.runner).make_room_for(self.projections)


@dataclass(frozen=True)
class LoadUpdates(Message[None]):
    """Loads the tensors in `checkpoint.updates` into the PyTorch model."""

    changes_weights = True
    checkpoint: Checkpoint

    def handle(self, state: RankState) -> None:
        torch_runner(state.runner).load_weights(self.checkpoint)


@dataclass(frozen=True)
class LoadBucket(Message[None]):
    """Loads a bucket of shared GPU memory into the PyTorch model. A rank replies once it has read the tensors."""

    changes_weights = True
    bucket: "Bucket"

    def handle(self, state: RankState) -> None:
        torch_runner(state.runner).load_tensors(self.bucket.tensors())


@dataclass(frozen=True)
class RunPacks(Message[OutputsByPack]):
    """Runs packs forward and backward. With `waits_for_loss`, they are one round, and only run forward."""

    initial_states: InitialStates
    inputs: PassInputs
    starts_call: bool  # if so, the learner first marks its sum of gradients for `RollBack`
    waits_for_loss: bool

    def handle(self, state: RankState) -> OutputsByPack:
        learner = state.started_learner(self.initial_states)
        if self.starts_call:
            learner.mark()
        return learner.forward(self.inputs) if self.waits_for_loss else learner.accumulate(self.inputs)


@dataclass(frozen=True)
class RunBackward(Message[None]):
    """Runs the round that waits for its loss backward. `packs` are its packs, now with their gradients."""

    packs: Sequence[Pack]

    def handle(self, state: RankState) -> None:
        assert state.learner is not None
        state.learner.backward(self.packs)


@dataclass(frozen=True)
class RollBack(Message[bool]):
    """Undoes a failed call, which found `pack_count` packs in the sum. The reply says whether that sum is back."""

    pack_count: int

    def handle(self, state: RankState) -> bool:
        return state.learner is None or state.learner.roll_back(self.pack_count)


class FinishedSum(NamedTuple):
    """What a rank's learner gives before an update."""

    squares: int | None  # from `finish_sum`, and the same on every rank
    shared_digest: int | None
    masters_digest: int  # or 0 if it was not asked for


@dataclass(frozen=True)
class FinishSum(Message[FinishedSum]):
    """Turns the sum of the packs' gradients into that of this `step`, and asks for digests of the weights so far."""

    step: int
    digests_masters: bool

    def handle(self, state: RankState) -> FinishedSum:
        learner = state.learner
        assert learner is not None
        return FinishedSum(
            squares=learner.finish_sum(),
            shared_digest=learner.shared_digest(self.step),
            masters_digest=learner.masters_digest() if self.digests_masters else 0,
        )


@dataclass(frozen=True)
class ApplyUpdate(Message[int]):
    """Runs AdamW on the gradient of the `FinishSum` before it, and replies with the rank's digest of the new masters.

    With no `update`, it only drops the gradients, and replies with 0.
    """

    changes_weights = True
    update: Update | None

    def handle(self, state: RankState) -> int:
        if state.learner is None:
            return 0
        state.learner.apply(self.update)
        return state.learner.masters_digest() if self.update else 0


@dataclass(frozen=True)
class StartLearner(Message[None]):
    """Makes a rank's learner if it has none. That puts the adapter that is being learned into its slot."""

    initial_states: InitialStates

    def handle(self, state: RankState) -> None:
        state.started_learner(self.initial_states)


@dataclass(frozen=True)
class LoadMasters(Message[None]):
    """Replaces the named master weights by those of `source`, and with them the model's weights."""

    changes_weights = True
    initial_states: InitialStates
    source: Checkpoint
    names: Collection[str]

    def handle(self, state: RankState) -> None:
        state.started_learner(self.initial_states).load(MASTERS, self.source, self.names)


@dataclass(frozen=True)
class FetchPieces(Message[list[Piece]]):
    """Asks for each rank's pieces of one of the optimiser's states, for the named tensors."""

    initial_states: InitialStates
    optimizer_state: str
    names: Collection[str]
    replies_to_first_process: bool = False

    def handle(self, state: RankState) -> list[Piece]:
        return state.started_learner(self.initial_states).pieces(self.optimizer_state, self.names)


@dataclass(frozen=True)
class CallFunction(Message[Reply]):
    """Calls any function with each rank's state. It serves what looks into a model, such as a recording."""

    function: Callable[[RankState], Reply]

    def handle(self, state: RankState) -> Reply:
        return self.function(state)
