"""The rows of `samesum check` that train: it chooses their layouts, runs them, and compares them with JAX."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samesum.check import training
from samesum.check.dots import Device, arithmetic_of
from samesum.check.references import References
from samesum.check.rows import Report, Row
from samesum.check.training import Layout
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.compare import compare_bits
from samesum.core.settings.settings import Settings
from samesum.torch_backend import Ranks


class _Trained(NamedTuple):
    """A layout that has run on the ranks."""

    layout: Layout
    row: Row
    masters: np.ndarray | None  # if they are to be compared with JAX's


class TrainingRows:
    """Adds the rows that train to a report. Call `plan`, then `run` for each of its layouts, and then `add_rows`."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks, references: References, report: Report) -> None:
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._references = references
        self._report = report
        self._trainee = checkpoint  # the model of a layout that names none
        self._predicted_masters: dict[tuple[object, ...], Future[np.ndarray]] = {}  # by `Layout.result_key`
        self._trained: list[_Trained] = []

    def plan(self, settings: Settings, sizes: Sequence[int], device: Device, unpredictable: str) -> list[Layout]:
        """Start training in JAX's thread, and return the layouts to compare with it: none, if it cannot be checked.

        `unpredictable` says why JAX cannot predict the device's bits, if it cannot.
        """
        notes = self._report.notes
        reason = training.why_no_training(self._checkpoint, settings)
        if not reason and unpredictable:
            reason = "Training is not checked, as JAX cannot predict this card's bits."
        if reason:
            notes.append(reason)
            return []
        self._trainee = training.model_to_train(self._checkpoint, settings)
        _, why_not_in_fp8 = arithmetic_of(device, self._ranks, settings, in_fp8=True)
        settings = replace(settings, predicted=self._report.arithmetic)
        layouts = list(training.layouts(settings, sizes))
        if why_not_in_fp8:
            notes.append(f"Training in FP8 is not checked, as {why_not_in_fp8}.")
            layouts = [layout for layout in layouts if not layout.quantization]
        for layout in layouts:
            if layout.result_key not in self._predicted_masters:
                self._predicted_masters[layout.result_key] = self._references.submit(
                    training.predicted_masters, self._trainee_of(layout), settings, layout.lora, layout.share_prefixes
                )
        if self._trainee is not self._checkpoint:
            notes.append(f"The rows that train ran one layer of {self._trainee.name}.")
        return layouts

    def _trainee_of(self, layout: Layout) -> Checkpoint:
        """Return the model that a layout trains."""
        if not layout.model:
            return self._trainee
        return open_checkpoint(layout.model, layers=1, seed=self._checkpoint.seed, quantization=layout.quantization)

    def run(self, layout: Layout) -> None:
        """Train on the ranks, without waiting for JAX."""
        row, masters = training.trained_row(self._ranks, self._trainee_of(layout), layout)
        self._trained.append(_Trained(layout, row, masters))

    def add_rows(self) -> None:
        """Add a row for each layout that has run, and compare its master weights with JAX's if it has any."""
        for layout, row, masters in self._trained:
            trainee = self._trainee_of(layout)
            row.model = "" if trainee is self._checkpoint else trainee.name
            if masters is not None:
                row.count(compare_bits(masters, self._predicted_masters[layout.result_key].result()))
            elif row.changed_with_dp:
                self._report.notes.append(
                    f"With an ordinary all-reduce of gradients, {row.changed_with_dp} of "
                    f"{parameter_count(self._trainee.spec)} master weights differ between DP 1 and 2 after "
                    f"{training.STEPS} steps."
                )
            self._report.rows.append(row)
