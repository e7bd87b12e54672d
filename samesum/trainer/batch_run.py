"""Runs one call's sequences forward and backward, and between the two, the caller's loss function."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from samesum.backends.accumulator import Accumulator
from samesum.backends.backend import Backend
from samesum.core.errors import RankError, some_of
from samesum.core.interrupts import SignalHold
from samesum.core.training.learner import Distribution, PackOutputs, PassInputs, experts_by_layer
from samesum.core.training.memory import require_host_room_for_pack
from samesum.core.training.packs import Pack, packs_of, sequences_by_pack
from samesum.trainer.inputs import weights_of_sequence
from samesum.trainer.losses import BatchLossFunction, Loss, LossFunction, loss_of_batch, loss_of_sequence, total_loss

_END_OF_LOSS = "the end of the loss function"


class BatchRun:
    """Adds the gradient of a loss over some sequences to the accumulator, within one of its calls.

    A loss function runs between two messages to the ranks, so it may take any time, and may score or sample.

    Args:
        backend: The ranks.
        accumulator: Their sum of gradients.
        hold: Keeps signals waiting, except while a loss function runs.
        sequences: The checked tokens.
        pack_tokens: The most tokens in a pack.
        share_prefixes: Whether a pack holds the blocks that its sequences share once.
        distribution: How the logits become logprobs.
        recompute: Whether the backward pass runs each block again.

    Attributes:
        logprobs: Those of each sequence that has run forward, by its index.
        entropies: The same, or empty if `distribution` does not want them.
        computed_tokens: The rows of the packs whose gradient has been added.
    """

    def __init__(
        self,
        backend: Backend,
        accumulator: Accumulator,
        hold: SignalHold,
        sequences: Sequence[Sequence[int]],
        *,
        pack_tokens: int,
        share_prefixes: bool,
        distribution: Distribution,
        recompute: bool,
    ) -> None:
        self._backend = backend
        self._accumulator = accumulator
        self._hold = hold
        self._sequences = sequences
        self._pack_tokens = pack_tokens
        self._share_prefixes = share_prefixes
        self._inputs_without_packs = PassInputs([], distribution, recompute)
        self.logprobs: dict[int, np.ndarray] = {}
        self.entropies: dict[int, np.ndarray] = {}
        self.computed_tokens = 0
        # By the first sequence of some packs, so that packs which run forward twice count once.
        self._expert_loads: dict[int, list[np.ndarray]] = {}

    @property
    def expert_load(self) -> dict[int, list[int]]:
        """The rows that went to each expert, by the index of each layer that has experts."""
        counts = experts_by_layer(self._backend.checkpoint.spec)
        if not counts:
            return {}
        total = np.sum([load for loads in self._expert_loads.values() for load in loads], axis=0)
        by_layer = np.split(total, np.cumsum(list(counts.values()))[:-1])
        return {layer: load.tolist() for layer, load in zip(counts, by_layer, strict=True)}

    def _rounds(self) -> list[range]:
        """Return the indices of each round's sequences."""
        by_pack = sequences_by_pack(self._sequences, self._pack_tokens, share_prefixes=self._share_prefixes)
        replicas = self._backend.replicas
        packs_by_round = [by_pack[first : first + replicas] for first in range(0, len(by_pack), replicas)]
        return [range(packs[0].start, packs[-1].stop) for packs in packs_by_round]

    def _packs(
        self, indices: range, weights: Sequence[np.ndarray] | None = None, entropy_weights: Sequence[np.ndarray] = ()
    ) -> list[Pack]:
        """Return the packs of these sequences, which start at a pack's border. With no weights, they get zeros."""
        sequences = self._sequences[indices.start : indices.stop]
        if weights is None:
            weights = [np.zeros(len(tokens) - 1, np.float32) for tokens in sequences]
        return packs_of(sequences, weights, self._pack_tokens, entropy_weights, share_prefixes=self._share_prefixes)

    def _packs_under(self, loss: Loss, indices: range) -> list[Pack]:
        """Return the packs of these sequences, with their weights from a `loss` over all sequences."""
        part = slice(indices.start, indices.stop)
        return self._packs(indices, loss.weights[part], loss.entropy_weights[part])

    def _require_runnable(self, kind_of_loss: str, weights: Sequence[np.ndarray] = ()) -> None:
        """Refuse a call that a CPU has no room for, or that differs between a launcher's processes."""
        backend = self._backend
        if backend.settings.device == "cpu":
            packs = self._packs(range(len(self._sequences)))
            recompute = self._inputs_without_packs.recompute
            require_host_room_for_pack(
                backend.checkpoint.spec, backend.settings, packs, recompute=recompute, trainable=backend.trainable
            )
        backend.require_same(
            sequences=lambda: self._sequences,
            weights=lambda: [row.tobytes() for row in weights],
            settings=lambda: (kind_of_loss, self._pack_tokens, self._share_prefixes, self._inputs_without_packs),
        )

    def _run(self, run_packs: Callable[[PassInputs], list[PackOutputs]], indices: range, packs: list[Pack]) -> None:
        """Have the accumulator run the packs of these sequences, and keep each sequence's outputs."""
        by_pack = run_packs(self._inputs_without_packs._replace(packs=packs))
        self._expert_loads = {first: loads for first, loads in self._expert_loads.items() if first not in indices}
        self._expert_loads[indices.start] = [
            outputs.expert_load for outputs in by_pack if outputs.expert_load is not None
        ]
        packs_and_outputs = list(zip(packs, by_pack, strict=True))
        logprobs = np.concatenate([pack.by_token(outputs.logprobs) for pack, outputs in packs_and_outputs])
        ends = np.cumsum([len(self._sequences[index]) - 1 for index in indices])
        self.logprobs.update(zip(indices, np.split(logprobs, ends[:-1]), strict=True))
        entropies = [
            pack.by_token(outputs.entropies) for pack, outputs in packs_and_outputs if outputs.entropies is not None
        ]
        if entropies:
            self.entropies.update(zip(indices, np.split(np.concatenate(entropies), ends[:-1]), strict=True))

    def _accumulate(self, indices: range, packs: list[Pack]) -> None:
        """Run the packs of these sequences forward and backward."""
        self._run(self._accumulator.accumulate, indices, packs)
        self.computed_tokens += sum(len(pack.tokens) for pack in packs)

    def _backward(self, packs: list[Pack]) -> None:
        """Run the backward pass of the round that the ranks have kept."""
        self._accumulator.backward(packs)
        self.computed_tokens += sum(len(pack.tokens) for pack in packs)

    def _user_loss(self, indices: range, compute: Callable[[], Loss]) -> Loss:
        """Compute and check the loss of these sequences, which signals may interrupt.

        Under a launcher every process does so. If it fails in one, all raise, so that they undo the call together.
        """
        try:
            with self._hold.paused():
                loss = compute()
                for index, weights in zip(indices, loss.weights, strict=True):
                    weights_of_sequence(f"the loss's gradient[{index}]", weights, self._sequences[index])
                for index, weights in zip(indices, loss.entropy_weights, strict=False):
                    weights_of_sequence(f"the loss's gradient of entropies[{index}]", weights, self._sequences[index])
        except BaseException:
            self._backend.processes_where(True, _END_OF_LOSS)
            raise
        if failed := self._backend.processes_where(False, _END_OF_LOSS):
            raise RankError(f"the loss function failed on rank {some_of(list(map(str, failed)))}")
        gradients = [*loss.weights, *loss.entropy_weights]
        self._backend.require_same(**{"gradients of the loss": lambda: [row.tobytes() for row in gradients]})
        return loss

    def with_weights(self, weights: list[np.ndarray], entropy_weights: list[np.ndarray]) -> Loss:
        """Add the gradient of -sum(weight * logprob) - sum(entropy weight * entropy). The second list may be empty."""
        all_weights = [*weights, *entropy_weights]
        self._require_runnable("weights", all_weights)
        indices = range(len(self._sequences))
        self._accumulate(indices, self._packs(indices, weights, entropy_weights))
        outputs = [self.logprobs[index] for index in indices]
        if entropy_weights:
            outputs += [self.entropies[index] for index in indices]
        with np.errstate(invalid="ignore"):
            terms = np.concatenate(outputs, dtype=np.float64) * -np.concatenate(all_weights)
        value = math.fsum(terms.tolist()) if np.isfinite(terms).all() else math.nan
        return Loss(value, {}, weights, entropy_weights)

    def with_loss(self, function: LossFunction) -> Loss:
        """Add the gradient of the sum of a function over the sequences. Each round runs forward once."""
        self._require_runnable("loss")
        losses: list[Loss] = []

        def loss_of_round(indices: range) -> Loss:
            for index in indices:
                losses.append(loss_of_sequence(function, index, self.logprobs[index], self.entropies.get(index)))
            return total_loss(losses[indices.start :])

        for indices in self._rounds():
            self._run(self._accumulator.forward, indices, self._packs(indices))
            round_loss = self._user_loss(indices, partial(loss_of_round, indices))
            self._backward(self._packs(indices, round_loss.weights, round_loss.entropy_weights))
        return total_loss(losses)

    def with_batch_loss(self, function: BatchLossFunction) -> Loss:
        """Add the gradient of a function of all sequences' logprobs.

        The ranks keep the activations of one round only. So the first round runs forward last, and only once.
        """
        self._require_runnable("batch_loss")
        rounds = self._rounds()
        for indices in reversed(rounds):
            self._run(self._accumulator.forward, indices, self._packs(indices))
        all_indices = range(len(self._sequences))
        logprobs = [self.logprobs[index] for index in all_indices]
        entropies = [self.entropies[index] for index in sorted(self.entropies)]
        loss = self._user_loss(all_indices, partial(loss_of_batch, function, logprobs, entropies))

        first_round = rounds[0]
        self._backward(self._packs_under(loss, first_round))
        if later := all_indices[first_round.stop :]:
            self._accumulate(later, self._packs_under(loss, later))
        return loss
