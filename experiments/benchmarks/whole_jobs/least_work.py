"""Counts the least work that a job takes on one rank, in the cost model's terms.

Only matmuls, attention and the gated delta rule count. All prompts are computed in one step, and each once. All
samples then decode together, and a step reads a prompt's keys once for all of its samples.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from samesum.core.cost.work import expert_matmuls, kernels_of
from samesum.core.model.kernels import Kernel, Projection, Step, matmul
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, ExpertsSpec, GatedDeltaSpec, ModelSpec
from samesum.core.model.tensors import parameter_count
from samesum.core.settings.settings import Settings
from samesum.experiments.benchmarks.whole_jobs.catalog import Job, Prompt

ITEMSIZE = 2
FP8_SPEEDUP = 2  # of the tensor cores, over bf16
# AdamW reads a gradient, a master and two moments in fp32, and writes the last three and a bf16 weight.
UPDATE_BYTES = 30


class Work(NamedTuple):
    """The bytes that pass to or from the GPU's memory, and the flops. One in FP8 counts as half of one in bf16."""

    bytes: float
    flops: float

    def times(self, count: float) -> "Work":
        """Return this work, done `count` times."""
        return Work(count * self.bytes, count * self.flops)


def _total(parts: Iterable[Work]) -> Work:
    parts = list(parts)
    return Work(bytes=sum(part.bytes for part in parts), flops=sum(part.flops for part in parts))


def _matmul_work(kernel: Kernel) -> Work:
    speedup = FP8_SPEEDUP if "fp8" in kernel.curve else 1
    return Work(kernel.work["bytes"], kernel.work["flops"] / speedup)


def _block_matmuls(spec: ModelSpec, block: BlockSpec, rows: int) -> Work:
    """Return the work of a block's matmuls in a step of `rows` tokens."""
    settings = Settings()
    kernels = kernels_of(spec, block, settings, Step(sequences=rows, tokens=1, context=1))
    matmuls = [kernel for name, kernel in kernels.items() if kernel.curve.startswith("matmul") and name != "logits"]
    if isinstance(block.mixer, ExpertsSpec):
        matmuls += expert_matmuls(spec, settings, block.mixer, rows)
    return _total(map(_matmul_work, matmuls))


def _step_matmuls(spec: ModelSpec, *, rows: int, logit_rows: int) -> Work:
    """Return the work of all matmuls in a step of `rows` tokens, of which `logit_rows` go through the head."""
    head = matmul(logit_rows, Projection(spec.vocabulary, spec.width), fp8=False)
    blocks = [_block_matmuls(spec, block, rows).times(count) for block, count in spec.block_counts.items()]
    return _total([_matmul_work(head), *blocks])


def _running(prompts: Iterable[Prompt]) -> np.ndarray:
    """Count the prompts' samples that run in each decode step. A sample's first token comes from the prefill."""
    answers = np.array([tokens for prompt in prompts for tokens in prompt.answers])
    return (answers[:, None] > np.arange(1, answers.max())).sum(0)


def _delta_rule(spec: GatedDeltaSpec, prompt: Prompt, *, decodes: bool) -> Work:
    """Return the work of a gated delta rule: three products with each matrix, which decode reads and writes in fp32."""
    elements = spec.heads * spec.key_size * spec.value_size
    decoded = int(_running([prompt]).sum()) if decodes else 0
    return Work(bytes=8.0 * decoded * elements, flops=6.0 * (prompt.length + decoded) * elements)


def _attention(block: BlockSpec, prompt: Prompt, *, decodes: bool) -> Work:
    """Return the work of a block's attention over a prompt, and if it `decodes`, over its samples too.

    The flops of latent attention are those of its expanded form, which has fewer.
    """
    attention = block.attention
    if isinstance(attention, GatedDeltaSpec):
        return _delta_rule(attention, prompt, decodes=decodes)
    window = block.token_mixer.window or np.inf
    pairs = np.minimum(np.arange(1, prompt.length + 1), window).sum()  # of a query and a key that it sees
    keys_read = min(prompt.length, window)
    if decodes:
        running = _running([prompt])
        answer_lengths = np.arange(1, len(running) + 1)
        keys = np.minimum(prompt.length + answer_lengths, window)
        answer_keys = np.minimum(answer_lengths, window)
        pairs += (running * keys).sum()
        keys_read += (keys - answer_keys + running * answer_keys).sum()
    return Work(
        bytes=float(keys_read) * block.token_mixer.cached_columns(Shard()) * ITEMSIZE,
        flops=2 * float(pairs) * attention.heads * (attention.head_size + attention.value_size),
    )


def _all_attention(spec: ModelSpec, job: Job) -> Work:
    return _total(
        _attention(block, prompt, decodes=not job.scores).times(layers * copies)
        for block, layers in spec.block_counts.items()
        for prompt, copies in Counter(job.prompts).items()
    )


def job_work(spec: ModelSpec, job: Job) -> Work:
    """Return the least work of a job of inference."""
    prompt_tokens = sum(prompt.length for prompt in job.prompts)
    logit_rows = job.result_tokens if job.scores else len(job.prompts)
    prefill = _step_matmuls(spec, rows=prompt_tokens, logit_rows=logit_rows)
    steps_by_rows = Counter(_running(job.prompts).tolist())
    decode = [_step_matmuls(spec, rows=rows, logit_rows=rows).times(steps) for rows, steps in steps_by_rows.items()]
    return _total([prefill, *decode, _all_attention(spec, job)])


def rl_step_work(spec: ModelSpec, job: Job) -> Work:
    """Return the least work of sampling a job, and of one update from its samples.

    The update computes each prompt once, and its backward pass counts as two forward passes.
    """
    decoded_rows = int(_running(job.prompts).sum())
    rows = sum(prompt.length for prompt in job.prompts) + decoded_rows
    matmuls = _step_matmuls(spec, rows=rows, logit_rows=len(job.prompts) + decoded_rows)
    attention = Work(bytes=0, flops=_all_attention(spec, job).flops)  # Unlike decode, it need not read a key again.
    adamw = Work(bytes=UPDATE_BYTES * parameter_count(spec), flops=0)
    return _total([job_work(spec, job), matmuls.times(3), attention.times(3), adamw])
