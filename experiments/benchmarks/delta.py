"""Times the gated delta layer's kernels, and a training step, beside flash-linear-attention."""

from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import SkipTest

import torch
from torch import Tensor

from samesum.core.model.spec import GatedDeltaSpec
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.scheduling.steps import NO_SLOT
from samesum.experiments.benchmarks import trainer
from samesum.experiments.benchmarks.suite import Row, gaussian, require_gpu, rotated
from samesum.experiments.benchmarks.training import TURNS, require_alike
from samesum.experiments.harness.timing import Candidates, comparison, kind_of, medians, time_in_graphs, time_on_host
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, ops
from samesum.torch_backend.delta import Convolved, Parameters, heads_of

BASELINE = "flash-linear-attention"
# The whole 9B does not train on one card. The vocabulary is cut with the layers, so that the head does not dominate.
QWEN3_5_9B_SLICE = {"model_type": "qwen3_5_text", "num_hidden_layers": 8, "vocab_size": 32768}


class _Step(NamedTuple):
    """Holds the inputs of one layer's ops, for equally long sequences that start from zeros, or decode from a state."""

    spec: GatedDeltaSpec
    projected: Tensor
    parameters: Parameters
    caches: list[Tensor]
    extents: Tensor
    host_extents: Tensor
    state_slots: Tensor
    histories: Tensor

    @classmethod
    def of(cls, spec: GatedDeltaSpec, sequences: int, tokens: int, device: torch.device) -> "_Step":
        """Make a step with random inputs, whose states are zeros at first."""
        sizes = heads_of([0, spec.heads], spec.heads_per_kv, spec.key_size, spec.value_size).sizes
        parameters = Parameters(
            taps=gaussian(sizes.channels, 1, TAPS, seed=1, device=device) / 2,
            a_log=torch.linspace(-4, 1, spec.heads, device=device),
            dt_bias=gaussian(spec.heads, seed=2, device=device),
            norm_weight=gaussian(spec.value_size, seed=3, device=device),
        )
        cache = torch.zeros((sequences, sizes.slot_size(2)), device=device)
        sources = range(sequences) if tokens == 1 else [NO_SLOT] * sequences
        extents = torch.tensor([(index * tokens, tokens, tokens) for index in range(sequences)], dtype=torch.int32)
        slots = [(source, target, NO_SLOT, 0) for target, source in enumerate(sources)]
        histories = [(row, source) for source in sources for row in range(tokens)]
        return cls(
            spec=spec,
            projected=gaussian(sequences * tokens, sizes.width, seed=0, device=device),
            parameters=parameters,
            caches=rotated(cache) if tokens == 1 else [cache],
            extents=extents.to(device),
            host_extents=extents,
            state_slots=torch.tensor(slots, dtype=torch.int32, device=device),
            histories=torch.tensor(histories, dtype=torch.int32, device=device),
        )

    @property
    def head_arguments(self) -> tuple[list[int], int, int, int]:
        """The arguments by which the ops know the heads."""
        return [0, self.spec.heads], self.spec.heads_per_kv, self.spec.key_size, self.spec.value_size

    @property
    def calls(self) -> int:
        """How many calls a graph needs, to go through all copies of the cache."""
        return max(len(self.caches), 4)

    def convolve(self, call: int) -> Convolved:
        """Run the convolution on the copy of the cache whose turn it is."""
        taps, a_log, dt_bias, _ = self.parameters
        cache = self.caches[call % len(self.caches)]
        arguments = (self.projected, None, taps, a_log, dt_bias, cache, self.histories, *self.head_arguments)
        return Convolved(*ops.delta_convolution(*arguments))

    def scan(self, inputs: Convolved, call: int) -> Tensor:
        """Run the recurrence on the copy of the cache whose turn it is."""
        cache = self.caches[call % len(self.caches)]
        tables = (self.extents, self.host_extents, self.state_slots)
        return ops.delta_rule(*inputs, self.projected, cache, *tables, *self.head_arguments)

    def norm(self, out: Tensor) -> Tensor:
        """Run the gated norm."""
        gate_column = len(self.parameters.taps)
        return ops.gated_norm(out, self.projected, gate_column, self.parameters.norm_weight, self.spec.norm_eps)

    def on_whole_sequences(self) -> Tensor:
        """Return the heads' results from the op that training runs."""
        arguments = (self.projected, *self.parameters, self.spec.norm_eps, self.host_extents, *self.head_arguments)
        return ops.delta_attention(*arguments)[0]


