"""The ops that both backends record for our model."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from samesum.core.diff.recordings import Activation, Recording
from samesum.core.model.spec import ModelSpec
from samesum.core.serving.steps import Chunk, StepOutput


def _quantized(name: str) -> tuple[str, str]:
    return f"{name}_scales", f"{name}_quantized"


def _stage(name: str, *inside: str) -> tuple[str, ...]:
    return f"{name}_residual", f"{name}_norm", *_quantized(name), *inside, f"{name}_partial", f"{name}_sum"


_EXPERT_OPS = ("experts_gate_up", "experts_swiglu", *_quantized("experts"), "experts_down")
# In the sequence in which a layer computes them. A residual is the sum that the norm after it reads.
OPS = (
    "embedding_partial",
    "embedding_sum",
    *_stage("attention", "q", "k", "v", "rope_q", "rope_k", "attention", *_quantized("heads")),
    *_stage("mlp", "router", "routes", *_EXPERT_OPS, "gate", "up", "swiglu", *_quantized("swiglu")),
    "final_residual",
    "final_norm",
    "logits",
    "logprobs",
)


RECORDED_ELEMENTS = 1 << 30


def recordable_tokens(spec: ModelSpec, tp: int) -> int:
    """Every rank keeps its own copy of the ops that all hold."""
    elements = 2 * spec.vocabulary
    for block, count in spec.block_counts.items():
        queries = block.attention.heads * block.attention.head_size
        elements += count * (10 * tp * spec.width + 6 * queries + 4 * block.mixer.width)
    return max(RECORDED_ELEMENTS // elements, 1)


class RecordingRunner:
    """Wraps a runner that scores the `own` of these prompts, and keeps what each step computed."""

    def __init__(self, runner: Any, prompts: Sequence[Sequence[int]], own: Sequence[int]) -> None:
        starts = list(accumulate(map(len, prompts), initial=0))
        self._runner, self._waiting = runner, (starts[index] for index in own if len(prompts[index]) > 1)
        self._starts: dict[int, int] = {}  # by a sequence's first page
        self.activations: list[Activation] = []

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        self._starts |= {chunk.pages[0]: next(self._waiting) for chunk in chunks if not chunk.start}
        tokens = np.concatenate([self._starts[chunk.pages[0]] + np.arange(chunk.start, chunk.stop) for chunk in chunks])
        with self._runner.recording(tokens) as activations:
            output = self._runner.step(chunks, keep_hidden=keep_hidden)
        self.activations += activations
        return output

    def finish(self) -> None:
        self._runner.finish()


def in_sequence(activations: Sequence[Activation], prompts: Sequence[Sequence[int]]) -> Recording:
    ordered = sorted((x for x in activations if x.values.size), key=lambda x: (x.layer, OPS.index(x.op)))
    ordered = [x._replace(layer=None) if x.op in OPS[-4:] else x for x in ordered]
    return Recording(ordered, [list(prompt) for prompt in prompts])
