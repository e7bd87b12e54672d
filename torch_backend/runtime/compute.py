"""A step's work on the device: it runs the model, and picks the next tokens. A CUDA graph captures all of this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.scheduling.adjustments import Adjustments
from samesum.core.scheduling.batches import BatchArrays
from samesum.core.scheduling.sampling import Needs
from samesum.core.settings.settings import Settings
from samesum.torch_backend.nn import Batch, Head
from samesum.torch_backend.ops.vocabulary.filters import tokens_in_spans
from samesum.torch_backend.ops.vocabulary.split_softmax import in_pieces
from samesum.torch_backend.passes.dispatch import Form
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.cache import Cache
from samesum.torch_backend.runtime.sampling import next_tokens


class BatchConstants(NamedTuple):
    """The fields of a step's `Batch` that stay on the host."""

    host_extents: Tensor
    capacity: int


class StepConstants(NamedTuple):
    """What decides a step's launches. A graph keeps those that it was captured with."""

    form: Form
    batches: Sequence[BatchConstants]  # one, or two if the step is split
    needs: Needs
    is_adjusted: bool = False  # some row has a mask, a bias, or a penalty on its new tokens


@torch.no_grad()
def compute_step(
    inputs: list[Tensor],
    *,
    constants: StepConstants,
    head: Head,
    cache: Cache,
    token_table: Tensor,
    group: Group,
    settings: Settings,
) -> tuple[Tensor, ...]:
    """Do all of a step's work on the device, and return the fields of a `StepOutput`.

    `inputs` has the fields of each batch's `BatchArrays`, then the arrays of the step's `StepPlans`, then the
    fields of its `Targets`, and last those of its `Adjustments`, if it has any. Their tokens are indices into
    `token_table`.
    """
    adjustment_tensors: Sequence[Tensor] = ()
    if constants.is_adjusted:
        adjustments = Adjustments(*inputs[-len(Adjustments._fields) :])
        adjustment_tensors = adjustments._replace(generated=token_table[adjustments.generated])
        inputs = inputs[: -len(adjustments)]
    *batch_tensors, target_rows, targets, draws, seen, spans = inputs
    field_count = len(BatchArrays._fields)
    is_split = len(constants.batches) > 1
    plans = batch_tensors[len(constants.batches) * field_count :]
    model_inputs = []
    for index, (host_extents, capacity) in enumerate(constants.batches):
        tokens, *other_fields = batch_tensors[index * field_count : (index + 1) * field_count]
        batch_fields: list[Any] = [*other_fields, host_extents, cache.tables, cache.size.pages, capacity]
        batch = Batch(*batch_fields)
        if plans:
            batch = batch._replace(plan=plans[2 * index], window_plan=plans[2 * index + 1])
        model_inputs += [token_table[tokens], batch]

    tuned = group.channel.tuned(settings.tuning, overlaps=is_split)
    with tuned, torch._C._AutoDispatchBelowAutograd():  # the second spares each op a call into Python
        model_output = constants.form.forward(*model_inputs, cache.whole_layers)
    hidden = (torch.cat(model_output) if is_split else model_output)[target_rows]

    if not len(target_rows):  # these are empty tensors of the right dtypes
        no_floats = draws[:, :0].float()
        return targets, draws[:, 0].float(), targets, draws[:, :0].long(), no_floats, no_floats, hidden

    # The rows go through the head in pieces, which limits the memory that their logits and their seen tokens take.
    needs = constants.needs
    longest = seen.shape[1]
    piece_outputs = []
    pieces = in_pieces(max(head.vocabulary, longest), hidden, targets, draws, spans, *adjustment_tensors)
    for piece, piece_targets, piece_draws, piece_spans, *piece_tensors in pieces:
        piece_adjustments = Adjustments(*piece_tensors) if piece_tensors else None
        piece_seen = token_table[tokens_in_spans(seen.flatten(), piece_spans, longest)] if needs.penalty else seen
        piece_outputs.append(
            next_tokens(head, piece, piece_targets, piece_draws, piece_seen, needs=needs, adjustments=piece_adjustments)
        )
    if len(piece_outputs) == 1:
        return *piece_outputs[0], hidden
    return *(torch.cat(field) for field in zip(*piece_outputs, strict=True)), hidden