def _total_time(group: Group, samples: dict[str, list[float]]) -> Row:
    """Return a row with each part's median time, and their sum as its value."""
    times = medians(samples)
    by_part = {f"{name}_us": time for name, time in times.items()}
    return {"kind": kind_of(group), "value": round(sum(times.values()), 2), "unit": "µs", **by_part, "samples": samples}


def kernels(group: Group, spec: GatedDeltaSpec, sequences: int, tokens: int) -> Row:
    """Time each of the three kernels between a layer's projections. Their results must be those of training."""
    step = _Step.of(spec, sequences, tokens, group.device)
    inputs = step.convolve(0)
    out = step.scan(inputs, 0)
    assert_same_bits(step.norm(out), step.on_whole_sequences())
    candidates: Candidates = {
        "convolution": step.convolve,
        "recurrence": lambda call: step.scan(inputs, call),
        "norm": lambda _: step.norm(out),
    }
    return _total_time(group, time_in_graphs(group, candidates, step.calls))


def passes(group: Group, spec: GatedDeltaSpec, sequences: int, tokens: int) -> Row:
    """Time the forward and the backward pass between a layer's projections, on the host's clock."""
    step = _Step.of(spec, sequences, tokens, group.device)
    trained = [tensor.requires_grad_() for tensor in (step.projected, *step.parameters)]
    heads = step.on_whole_sequences()
    grad = gaussian(*heads.shape, seed=4, device=group.device)
    candidates: Candidates = {
        "forward": lambda _: step.on_whole_sequences(),
        "backward": lambda _: torch.autograd.grad(heads, trained, grad, retain_graph=True),
    }
    assert all(gradient.isfinite().all() and gradient.any() for gradient in candidates["backward"](0))
    return _total_time(group, time_on_host(group, candidates, TURNS))


def _require_baseline(group: Group) -> None:
    """Skip the case unless flash-linear-attention can run."""
    if not find_spec("fla"):
        raise SkipTest(f"the baseline needs {BASELINE}")
    require_gpu(group)


def recurrence(group: Group, spec: GatedDeltaSpec, sequences: int, tokens: int) -> Row:
    """Time the recurrence against flash-linear-attention's chunked kernels, or in decode against its recurrent one.

    Both get normalised queries and keys. Prefill is timed on the host's clock, as engines run it without a graph.
    """
    _require_baseline(group)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    step = _Step.of(spec, sequences, tokens, group.device)
    inputs = step.convolve(0)
    unit = inputs.unit[..., : spec.key_size].bfloat16().repeat_interleave(spec.heads_per_kv, dim=1)
    values = inputs.convolved[:, -spec.heads * spec.value_size :].unflatten(1, (spec.heads, spec.value_size))
    beta, decay = inputs.rates.unbind(2)
    by_name = dict(zip(("q", "k"), unit.chunk(2, dim=1), strict=True), v=values, g=decay.log(), beta=beta.bfloat16())
    arguments = {name: x.unflatten(0, (sequences, tokens)).contiguous() for name, x in by_name.items()}
    rule = fused_recurrent_gated_delta_rule if tokens == 1 else chunk_gated_delta_rule
    zeros = decay.new_zeros((sequences, spec.heads, spec.key_size, spec.value_size))
    states: list[Any] = rotated(zeros) if tokens == 1 else [None]

    def baseline(call: int) -> Tensor:
        return rule(**arguments, scale=1.0, initial_state=states[call % len(states)], output_final_state=True)[0]

    candidates: Candidates = {"ours": lambda call: step.scan(inputs, call), BASELINE: baseline}
    require_alike(candidates["ours"](0).flatten(), baseline(0).flatten(), 0.02)
    samples = time_in_graphs(group, candidates, step.calls) if tokens == 1 else time_on_host(group, candidates)
    return comparison(group, samples)


def training_step(group: Group, config: dict[str, Any], packs: int, length: int) -> Row:
    """Time a whole training step against transformers, which uses flash-linear-attention if it is installed."""
    _require_baseline(group)
    row = trainer.whole_step(group, config, packs, length)
    return row | {"peer_has_causal_conv1d": find_spec("causal_conv1d") is not None}
