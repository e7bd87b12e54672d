"""The steps of `samesum train`, with their evaluations and saves."""

import math
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

from samesum.cli.train.reports import Figures, Report
from samesum.core.errors import InputError, NotFiniteError, RankError, warn
from samesum.core.interrupts import holding_signals
from samesum.core.progress import note, progress
from samesum.core.text.examples import Example
from samesum.core.training.schedule import Schedule
from samesum.engine import loaded_model
from samesum.trainer import Trainer


def learned_tokens(examples: Iterable[Example]) -> int:
    return sum(sum(example.learned) for example in examples)


def mean_loss(trainer: Trainer, examples: Sequence[Example]) -> float:
    """Return the mean loss of the examples' learned tokens, without changing the weights."""
    scores = trainer.score([example.tokens for example in examples])
    pairs = zip(scores, examples, strict=True)
    logprobs = [logprob for score, example in pairs for logprob in compress(score.logprobs, example.learned[1:])]
    return -math.fsum(logprobs) / len(logprobs)


def train_step(trainer: Trainer, batch: Sequence[Example], lr: float) -> Figures:
    """Lower the mean loss of the batch's learned tokens, and return the step's figures for the log."""
    count = learned_tokens(batch)
    weights = [[1 / count if is_learned else 0.0 for is_learned in example.learned[1:]] for example in batch]
    step = trainer.step([example.tokens for example in batch], weights, lr=lr)
    return {
        "loss": step.loss,
        "grad_norm": step.grad_norm,
        "lr": lr,
        "tokens": count,
        "computed_tokens": step.computed_tokens,
    }


@dataclass
class Loop:
    """Trains up to the schedule's last step. No accident that leaves the weights whole loses a step."""

    trainer: Trainer
    out: Path
    lr: float
    schedule: Schedule
    save_every: int
    eval_examples: Sequence[Example]
    eval_every: int
    reports: Sequence[Report]
    saved_step: int = field(init=False)

    def __post_init__(self) -> None:
        self.saved_step = self.trainer.steps

    def _save(self) -> None:
        self.trainer.save(self.out)
        self.saved_step = self.trainer.steps

    def _step(self, batch: Sequence[Example]) -> Figures:
        """Make the next step, at the schedule's learning rate."""
        lr = self.lr * self.schedule.share_of_lr(self.trainer.steps + 1)
        try:
            return train_step(self.trainer, batch, lr)
        except NotFiniteError as error:
            raise InputError(f"{error}; try a lower --lr, with another --out") from None

    def _evaluate(self) -> Figures:
        try:
            return {"eval_loss": mean_loss(self.trainer, self.eval_examples)}
        except InputError as error:
            warn(f"the evaluation after step {self.trainer.steps} failed, and the run goes on: {error}")
            return {}

    def _keep_last_good_step(self, error: Exception) -> None:
        """Save before the error ends the command. If that fails too, the trainer tries a new folder as it closes."""
        try:
            if self.trainer.steps > self.saved_step and loaded_model(self.trainer).backend.is_loaded:
                self._save()
        except (InputError, RankError):
            return
        if self.saved_step:
            error.add_note(f"{self.out} has step {self.saved_step} of {self.schedule.last_step}")

    def _stop_signal(self, signals: Iterable[int]) -> int:
        """Return the signal that asks the run to stop, or 0. Under a launcher, the first process decides for all."""
        number = next((number for number in list(signals) if number != signal.SIGCHLD), 0)
        return loaded_model(self.trainer).backend.from_first_process(number)

    def _save_or_go_on(self) -> None:
        try:
            self._save()
        except InputError as error:
            warn(f"{error}; the run goes on, and tries again at its next save")

    def _train_on(self, batch: Sequence[Example], signals: Iterable[int]) -> int:
        """Make a step, and the evaluation, reports and save that follow it. Return the signal to stop, or 0."""
        try:
            figures = self._step(batch)
        except (InputError, RankError) as error:
            self._keep_last_good_step(error)
            raise
        step = self.trainer.steps
        is_last = step == self.schedule.last_step
        if self.eval_examples and (is_last or step % self.eval_every == 0) and not self._stop_signal(signals):
            figures |= self._evaluate()
        for report in self.reports:
            report(step, figures)
        note(f"loss {figures['loss']:.4f}")

        if not is_last and step % self.save_every == 0:
            self._save_or_go_on()
        stop_signal = self._stop_signal(signals)
        if (is_last or stop_signal) and self.saved_step < step:
            self._save()
        return 0 if is_last else stop_signal

    def run(self, batches: Iterable[Sequence[Example]]) -> int:
        """Return the number of the signal that stopped the run, or 0 if none did."""
        last_step = self.schedule.last_step
        with progress("training", last_step, "steps") as advance, holding_signals("saving after this step") as signals:
            advance(self.trainer.steps)
            try:
                for batch in batches:
                    if stop_signal := self._train_on(batch, signals):
                        return stop_signal
                    advance(1)
            finally:
                signals.clear()  # the command ends now in any case
        return 0
