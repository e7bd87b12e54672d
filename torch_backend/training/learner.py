"""A rank's part of a training step: the sum of the packs' gradients, and AdamW on its replica's slices."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.constants import SQUARE_LIMBS
from samesum.core.settings.pass_ranges import ASYNC_TP, SP
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, STATES, Piece, StepInputs
from samesum.core.training.memory import LESS_MEMORY, activation_bytes
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Update
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.ops.optimizer.adamw import adamw
from samesum.torch_backend.ops.optimizer.sum_squares import sum_squares, total_of
from samesum.torch_backend.runtime.loading import reporting_memory
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.replicas import exchange
from samesum.torch_backend.training.row_sharding import RowSharding
from samesum.torch_backend.training.slots import Slot, slots_of
from samesum.torch_backend.training.tape import Tape, in_backward_order


class TorchLearner:
    """The runner samples from the very tensors that it writes to. Its states start at zero."""

    def __init__(self, runner: TorchRunner, settings: Settings) -> None:
        self._runner, self._settings, self._group = runner, settings, runner.group
        model, self._sums = runner.model, dict[Slot, Tensor]()
        self._units = [slots_of(model, modules, runner.replica, settings.dp) for modules in in_backward_order(model)]
        self._slots = [slot for unit in self._units for slot in unit]
        self._state_bytes = 4 * sum(slot.own.stop - slot.own.start for slot in self._slots)
        with self._working():
            runner.cache.make_room(len(STATES) * self._state_bytes)
            for slot in self._slots:
                slot.states = {state: slot.zeros() for state in STATES}

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A peer may be compiling, or have a much longer pack."""
        with (
            self._group.channel.patiently(),
            reporting_memory(self._group, LESS_MEMORY),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            yield

    def _tape(self, pack: Pack, inputs: StepInputs) -> Tape:
        model, rows = self._runner.model, len(pack.tokens)
        ranges = self._settings.token_ranges(model.spec.width)
        passes = next((own for own in ranges if rows <= own.last), ranges[-1]).passes
        self._runner.counts.update(name for name in (SP, ASYNC_TP) if name in passes)
        sharding = RowSharding(model.layout, rows, passes, str(self._settings.reduction))
        return Tape(model, pack, sharding, inputs.temperature, recompute=inputs.recompute)

    def _add(self, slot: Slot, term: Tensor) -> None:
        if slot in self._sums:
            self._sums[slot] += term
        else:
            self._sums[slot] = term

    def _add_over_replicas(self, slot: Slot, grad: Tensor | None, senders: int) -> None:
        """The first `senders` replicas have a gradient. Each adds its slices of those to its sum, in their order."""
        size, empty = slot.own.stop - slot.own.start, slot.held.new_empty(0, dtype=torch.float32)
        terms = [empty.new_empty(size * (replica < senders)) for replica in range(self._settings.dp)]
        sends = [empty if grad is None else grad[part] for part in slot.slices]
        exchange(self._group, sends, terms, "the sum of gradients")
        for term in terms[:senders]:
            self._add(slot, term)

    def _round(self, inputs: StepInputs, first: int, *, exchanges: bool) -> dict[int, Tensor]:
        """Each replica takes one of the packs from the `first` on, if one is left -> its logprobs"""
        index, senders = first + self._runner.replica, min(len(inputs.packs) - first, self._settings.dp)
        with self._group.replica.agreed(f"pack {index} of {[len(pack.tokens) for pack in inputs.packs]} rows"):
            tape = self._tape(inputs.packs[index], inputs) if index < len(inputs.packs) else None
            for unit, found in zip(self._units, tape.backward() if tape else repeat(None), strict=False):
                for slot in unit:
                    grad = None if found is None else _flat_gradient(slot, found.pop(slot.held, None))
                    if exchanges:
                        self._add_over_replicas(slot, grad, senders)
                    elif grad is not None:
                        self._add(slot, grad)
        return {index: tape.logprobs} if tape else {}

    def _sum_packs(self, inputs: StepInputs) -> dict[int, Tensor]:
        """Outside `full` mode a replica first sums its own packs, as DDP does, which saves all exchanges but one."""
        replicas, in_rounds, logprobs = self._settings.dp, self._settings.in_leaves, dict[int, Tensor]()
        for first in range(0, len(inputs.packs), replicas):
            logprobs |= self._round(inputs, first, exchanges=replicas > 1 and in_rounds)
        if replicas > 1 and not in_rounds:
            for slot in self._slots:
                self._add_over_replicas(slot, self._sums.pop(slot, None), min(len(inputs.packs), replicas))
        return logprobs

    def _sum_of_squares(self) -> int | None:
        """Over all ranks. It waits for the GPU."""
        limbs = [sum_squares(total[part]) for slot, total in self._sums.items() for part in slot.counted]
        own = torch.stack(limbs).sum(0).tolist() if limbs else [0] * SQUARE_LIMBS
        self._group.synchronize()
        self._group.replica.synchronize()
        by_rank = self._group.channel.peers.share("the gradient's norm", own)
        return total_of([sum(same) for same in zip(*by_rank, strict=True)])

    def gradients(self, inputs: StepInputs) -> tuple[dict[int, np.ndarray], int | None]:
        settings, spec, longest = self._settings, self._runner.model.spec, max(len(x.tokens) for x in inputs.packs)
        with self._working():
            sums = self._state_bytes * (1 if settings.in_leaves else settings.dp)
            self._runner.cache.make_room(sums + activation_bytes(spec, settings, longest, recompute=inputs.recompute))
            logprobs = self._sum_packs(inputs)
            for slot, total in self._sums.items():
                if slot.scale != 1:
                    total *= slot.scale
            squares = self._sum_of_squares()
        reported = {} if self._runner.rank % settings.tp else logprobs
        return {index: to_numpy(x) for index, x in reported.items()}, squares

    def _publish(self, slot: Slot) -> None:
        """After this replica's slice has been rounded into the weights."""
        held, master = slot.held.view(-1), slot.states[MASTERS]
        if slot.scale != 1 or slot.offset:
            rounded = (master * slot.scale).to(slot.dtype)
            held[slot.own] = rounded.float() + slot.offset if slot.offset else rounded
        if (replicas := self._settings.dp) > 1:
            sends: Sequence[Tensor] = [held[slot.own].clone()] * replicas
            exchange(self._group, sends, [held[part] for part in slot.slices], "the new weights")

    def apply(self, update: Update | None) -> None:
        sums, self._sums = self._sums, {}
        if update is None:
            return
        with self._working():
            for slot in self._slots:
                numbers = update.for_tensor(slot.held.dim())
                adamw(sums.pop(slot), *slot.states.values(), slot.held.view(-1)[slot.own], numbers)
                self._publish(slot)

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        with self._working():
            for slot in self._slots:
                slot.load(state, source, names)
                if state == MASTERS:
                    slot.held.view(-1)[slot.own] = slot.states[MASTERS]
                    self._publish(slot)

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        return [piece for slot in self._slots for piece in slot.pieces(state, names)]


def _flat_gradient(slot: Slot, found: Tensor | None) -> Tensor:
    """A router's selection bias has none."""
    size = slot.slices[-1].stop
    return slot.held.new_zeros(size, dtype=torch.float32) if found is None else found.flatten()[:size]
