"""A rank's part of a training step: it sums the packs' gradients, and runs AdamW on its replica's slices.

The replicas take the packs in rounds, and run each forward and backward, which changes no weight. `apply` then updates
the optimiser's states, and rounds the new master weights into the model.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor, fx

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.settings.filters import NO_FILTERS
from samesum.core.settings.pass_ranges import ASYNC_TP, SP
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, STATES, OutputsByPack, PassInputs, Piece
from samesum.core.training.memory import LESS_MEMORY, activation_bytes, filter_bytes, logit_gradient_bytes
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Update
from samesum.core.training.trainable import WHOLE_MODEL, Trainable
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.nn.experts import GroupedLinear
from samesum.torch_backend.nn.weights.shards import ParameterShard
from samesum.torch_backend.runtime.loading import reporting_memory
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.digester import Digester
from samesum.torch_backend.training.expert_owners import RoundPlan, with_owners
from samesum.torch_backend.training.gradient_norm import JOINED_BYTES, sum_of_squares
from samesum.torch_backend.training.gradient_sums import GradientSums
from samesum.torch_backend.training.pack_pass import PackPass
from samesum.torch_backend.training.replicas import exchange
from samesum.torch_backend.training.shared_weights import SharedWeights
from samesum.torch_backend.training.slot_groups import slot_groups
from samesum.torch_backend.training.slots import Slot
from samesum.torch_backend.training.stages import traced_stages
from samesum.torch_backend.training.trained import trained_on


class _Round(NamedTuple):
    """At most one pack for each replica, between their forward and backward passes."""

    inputs: PassInputs
    pack_index: int  # this replica's, in `inputs.packs`
    pack_pass: PackPass | None  # None if no pack is left for this replica, and it need not serve experts
    cache_pages: int  # of the KV cache, once it had made room for the round

    @property
    def reported_pass(self) -> PackPass | None:
        """The pass of this replica's pack, or None if it has none."""
        return self.pack_pass if self.pack_index < len(self.inputs.packs) else None


