"""A pack's forward and backward pass through the model's stages, under autograd."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samesum.core.training.learner import Distribution, PackOutputs, experts_by_layer
from samesum.core.training.packs import Pack
from samesum.torch_backend.arrays import to_numpy, upload
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.batch import batch_of
from samesum.torch_backend.training.head_pass import head_pass

Stage = Callable[..., tuple[Sequence[Any], Sequence[Tensor]]]  # returns its results, and the routes of its experts


class _StageRun(NamedTuple):
    """A stage's forward pass, which waits for its backward pass."""

    forward: Stage
    parameters: list[nn.Parameter]
    inputs: list[Any]  # cut off from the stage before
    outputs: Sequence[Any] | None  # None if they are to be computed again


def padded(pack: Pack, row_multiple: int) -> Pack:
    """Fill a pack up to a multiple of so many rows, with sequences that have no gradient.

    Zero terms change no sum, but zero times infinity would. So the filling repeats the start of the first sequence,
    whose activations the pack has anyway. Its targets come before the forks' further ones, and `sharing` keeps its
    `target_indices`, which refer to the pack without the filling.
    """
    rows = len(pack.tokens)
    missing = -rows % row_multiple
    if not missing:
        return pack
    copies, remainder = divmod(missing, pack.lengths[0])
    lengths = [pack.lengths[0]] * copies + [remainder] * (remainder > 0)
    repeated_rows = np.arange(missing) % pack.lengths[0]
    zeros = np.zeros(missing, np.float32)
    sharing = pack.sharing
    return Pack(
        lengths=(*pack.lengths, *lengths),
        tokens=np.append(pack.tokens, pack.tokens[repeated_rows]),
        targets=np.insert(pack.targets, rows, pack.targets[repeated_rows]),
        grad=np.insert(pack.grad, rows, zeros),
        grad_entropies=None if pack.grad_entropies is None else np.insert(pack.grad_entropies, rows, zeros),
        sharing=None if sharing is None else sharing._replace(starts=sharing.starts + (0,) * len(lengths)),
    )


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _expert_load(routes_by_layer: Sequence[Tensor], rows: int, expert_counts: Sequence[int]) -> Tensor:
    """Count the first `rows` that go to each expert, for all layers in a few launches: int64 [all layers' experts]."""
    ids_by_layer = [routes[:rows, : routes.shape[1] // 2] for routes in routes_by_layer]
    first_experts = np.cumsum([0, *expert_counts], dtype=np.int64)
    offsets = np.repeat(first_experts[:-1], [ids.shape[1] for ids in ids_by_layer])
    experts = torch.cat(ids_by_layer, dim=1) + upload(offsets, ids_by_layer[0].device)
    load = experts.new_zeros(int(first_experts[-1]))
    # Logits that are not finite must end in an error for the step, and not in an index out of range.
    experts = experts.flatten().clamp_(0, len(load) - 1)
    return load.scatter_add_(0, experts, torch.ones_like(experts))


class PackPass:
    """Runs a pack's forward pass as it is made, and its backward pass on request.

    Args:
        model: The model, whose trained parameters require gradients.
        stages: The model's `traced_stages`.
        pack: The sequences, and the gradients of their logprobs.
        distribution: How the logits become logprobs.
        recompute: Whether a block keeps only its inputs, and runs again in the backward pass.
        frozen_stages: How many of the first stages have nothing that is trained, and so no backward pass.
        row_multiple: The pack is `padded` to a multiple of this many rows.
        uses_head_pass: Whether `head_pass` runs the head forward and backward at once. The pack's gradients are then
            final, and `distribution` has no filter and no entropy.
    """

    def __init__(
        self,
        model: CausalLM,
        stages: Sequence[nn.Module],
        pack: Pack,
        *,
        distribution: Distribution,
        recompute: bool,
        frozen_stages: int,
        row_multiple: int,
        uses_head_pass: bool,
    ) -> None:
        device = model.layout.device
        self._device = device
        rows = len(pack.tokens)
        self._row_multiple = row_multiple
        if not uses_head_pass:
            self.take_gradients(pack)
        pack = padded(pack, row_multiple)
        self._filling = slice(rows, len(pack.tokens))
        tokens = upload(pack.tokens, device)
        self._runs: list[_StageRun] = []
        self._head_gradients: dict[Tensor, Tensor] | None = None  # by parameter, if the head has run backward

        def head(hidden: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            scores = model.lm_head.logprobs(
                hidden,
                upload(pack.targets, device),
                temperature=distribution.temperature,
                **distribution.filters._asdict(),
                inputs=tokens,
                lengths=pack.lengths,
                entropy=distribution.entropy,
                sharing=pack.sharing,
            )
            return list(scores) if distribution.entropy else [scores], []

        values: Sequence[Any] = [
            tokens,
            batch_of(model.spec.attentions, pack.tree, device),
        ]
        routes_by_layer: list[Tensor] = []
        for index, stage in enumerate(stages):
            if index < frozen_stages:
                with torch.no_grad():
                    values, routes = stage(*values)
            else:
                is_block = index > 0
                values, routes = self._run(stage, stage, values, recompute=recompute and is_block)
            routes_by_layer += routes
        if uses_head_pass:
            with torch.no_grad():
                results = head_pass(model.lm_head, values[0], pack, distribution.temperature)
            self._outputs = [results.logprobs]
            self._grad_outputs = [results.grad_hidden]
            self._head_gradients = {} if results.grad_weight is None else {model.lm_head.weight: results.grad_weight}
        else:
            scores, _ = self._run(head, model.lm_head, values)
            self._outputs = [output.detach() for output in scores]
        self._expert_load = None
        if routes_by_layer and not launcher.is_loading_only():
            self._expert_load = _expert_load(routes_by_layer, rows, list(experts_by_layer(model.spec).values()))

    def take_gradients(self, pack: Pack) -> None:
        """Take the gradients of the head's outputs from `pack`, which has the same sequences."""
        pack = padded(pack, self._row_multiple)
        grads = (pack.grad, pack.grad_entropies)
        self._grad_outputs = [upload(grad, self._device) for grad in grads if grad is not None]

    def outputs(self) -> PackOutputs:
        """Copy the head's outputs to the host, without the padding. This waits for the GPU."""
        outputs = PackOutputs(*(np.delete(to_numpy(output), self._filling) for output in self._outputs))
        return outputs if self._expert_load is None else outputs._replace(expert_load=to_numpy(self._expert_load))

    def _run(
        self,
        forward: Stage,
        module: nn.Module,
        values: Sequence[Any],
        *,
        recompute: bool = False,
    ) -> tuple[Sequence[Any], Sequence[Tensor]]:
        """Run a stage whose parameters are those of `module`, and keep what its backward pass needs."""
        inputs = [value.detach().requires_grad_() if _is_differentiable(value) else value for value in values]
        with torch.set_grad_enabled(not recompute):
            outputs, routes = forward(*inputs)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._runs.append(_StageRun(forward, parameters, inputs, None if recompute else outputs))
        return outputs, routes

    def backward(self) -> Iterator[dict[Tensor, Tensor]]:
        """Run the stages backward, from the head on, and yield after each the gradients by parameter so far.

        The caller takes those that are complete out of the dict. A tied head's stays, and gets the embedding's added.
        """
        gradients = self._head_gradients
        grads = self._grad_outputs
        self._head_gradients = None  # A pass outlives its backward pass, and these must not.
        self._grad_outputs = []
        if gradients is None:
            gradients = {}
            head_run = self._runs.pop()
            assert head_run.outputs is not None
            head_run = head_run._replace(outputs=head_run.outputs[: len(grads)])  # the entropies may have no gradient
            grads = _run_backward(head_run, grads, gradients)
            del head_run  # so that its activations go with its backward pass
        yield gradients
        while self._runs:
            grads = _run_backward(self._runs.pop(), grads, gradients)
            yield gradients


def _run_backward(run: _StageRun, grad_outputs: Sequence[Tensor], gradients: dict[Tensor, Tensor]) -> list[Tensor]:
    """Add a stage's parameters' gradients to `gradients`, and return those of its differentiable inputs."""
    with torch.enable_grad():
        outputs = run.forward(*run.inputs)[0] if run.outputs is None else run.outputs
    inputs = list(filter(_is_differentiable, run.inputs))
    outputs = list(filter(_is_differentiable, outputs))
    # The first stage's residual has no gradient if the embedding is frozen.
    grad_outputs = [grad for output, grad in zip(outputs, grad_outputs, strict=True) if output.requires_grad]
    outputs = [output for output in outputs if output.requires_grad]
    # On another thread, the collectives would not see this one's deadlines and signals.
    with torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(outputs, [*inputs, *run.parameters], grad_outputs, allow_unused=True)
    for parameter, grad in zip(run.parameters, grads[len(inputs) :], strict=True):
        if grad is not None:
            gradients[parameter] = gradients[parameter].add_(grad) if parameter in gradients else grad
    return list(grads[: len(inputs)])
