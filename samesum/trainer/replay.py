"""Compares the steps that a trainer makes with those that a saved run has noted."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NoReturn

from samesum.core.errors import InputError, ReplayError, require_positive
from samesum.core.files import reporting
from samesum.core.settings.settings import Settings
from samesum.core.training import saved
from samesum.core.training.folder import Chunks, settled
from samesum.core.training.saved_configs import configs_among, other_model_in
from samesum.core.training.step_digests import DIGESTS, StepDigests, read_digests

# A step's fields, from its causes to its effects, with what it means if one is the first to differ.
_MEANINGS = {
    "start": "It starts from other master weights: another model or save, or a change between two steps.",
    "inputs": "It has other tokens, weights, filters or settings of the optimiser.",
    "loss": "Its inputs and masters are the same, so the forward pass differs: a frozen weight, a setting or a sum.",
    "grad_norm": "Its inputs and loss are the same, so the backward pass differs.",
    "masters": "Its inputs, loss and gradient's norm are the same, so the gradient, a moment or the update differs.",
}


class Replay:
    """A saved run that is being checked, up to `last_step` or else to its save.

    Attributes:
        folder, manifest: The run's.
        first_step, last_step: The steps to compare.
        failure: The first difference. It is kept, since a loop may catch the errors of its steps.
        is_complete: Whether all has been compared.
        compared_files: The files of tensors that equal the replay's, once that has come to the save.
        missing_files: Those that the folder lacks, and that are therefore not checked.
        sources: Where the model and the data were read, if the replay chose them.

    Raises:
        InputError: The folder holds no run, or one without digests.
    """

    def __init__(self, folder: str | Path, last_step: int | None = None) -> None:
        self.folder = settled(folder)
        self.manifest = saved.read_manifest(self.folder, checks_files=False)
        self._noted = read_digests(self.folder)
        saved_step = self.manifest.progress.steps
        if not self._noted:
            raise InputError(
                f"the run in {self.folder} has no digests, so nothing was verified: it has made no step, "
                f"an earlier samesum saved it, or its {DIGESTS} is gone"
            )
        self._first_noted = saved_step + 1 - len(self._noted)
        if [step.step for step in self._noted] != list(range(self._first_noted, saved_step + 1)):
            raise InputError(
                f"{self.folder / DIGESTS} does not list the steps up to the save's, {saved_step}; restore the file"
            )
        self.last_step = saved_step if last_step is None else require_positive("the last step to verify", last_step)
        if self.last_step > saved_step:
            raise InputError(f"the run in {self.folder} ends at step {saved_step}; verify at most so many")
        self.is_complete = False
        self.first_step = 1
        self.failure: ReplayError | None = None
        self.compared_files: list[str] = []
        self.missing_files: list[str] = []
        self.sources: list[str] = []
        self._needs_files = last_step is None

    @property
    def holds(self) -> bool:
        """Say whether all that was asked for has been compared, and is equal. A `last_step` asks only for steps."""
        return self.is_complete and not self.failure and not (self._needs_files and self.missing_files)

    def start_after(self, steps_done: int) -> None:
        """Start after so many steps. Refuse that if it would compare nothing, or meet a step with no digests."""
        self.first_step = steps_done + 1
        if steps_done >= self.last_step:
            raise InputError(
                f"the replay starts after step {steps_done}, so no step up to {self.last_step} is left to verify; "
                "start from an earlier save, or from the base model"
            )
        if steps_done + 1 < self._first_noted:
            raise InputError(
                f"the run in {self.folder} has no digests before step {self._first_noted}, so nothing was verified; "
                f"start from a save of step {self._first_noted - 1} or later"
            )

    def require_settings(self, settings: Settings, device_arithmetic: str) -> None:
        """Refuse settings and a device under which an honest run would have other bits."""
        options = self.manifest.options
        if options["invariance"] == "off":
            raise InputError(f"the run in {self.folder} has --invariance off, which promises no bits to verify")
        for name in ("dtype", "invariance", "bits_version"):
            if getattr(settings, name) != options[name]:
                raise InputError(
                    f"the run in {self.folder} has the {name} {options[name]}, and the replay "
                    f"{getattr(settings, name)}; give the run's"
                )
        arithmetic = self.manifest.arithmetic
        if device_arithmetic != arithmetic and not settings.predicted:  # one that was asked for is tried
            raise InputError(
                f"the run in {self.folder} has the arithmetic {arithmetic}, and the replay {device_arithmetic}; "
                f"use its kind of device, or --backend jax --arithmetic {arithmetic}"
            )
        saved.require_same_layout(self.folder, self.manifest, settings)

    def _fail(self, message: str, step: int) -> NoReturn:
        """Raise the replay's first failure, which is this one if there was none before."""
        self.failure = self.failure or ReplayError(message, step)
        raise self.failure

    def compare_step(self, replayed: StepDigests) -> None:
        """Raise `ReplayError` if a step differs from the run's. Steps after `last_step` are not compared."""
        step = replayed.step
        if step > self.last_step:
            return
        noted = self._noted[step - self._first_noted]
        for name, meaning in _MEANINGS.items():
            theirs = repr(getattr(noted, name))  # as text, a NaN equals itself
            ours = repr(getattr(replayed, name))
            if theirs != ours:
                self._fail(
                    f"step {step} differs in `{name}`: the run has {theirs}, and the replay {ours}. {meaning}", step
                )
        self.is_complete = step == self.last_step < self.manifest.progress.steps

    def awaits_tensors(self, steps: int, history: str) -> bool:
        """Say whether a trainer in this state has come to the run's save, whose tensors are still to be compared."""
        return not self.is_complete and steps == self.last_step and history == self.manifest.history

    def compare_configs(self, files: Mapping[str, bytes]) -> None:
        """Raise `ReplayError` unless the run's folder would load as the model that these files of a save describe."""
        configs = configs_among(files)
        self.missing_files = [name for name in configs if not (self.folder / name).exists()]
        if name := other_model_in(self.folder, configs):
            self._fail(f"the steps hold, but with its {name} the folder loads as another model", self.last_step)

    def compare_tensors(self, chunks: Chunks) -> None:
        """Raise `ReplayError` unless the run's files of tensors have the bytes that the replay would save."""
        files: dict[str, BinaryIO | None] = {}
        differing = set()
        with reporting(f"read the run in {self.folder}"), ExitStack() as stack:
            for name, chunk in chunks:
                if name not in files:
                    path = self.folder / name
                    files[name] = stack.enter_context(path.open("rb")) if path.exists() else None
                if file := files[name]:
                    expected = bytes(chunk)
                    if file.read(len(expected)) != expected:
                        differing.add(name)
            differing |= {name for name, file in files.items() if file and file.read(1)}
        if differing:
            self._fail(
                f"the steps hold, but the tensors after step {self.last_step} are not those in "
                f"{', '.join(sorted(differing))}",
                self.last_step,
            )
        self.compared_files = [name for name, file in files.items() if file]
        self.missing_files[:0] = [name for name, file in files.items() if not file]
        self.is_complete = True

    def require_complete(self, steps_done: int) -> None:
        """Raise `ReplayError` if anything has differed, or if the replay has ended before all was compared."""
        if self.failure:
            raise self.failure
        if steps_done < self.last_step:
            raise ReplayError(
                f"the replay ended after step {steps_done} of {self.last_step}, so the rest is not verified",
                steps_done + 1,
            )
        if not self.is_complete:
            raise ReplayError(
                f"the replay did not come to the state that was saved after step {self.last_step}: a step or a call "
                "of load_weights differs",
                self.last_step,
            )