class TorchLearner:
    """Trains a runner's model or its learned adapter in place, so it samples from the very tensors that are updated.

    The methods are those of `core.training.learner.Learner`. The optimiser's states start at zero.
    """

    def __init__(self, runner: TorchRunner, settings: Settings, trainable: Trainable = WHOLE_MODEL) -> None:
        self._runner = runner
        self._settings = settings
        self._trainable = trainable
        self._group = runner.group
        self._kept_round: _Round | None = None
        self._stages_by_passes: dict[tuple[str, ...], list[fx.GraphModule]] = {}
        self._loaded_kinds: set[tuple[int, bool, bool, bool]] = set()
        with self._working():
            self._model, shards_by_stage = trained_on(runner, trainable)
        self._frozen_stages = next(index for index, shards in enumerate(shards_by_stage) if shards)
        # The backward pass yields its gradients in stages, and each stage has a list of slots.
        self._slots_by_stage = [list(map(self._new_slot, shards)) for shards in reversed(shards_by_stage)]
        self._slots = [slot for stage_slots in self._slots_by_stage for slot in stage_slots]
        self._state_bytes = 4 * sum(slot.local_size for slot in self._slots)  # of one fp32 state
        unsliced_bytes = 4 * sum(slot.local_size * len(slot.slices) for slot in self._slots)
        self._sums = GradientSums(self._state_bytes if settings.in_leaves else unsliced_bytes)
        self._round_plan = RoundPlan()
        if settings.experts_span_replicas:
            self._leave_experts_to_owners()
        with self._working():
            runner.cache.make_room(len(STATES) * self._state_bytes)
            self._slot_groups = list(slot_groups(self._slots))
            self._masters = Digester(run for slot in self._slots for run in slot.placed_runs(MASTERS))
            self._shared_weights: SharedWeights | None = None
            if settings.dp > 1:
                with_experts = not settings.experts_span_replicas
                self._shared_weights = SharedWeights(runner.model, self._slots, with_experts=with_experts)

    def _new_slot(self, shard: ParameterShard) -> Slot:
        """Make a parameter's slot. Its states are cut among the replicas, unless only this rank holds its experts."""
        dtype = self._model.layout.dtype
        if self._settings.experts_span_replicas and isinstance(shard.layer, GroupedLinear):
            return Slot(shard, dtype, replica=0, replicas=1)
        return Slot(shard, dtype, self._runner.replica, self._settings.dp)

    def _leave_experts_to_owners(self) -> None:
        """Have `ExpertOwners` run the experts and sum their gradients, and take their slots out of the stages."""
        owned_by_stage = [[slot for slot in slots if not slot.is_sliced] for slots in self._slots_by_stage]
        _head, *owned_by_block, _embedding = owned_by_stage
        self._slots_by_stage = [[slot for slot in slots if slot.is_sliced] for slots in self._slots_by_stage]
        sums = self._sums

        def add_gradient(slot: Slot, grad: Tensor | None) -> None:
            sums.add(slot, _flat_gradient(slot, grad))

        self._model = with_owners(self._model, owned_by_block[::-1], self._round_plan, add_gradient)

    @contextmanager
    def _agreed(self, direction: str, inputs: PassInputs, pack_index: int) -> Iterator[None]:
        """Compare a round's pass between the ranks that call collectives together, in place of each of those calls."""
        name = f"the {direction} pass of"
        rows = f"{[len(pack.tokens) for pack in inputs.packs]} rows"  # they determine the calls and their shapes
        with (
            self._group.agreed(f"{name} {rows}") if self._settings.experts_span_replicas else nullcontext(),
            self._group.replica.agreed(f"{name} pack {pack_index} of {rows}"),
        ):
            yield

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

    def _passes_for(self, pack: Pack) -> tuple[str, ...]:
        """Return the passes of the token range that a pack's size falls in."""
        rows = len(pack.tokens)
        ranges = self._settings.token_ranges(self._model.spec.width)
        token_range = next((token_range for token_range in ranges if rows <= token_range.last), ranges[-1])
        return tuple(name for name in (SP, ASYNC_TP) if name in token_range.passes)

    def _row_multiple(self, passes: Collection[str]) -> int:
        """Return what a pack is padded to. Under SP, no block of a sum over the rows may be cut between two ranks."""
        return GRADIENT_ROWS * self._settings.tp if SP in passes else 1

    def _padded_rows(self, pack: Pack) -> int:
        """Count the rows that a pack runs with."""
        rows = len(pack.tokens)
        return rows + -rows % self._row_multiple(self._passes_for(pack))

    def _suits_head_pass(self, pack: Pack, inputs: PassInputs) -> bool:
        """Say whether `head_pass` may run a pack whose gradients are known."""
        distribution = inputs.distribution
        if distribution.filters != NO_FILTERS or distribution.entropy or not self._model.layout.invariant:
            return False
        return logit_gradient_bytes(self._model.spec, self._settings, len(pack.tokens), self._trainable) > 0

    def _forward(self, pack: Pack, inputs: PassInputs, *, uses_head_pass: bool) -> PackPass:
        """Run a pack's forward pass."""
        model = self._model
        passes = self._passes_for(pack)
        if not launcher.is_loading_only():
            self._runner.counts.update(passes)
        if passes not in self._stages_by_passes:
            self._stages_by_passes[passes] = traced_stages(model, passes)
        return PackPass(
            model,
            self._stages_by_passes[passes],
            pack,
            distribution=inputs.distribution,
            recompute=inputs.recompute,
            frozen_stages=self._frozen_stages,
            row_multiple=self._row_multiple(passes),
            uses_head_pass=uses_head_pass,
        )

    def _load_kernels(self, pack: Pack, inputs: PassInputs, *, uses_head_pass: bool) -> None:
        """Before the first pack of its kind, go through it without launching our kernels, and compile them in parallel.

        Compiled one by one as the pack meets them, they take several times as long.
        """
        kind = (next_power_of_two(len(pack.tokens)), pack.sharing is None, inputs.distribution.entropy, uses_head_pass)
        if self._group.device.type != "cuda" or kind in self._loaded_kinds:
            return
        with launcher.loading_in_threads():
            for gradients in self._forward(pack, inputs, uses_head_pass=uses_head_pass).backward():
                gradients.clear()
        self._loaded_kinds.add(kind)

    def _accumulate_over_replicas(self, slot: Slot, grad: Tensor | None, senders: int) -> None:
        """Send each replica its slice of `grad`, and add the slices that arrive to the sum, in replica order.

        Only the first `senders` replicas have a gradient.
        """
        empty = slot.weight.new_empty(0, dtype=torch.float32)
        terms = [empty.new_empty(slot.local_size if replica < senders else 0) for replica in range(self._settings.dp)]
        sends = [empty if grad is None else grad[replica_slice] for replica_slice in slot.slices]
        exchange(self._group, sends, terms, "the sum of gradients")
        for term in terms[:senders]:
            self._sums.add(slot, term)

    def _make_room(self, inputs: PassInputs) -> None:
        """Have the KV cache give back what the sums and the longest pack need."""
        longest_pack = max(len(pack.tokens) for pack in inputs.packs)
        spec = self._runner.model.spec
        pack_bytes = activation_bytes(
            spec, self._settings, longest_pack, recompute=inputs.recompute, trainable=self._trainable
        )
        pack_bytes += filter_bytes(spec, inputs.distribution.filters, longest_pack)
        self._runner.cache.make_room(self._sums.bytes_to_come + pack_bytes)

    def _forward_round(self, inputs: PassInputs, *, knows_gradients: bool) -> _Round:
        """Run this replica's pack of a round forward. `knows_gradients` says that the packs' gradients are final.

        In `full` mode the replicas take the packs in their own order. Otherwise each sums its own packs, so a pack
        goes to the replica that it would go to if all packs since the last step had come in one call.

        If experts span the replicas, all must take part in every layer. So one that has no pack runs the round's last
        too, and its results are dropped.
        """
        first_replica = 0 if self._settings.in_leaves else self._sums.pack_count
        pack_index = (self._runner.replica - first_replica) % self._settings.dp
        pack_pass = None
        serves_experts = self._settings.experts_span_replicas
        if serves_experts:
            rows_by_pack = list(map(self._padded_rows, inputs.packs))
            self._round_plan.start(rows_by_pack, first_replica, tp=self._settings.tp, dp=self._settings.dp)
        with self._agreed("forward", inputs, pack_index):
            if pack_index < len(inputs.packs) or serves_experts:
                pack = inputs.packs[min(pack_index, len(inputs.packs) - 1)]
                uses_head_pass = knows_gradients and self._suits_head_pass(pack, inputs)
                self._load_kernels(pack, inputs, uses_head_pass=uses_head_pass)
                pack_pass = self._forward(pack, inputs, uses_head_pass=uses_head_pass)
        return _Round(inputs, pack_index, pack_pass, self._runner.cache.size.pages)

    def _backward_round(self, round_: _Round) -> None:
        """Run this replica's pack of a round backward, and add the round's gradients to the sums.

        In `full` mode the replicas exchange gradients in every round, so the sum follows the order of the packs. One
        that has no pack still takes part. Otherwise a replica first sums its own packs, as DDP does, which saves all
        exchanges but one.
        """
        exchanges = self._settings.dp > 1 and self._settings.in_leaves
        senders = len(round_.inputs.packs)
        has_pack = round_.pack_index < senders
        with self._agreed("backward", round_.inputs, round_.pack_index):
            grads_by_stage = round_.pack_pass.backward() if round_.pack_pass else repeat(None)
            for slots, grads in zip(self._slots_by_stage, grads_by_stage, strict=False):
                for slot in slots:
                    grad = grads.pop(slot.weight, None) if grads else None
                    grad = _flat_gradient(slot, grad) if has_pack else None
                    if exchanges:
                        self._accumulate_over_replicas(slot, grad, senders)
                    elif grad is not None:
                        self._sums.add(slot, grad)
        self._sums.pack_count += senders

    def _outputs(self, passes: dict[int, PackPass | None]) -> OutputsByPack:
        """Return the outputs of this replica's packs. Only a replica's first rank reports them."""
        self._group.synchronize()
        self._group.replica.synchronize()
        if self._runner.rank % self._settings.tp != 0:
            return {}
        return {index: pack_pass.outputs() for index, pack_pass in passes.items() if pack_pass}

    def accumulate(self, inputs: PassInputs) -> OutputsByPack:
        """Run the packs forward and backward, round by round, and add their gradients to the sums."""
        replicas = self._settings.dp
        passes = {}
        with self._working(), _differentiable(self._slots):
            self._make_room(inputs)
            for first_pack in range(0, len(inputs.packs), replicas):
                round_inputs = inputs._replace(packs=inputs.packs[first_pack : first_pack + replicas])
                round_ = self._forward_round(round_inputs, knows_gradients=True)
                self._backward_round(round_)
                passes[first_pack + round_.pack_index] = round_.reported_pass
            return self._outputs(passes)

    def forward(self, inputs: PassInputs) -> OutputsByPack:
        """Run a round forward, and keep its activations for `backward`."""
        self._kept_round = None
        with self._working(), _differentiable(self._slots):
            self._make_room(inputs)
            round_ = self._kept_round = self._forward_round(inputs, knows_gradients=False)
            return self._outputs({round_.pack_index: round_.reported_pass})

    def backward(self, packs: Sequence[Pack]) -> None:
        """Run the kept round backward with the gradients of `packs`, and add the results to the sums."""
        round_ = self._kept_round
        assert round_ is not None
        self._kept_round = None
        with self._working(), _differentiable(self._slots):
            if self._runner.cache.size.pages > round_.cache_pages:  # the loss function has scored or sampled
                self._make_room(round_.inputs)
            if round_.reported_pass:
                round_.reported_pass.take_gradients(packs[round_.pack_index])
            self._backward_round(round_)

    def mark(self) -> None:
        """Remember the sums as they are now, for `roll_back`."""
        self._sums.mark()

    def roll_back(self, pack_count: int) -> bool:
        """Drop a kept round, and go back to the marked sums. Return False if they are gone."""
        self._kept_round = None
        return self._sums.roll_back(pack_count)

    def finish_sum(self) -> int | None:
        """Turn the sums into the master weights' gradient, and return the sum of its squares over all ranks."""
        settings = self._settings
        with self._working():
            # Sampling may have filled the memory since the last pack, and a failure in `apply` would cost the weights.
            largest_weight = max(slot.weight.numel() for slot in self._slots)
            self._runner.cache.make_room(8 * largest_weight + min(self._state_bytes, JOINED_BYTES))
            if settings.dp > 1 and not settings.in_leaves:
                senders = min(self._sums.pack_count, settings.dp)
                replica_sums = self._sums.take()
                for slot in self._slots:
                    if slot.is_sliced:
                        self._accumulate_over_replicas(slot, replica_sums.pop(slot, None), senders)
                    else:
                        self._sums.add(slot, replica_sums.pop(slot))
            for slot, grad in self._sums.by_slot.items():
                if slot.scale != 1:
                    grad *= slot.scale
            return sum_of_squares(self._sums.by_slot, self._group)

    def _publish(self, slot: Slot, flat_weight: Tensor) -> None:
        """Give this replica's slice its scale or offset, get the other replicas' slices, and store all in the weight.

        `flat_weight` has the weight's `flattened` spans. The caller has rounded the slice's master weights into it.
        """
        if slot.scale != 1 or slot.offset:
            rounded = (slot.states[MASTERS] * slot.scale).to(slot.dtype)
            flat_weight[slot.local_slice] = rounded.float() + slot.offset if slot.offset else rounded
        if slot.is_sliced:
            sends: Sequence[Tensor] = [flat_weight[slot.local_slice].clone()] * self._settings.dp
            receives = [flat_weight[replica_slice] for replica_slice in slot.slices]
            exchange(self._group, sends, receives, "the new weights")
        slot.store(flat_weight)

    def apply(self, update: Update | None) -> None:
        """Run AdamW on the summed gradients. With None, only drop them."""
        grad_sums = self._sums.take()
        if update is None:
            return
        with self._working():
            for group in self._slot_groups:
                flat_weights = group.step([grad_sums.pop(slot) for slot in group.slots], update)
                for slot, flat_weight in zip(group.slots, flat_weights, strict=True):
                    self._publish(slot, flat_weight)

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        """Load a state for the named tensors, or for all. New master weights also become the model's weights."""
        with self._working():
            for slot in self._slots:
                slot.load(state, source, names)
                if state == MASTERS:
                    flat_weight = slot.flat_weight()
                    flat_weight[slot.local_slice] = slot.states[MASTERS]
                    self._publish(slot, flat_weight)

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        """Return this rank's pieces of a state, for the named tensors."""
        return [piece for slot in self._slots for piece in slot.pieces(state, names)]

    def masters_digest(self) -> int:
        """Return the digest of this rank's pieces of the master weights."""
        with self._working():
            return self._masters.digest()

    def shared_digest(self, step: int) -> int | None:
        """Return this step's digest of the weights that the other replicas hold too, or None if there are none."""
        with self._working():
            return self._shared_weights.digest(step) if self._shared_weights else None


@contextmanager
def _differentiable(slots: Sequence[Slot]) -> Iterator[None]:
    """Make autograd give the slots' parameters fp32 gradients. Outside the block, sampling pays nothing for that."""
    for slot in slots:
        slot.weight.grad_dtype = torch.float32
        slot.weight.requires_grad_(True)
    try:
        yield
    finally:
        for slot in slots:
            slot.weight.requires_grad_(False)


def _flat_gradient(slot: Slot, grad: Tensor | None) -> Tensor:
    """Flatten a slot's gradient. A parameter without one, such as a router's selection bias, gets zeros."""
    if grad is None:
        return slot.weight.new_zeros(slot.slices[-1].stop, dtype=torch.float32)
    return slot.blocks.flattened(grad)
