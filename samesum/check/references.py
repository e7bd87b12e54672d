"""Computes what a check compares with, in JAX, in a thread beside the ranks' work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from threading import Event
from typing import Any, TypeVar

from samesum.check.adapters import adapters_for, load_adapters, mixed_slot
from samesum.check.jobs import Job
from samesum.check.schedules import EVEN, Outcome, Prompts, Schedule, input_tokens, joined, run_schedule
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.arithmetics import EXACT
from samesum.core.progress import note

Value = TypeVar("Value")

# The multiply-adds that JAX spends on one reference: a few minutes on two cores.
EXACT_BUDGET = 2e12
TENSOR_CORE_BUDGET = 2e11
# The rows in one of JAX's steps. With `exact`, compiling for another shape costs more than the padding.
EXACT_ROWS = 64
TENSOR_CORE_ROWS = 16


def affordable_prompts(spec: ModelSpec, prompts: Prompts, arithmetic: str) -> int:
    """Return how many of the first prompts JAX can compute within its budget."""
    budget = EXACT_BUDGET if arithmetic == EXACT else TENSOR_CORE_BUDGET
    affordable_tokens = budget / parameter_count(spec)
    return sum(input_tokens(prompts[: index + 1]) <= affordable_tokens for index in range(len(prompts)))


class References:
    """JAX's predictions of jobs, each computed once.

    For `checkpoint`, the user's model, it computes only `sampled_prompts`, unless the order depends on the message.
    """

    def __init__(self, checkpoint: Checkpoint, sampled_prompts: Prompts) -> None:
        self._checkpoint = checkpoint
        self._sampled_prompts = sampled_prompts
        self._models: dict[ModelSpec, Any] = {}
        self._predictions: dict[object, Future[Outcome]] = {}
        self._truths: dict[object, Outcome] = {}
        self._thread = ThreadPoolExecutor(1)
        self._stopped = Event()

    def submit(self, fn: Callable[..., Value], *arguments: Any) -> Future[Value]:
        """Queue `fn(*arguments)` in JAX's thread, with the caller's context variables."""
        return self._thread.submit(copy_context().run, fn, *arguments)

    def stop(self) -> None:
        """Drop the queued work, and end a running prediction at its next heartbeat."""
        self._stopped.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _heartbeat(self, text: str) -> None:
        """Show JAX's progress, or end its work once nobody waits for it."""
        if self._stopped.is_set():
            raise InterruptedError
        note(text)

    def _prompts(self, job: Job) -> Prompts:
        is_sampled = job.settings.reduction.is_uniform and job.checkpoint is self._checkpoint
        if is_sampled and job.mixes_adapters:
            return job.prompts[: len(self._sampled_prompts)]
        return self._sampled_prompts if is_sampled else job.prompts

    def predict(self, job: Job, schedule: Schedule, arithmetic: str) -> Future[Outcome]:
        """Start the prediction of a schedule, unless it has been started, and return its future.

        JAX follows the schedule only if the order depends on the message. Otherwise one run serves all schedules.
        """
        settings = replace(job.settings, predicted=arithmetic)
        spec = job.checkpoint.spec
        prompts = self._prompts(job)
        if settings.reduction.is_uniform:
            schedule = EVEN
        rows = EXACT_ROWS if settings.arithmetic == EXACT else TENSOR_CORE_ROWS

        def compute() -> Outcome:
            from samesum.jax_reference import Transformer
            from samesum.jax_reference.model.runner import ReferenceRunner

            if spec not in self._models:
                self._models[spec] = Transformer(job.checkpoint, dtype=settings.dtype)
            runner = ReferenceRunner(self._models[spec], settings, self._heartbeat, rows)
            if job.mixes_adapters:
                load_adapters(runner, job.checkpoint)
            return run_schedule(runner, prompts, schedule, rows, adapters=job.mixes_adapters)

        layout = None if settings.in_leaves else (settings.tp, settings.reduction)
        key = (spec, layout, schedule, len(prompts), job.mixes_adapters)
        if key not in self._predictions:
            self._predictions[key] = self.submit(compute)
        return self._predictions[key]

    def truth(self, job: Job) -> Outcome:
        """Return the job's outcome in float64. Its prediction must have run, as that loads the model."""
        from samesum.jax_reference.model.float64 import float64_scores

        spec = job.checkpoint.spec
        prompts = self._prompts(job)
        key = (spec, len(prompts), job.mixes_adapters)
        if key in self._truths:
            return self._truths[key]
        model = self._models[spec]
        if job.mixes_adapters:
            adapters = adapters_for(job.checkpoint)
            scores = [float64_scores(model, [prompt], adapters.get(mixed_slot(prompt))) for prompt in prompts]
        else:
            scores = [float64_scores(model, prompts)]
        self._truths[key] = joined([Outcome(hidden, logprobs) for hidden, logprobs in scores])
        return self._truths[key]
