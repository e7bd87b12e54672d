"""A rank's part of a training step: it sums the packs' gradients, and runs AdamW on its replica's slices.

A step is two calls. `gradients` runs each pack forward and backward, and changes no weight. `apply` then updates the
optimiser's states, and rounds the new master weights into the model.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat

import numpy as np
import torch
from torch import Tensor, fx

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.constants import GRADIENT_ROWS, SQUARE_LIMBS
from samesum.core.settings.pass_ranges import ASYNC_TP, SP
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, STATES, Piece, StepInputs
from samesum.core.training.memory import LESS_MEMORY, activation_bytes
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Update
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.ops.optimizer.adamw import adamw
from samesum.torch_backend.ops.optimizer.sum_squares import sum_squares, total_of
from samesum.torch_backend.runtime.loading import reporting_memory
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.pack_pass import PackPass, padded
from samesum.torch_backend.training.replicas import exchange
from samesum.torch_backend.training.slots import Slot, slots_of
from samesum.torch_backend.training.stages import modules_by_stage, traced_stages


class TorchLearner:
    """Trains a runner's model in place, so the runner samples from the very tensors that are updated.

    The methods are those of `core.training.learner.Learner`. The optimiser's states start at zero.
    """

    def __init__(self, runner: TorchRunner, settings: Settings) -> None:
        self._runner = runner
        self._settings = settings
        self._group = runner.group
        self._grad_sums: dict[Slot, Tensor] = {}
        self._stages_by_passes: dict[tuple[str, ...], list[fx.GraphModule]] = {}
        # The backward pass yields its gradients in stages, and each stage has a list of slots.
        model = runner.model
        self._slots_by_stage = [
            slots_of(model, modules, runner.replica, settings.dp) for modules in reversed(modules_by_stage(model))
        ]
        self._slots = [slot for stage_slots in self._slots_by_stage for slot in stage_slots]
        self._state_bytes = 4 * sum(slot.local_size for slot in self._slots)  # of one fp32 state
        with self._working():
            runner.cache.make_room(len(STATES) * self._state_bytes)
            for slot in self._slots:
                slot.states = {state: slot.zeros() for state in STATES}

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Turn off autograd and autocast, and wait longer for peers, which may be compiling or have a longer pack."""
        with (
            self._group.channel.patiently(),
            reporting_memory(self._group, LESS_MEMORY),
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            yield

    def _forward(self, pack: Pack, inputs: StepInputs) -> PackPass:
        """Run a pack's forward pass, with the passes of the token range that its size falls in."""
        model = self._runner.model
        rows = len(pack.tokens)
        ranges = self._settings.token_ranges(model.spec.width)
        token_range = next((token_range for token_range in ranges if rows <= token_range.last), ranges[-1])
        passes = tuple(name for name in (SP, ASYNC_TP) if name in token_range.passes)
        self._runner.counts.update(passes)
        if passes not in self._stages_by_passes:
            self._stages_by_passes[passes] = traced_stages(model, passes)
        if SP in passes:  # no block of a sum over the rows may be cut between two ranks
            pack = padded(pack, GRADIENT_ROWS * model.layout.size)
        stages = self._stages_by_passes[passes]
        return PackPass(model, stages, pack, temperature=inputs.temperature, recompute=inputs.recompute)

    def _accumulate(self, slot: Slot, term: Tensor) -> None:
        if slot in self._grad_sums:
            self._grad_sums[slot] += term
        else:
            self._grad_sums[slot] = term

    def _accumulate_over_replicas(self, slot: Slot, grad: Tensor | None, senders: int) -> None:
        """Send each replica its slice of `grad`, and add the slices that arrive to the sum, in replica order.

        Only the first `senders` replicas have a gradient.
        """
        empty = slot.weight.new_empty(0, dtype=torch.float32)
        terms = [empty.new_empty(slot.local_size if replica < senders else 0) for replica in range(self._settings.dp)]
        sends = [empty if grad is None else grad[replica_slice] for replica_slice in slot.slices]
        exchange(self._group, sends, terms, "the sum of gradients")
        for term in terms[:senders]:
            self._accumulate(slot, term)

    def _run_round(self, inputs: StepInputs, first_pack: int, *, exchanges: bool) -> dict[int, Tensor]:
        """Run one pack on each replica, from `first_pack` on, and return this replica's logprobs by pack.

        A replica for which no pack is left still takes part in the exchanges.
        """
        pack_index = first_pack + self._runner.replica
        senders = min(len(inputs.packs) - first_pack, self._settings.dp)
        with self._group.replica.agreed(f"pack {pack_index} of {[len(pack.tokens) for pack in inputs.packs]} rows"):
            pack_pass = self._forward(inputs.packs[pack_index], inputs) if pack_index < len(inputs.packs) else None
            grads_by_stage = pack_pass.backward() if pack_pass else repeat(None)
            for slots, grads in zip(self._slots_by_stage, grads_by_stage, strict=False):
                for slot in slots:
                    grad = None if grads is None else _flat_gradient(slot, grads.pop(slot.weight, None))
                    if exchanges:
                        self._accumulate_over_replicas(slot, grad, senders)
                    elif grad is not None:
                        self._accumulate(slot, grad)
        return {pack_index: pack_pass.logprobs[: len(inputs.packs[pack_index].tokens)]} if pack_pass else {}

    def _sum_packs(self, inputs: StepInputs) -> dict[int, Tensor]:
        """Sum all packs' gradients, and return the logprobs of this replica's packs.

        In `full` mode the replicas exchange gradients in every round, so the sum follows the order of the packs.
        Otherwise a replica first sums its own packs, as DDP does, which saves all exchanges but one.
        """
        replicas = self._settings.dp
        in_pack_order = self._settings.in_leaves
        logprobs: dict[int, Tensor] = {}
        for first_pack in range(0, len(inputs.packs), replicas):
            logprobs |= self._run_round(inputs, first_pack, exchanges=replicas > 1 and in_pack_order)
        if replicas > 1 and not in_pack_order:
            senders = min(len(inputs.packs), replicas)
            for slot in self._slots:
                self._accumulate_over_replicas(slot, self._grad_sums.pop(slot, None), senders)
        return logprobs

    def _sum_of_squares(self) -> int | None:
        """Return the exact sum of the gradient's squares over all ranks, or None if one is not finite.

        This waits for the GPU.
        """
        limbs_by_run = [sum_squares(grad[run]) for slot, grad in self._grad_sums.items() for run in slot.counted_runs]
        local_limbs = torch.stack(limbs_by_run).sum(0).tolist() if limbs_by_run else [0] * SQUARE_LIMBS
        self._group.synchronize()
        self._group.replica.synchronize()
        limbs_by_rank = self._group.channel.peers.share("the gradient's norm", local_limbs)
        return total_of([sum(limb) for limb in zip(*limbs_by_rank, strict=True)])

    def gradients(self, inputs: StepInputs) -> tuple[dict[int, np.ndarray], int | None]:
        """Sum the step's gradients, and return the logprobs by pack and the gradient's sum of squares.

        Only a replica's first rank reports logprobs.
        """
        settings = self._settings
        longest_pack = max(len(pack.tokens) for pack in inputs.packs)
        with self._working():
            grad_bytes = self._state_bytes * (1 if settings.in_leaves else settings.dp)
            pack_bytes = activation_bytes(self._runner.model.spec, settings, longest_pack, recompute=inputs.recompute)
            self._runner.cache.make_room(grad_bytes + pack_bytes)
            with _differentiable(self._runner.model):
                logprobs = self._sum_packs(inputs)
            for slot, grad in self._grad_sums.items():
                if slot.scale != 1:
                    grad *= slot.scale
            squares = self._sum_of_squares()
        if self._runner.rank % settings.tp != 0:
            return {}, squares
        return {index: to_numpy(pack_logprobs) for index, pack_logprobs in logprobs.items()}, squares

    def _publish(self, slot: Slot) -> None:
        """Give this replica's slice of the weight its scale or offset, and exchange slices with the other replicas.

        The caller has already rounded the slice's master weights into the weight.
        """
        flat_weight = slot.weight.view(-1)
        if slot.scale != 1 or slot.offset:
            rounded = (slot.states[MASTERS] * slot.scale).to(slot.dtype)
            flat_weight[slot.local_slice] = rounded.float() + slot.offset if slot.offset else rounded
        replicas = self._settings.dp
        if replicas > 1:
            sends: Sequence[Tensor] = [flat_weight[slot.local_slice].clone()] * replicas
            receives = [flat_weight[replica_slice] for replica_slice in slot.slices]
            exchange(self._group, sends, receives, "the new weights")

    def apply(self, update: Update | None) -> None:
        """Run AdamW on the summed gradients. With None, only drop them."""
        grad_sums = self._grad_sums
        self._grad_sums = {}
        if update is None:
            return
        with self._working():
            for slot in self._slots:
                coefficients = update.for_tensor(slot.weight.dim())
                local_weight = slot.weight.view(-1)[slot.local_slice]
                adamw(grad_sums.pop(slot), *slot.states.values(), local_weight, coefficients)
                self._publish(slot)

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        """Load a state for the named tensors, or for all. New master weights also become the model's weights."""
        with self._working():
            for slot in self._slots:
                slot.load(state, source, names)
                if state == MASTERS:
                    slot.weight.view(-1)[slot.local_slice] = slot.states[MASTERS]
                    self._publish(slot)

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        """Return this rank's pieces of a state, for the named tensors."""
        return [piece for slot in self._slots for piece in slot.pieces(state, names)]


@contextmanager
def _differentiable(model: CausalLM) -> Iterator[None]:
    """Make autograd give the model's parameters fp32 gradients. Outside the block, sampling pays nothing for that."""
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        model.requires_grad_(False)


def _flat_gradient(slot: Slot, grad: Tensor | None) -> Tensor:
    """Flatten a slot's gradient. A parameter without one, such as a router's selection bias, gets zeros."""
    size = slot.slices[-1].stop
    if grad is None:
        return slot.weight.new_zeros(size, dtype=torch.float32)
    return grad.flatten()[:size]
