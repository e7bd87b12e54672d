"""`Trainer`: an engine that can also learn."""

import json
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from samesum.adapters import require_room_for_rank
from samesum.backends.learning import Claim, TrainingClient
from samesum.core.adapters.lora import LoRA
from samesum.core.errors import (
    InputError,
    NotFiniteError,
    ReplayError,
    require_choice,
    warn,
)
from samesum.core.interrupts import exiting_on_signals, holding_signals
from samesum.core.model.context import takes_long_angles
from samesum.core.scheduling.sampling import SampleCounts
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training import saved
from samesum.core.training.folder import settled
from samesum.core.training.fp8_files import check_savable, with_dequantized_weights
from samesum.core.training.learner import MASTERS, STATES
from samesum.core.training.memory import require_host_room
from samesum.core.training.recipe import Progress, Recipe, require_trainable
from samesum.core.training.step_digests import DIGESTS, StepDigests, digests_text
from samesum.core.training.trainable import Trainable
from samesum.loaded import LoadedModel
from samesum.opening import open_model, with_room_for_rank
from samesum.options import Options
from samesum.trainer.calls import TrainingCalls
from samesum.trainer.replay import Replay
from samesum.trainer.rescue import is_accident, later_rescue, rescue_at_exit, save_to_new_folder
from samesum.trainer.saves import Saves
from samesum.trainer.subjects import AdapterSubject, ModelSubject, Subject, trainable_of

WEIGHTS = "weights"
_PEFT_NAMES = {"enable_lora", "peft_config", "use_peft", "lora_r", "lora_rank", "lora_alpha", "lora_target_modules"}


class Trainer(TrainingCalls):
    """An `Engine`, with all its options and methods, whose weights `step` changes in place.

    In `full` mode they depend on the sequences, their order, `pack_tokens` and `share_prefixes`, and on nothing of the
    layout. With `share_prefixes`, consecutive sequences that begin alike compute their common blocks of 64 tokens once.
    That changes no logprob, but the order in which gradients are summed.

    The optimiser is AdamW, and decays no norm or bias. With `recompute` a step keeps fewer activations, but is slower.
    With `save_on_error`, steps that an error or a signal would lose are saved to a new folder, which the error names.

    With `lora` it trains only an adapter, which it also samples and scores with, unless a call gives `adapter=False`.
    If `model` is a PEFT adapter, it goes on with that one. Without an adapter it trains the model's tensors, except
    those whose names match one of the shell patterns in `frozen`.
    """

    def __init__(
        self,
        model: str | Path = Options.model,
        *,
        lora: LoRA | None = None,
        frozen: Collection[str] = (),
        lr: float = Recipe.lr,
        betas: tuple[float, float] = Recipe.betas,
        eps: float = Recipe.eps,
        weight_decay: float = Recipe.weight_decay,
        max_grad_norm: float | None = Recipe.max_grad_norm,
        pack_tokens: int = Recipe.pack_tokens,
        share_prefixes: bool = Recipe.share_prefixes,
        recompute: bool = False,
        save_on_error: bool = True,
        **options: Any,
    ) -> None:
        self._recipe = Recipe(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            pack_tokens=pack_tokens,
            share_prefixes=share_prefixes,
        )
        if name := min(options.keys() & _PEFT_NAMES, default=None):
            raise InputError(f"Trainer has no option {name}; give lora=samesum.LoRA(r=..., alpha=...)")
        self._lora = lora
        self._frozen = frozen
        backend = options.get("backend", Options.backend)
        require_choice("for training, backend", backend, ("torch", "jax"))
        super().__init__(model, **options)
        checkpoint, settings = self._model.checkpoint, self._model.settings
        if backend == "jax" and not settings.in_leaves:
            raise InputError(f"JAX predicts training in full mode only; drop --invariance {settings.invariance}")
        if backend == "jax" or settings.device == "cpu":
            require_host_room(checkpoint.spec, settings, self._subject.trainable)

        self.notes: dict[str, Any] = {}  # yours: they are saved as JSON, and resumed
        self._recompute = bool(recompute)
        self._save_on_error = bool(save_on_error)
        self._progress = Progress()
        self._history = ""
        self._digests = []
        self._added_calls = []
        self._replay: Replay | None = None
        self._learning = TrainingClient(self._model.backend, self._subject.trainable, {MASTERS: self._subject.masters})
        self._contents = self._subject.contents
        self._saves = Saves(self._contents.files, checkpoint.folder if self._subject.trainable.adapted else None)
        self._process = os.getpid()
        self._is_closed = False  # with trained weights, which are then gone for good
        self._signal_handlers = ExitStack()

    def _new_model(self, options: Options) -> LoadedModel:
        opened = open_model(options)
        require_trainable(opened.checkpoint.spec, opened.settings)
        trainable = trainable_of(opened, self._lora, self._frozen)
        if not trainable.adapted:
            check_savable(opened.checkpoint)
            opened = opened._replace(checkpoint=with_dequantized_weights(opened.checkpoint))
            model = LoadedModel(options, opened)
            self._subject: Subject = ModelSubject(model, trainable, self._frozen)
            return model
        opened = opened._replace(settings=with_room_for_rank(opened.settings, options, trainable.max_rank))
        require_room_for_rank(trainable.max_rank, opened.settings)
        model = LoadedModel(options, opened, learns_adapter=True)
        self._subject = AdapterSubject(model, trainable, opened, self._lora)
        return model

    @classmethod
    def resume(cls, folder: str | Path, **options: Any) -> Self:
        """Go on from a `save`. `options` are the constructor's, and replace those that were saved.

        In `full` mode any layout will do. In the other modes the layout decides the bits, and another is refused.
        An adapter's run also needs its base model, and refuses one that has changed.
        """
        if fixed := options.keys() & {"model", "layers", "load_format", "revision"}:
            raise InputError(f"a saved run has its own model; drop {min(fixed)}")
        path = settled(folder)
        manifest = saved.read_manifest(path)
        if later := later_rescue(path, manifest.history):
            warn(f"{later} has later steps of this run, which were saved after an error; resume that to keep them")
        if options.get("lora") and not manifest.base_digest:
            raise InputError(
                f"the run in {path} has no adapter; for a new one on its weights, use Trainer(folder, lora=)"
            )
        trainer = cls(path, **asdict(manifest.recipe) | manifest.options | options)
        trainer._take_up(path, manifest)
        return trainer

    def _take_up(self, folder: Path, manifest: saved.Manifest) -> None:
        model = self._model
        saved.require_same_bits(folder, manifest, model.settings, model.origins.arithmetic)
        saved.require_same_angles(folder, manifest, model.checkpoint.spec)
        trainable = self._subject.trainable
        if manifest.base_digest != self._subject.base_digest:
            raise InputError(
                f"{model.checkpoint.name} is not the base model that the run in {folder} was saved with; restore it, "
                "or start a new run from the adapter with Trainer(folder)"
            )
        saved_patterns = manifest.options.get("frozen", [])
        if trainable.frozen != Trainable.of(model.checkpoint.spec, frozen=saved_patterns).frozen:
            raise InputError(f"the run in {folder} has frozen={saved_patterns}; drop frozen to resume it")
        states = saved.saved_states(folder, model.checkpoint, trainable)
        is_rounded_otherwise = model.settings.dtype != manifest.options["dtype"] or model.checkpoint.spec.quantization
        if is_rounded_otherwise and not trainable.adapted:
            model.backend.checkpoint = states[MASTERS]  # the saved weights were rounded for another dtype, or to FP8
        if manifest.takes_bytes:
            model.tokenizer = Tokenizer(replace(model.checkpoint, source=None))
            model.tokenizer.date = model.options.day()
        model.sample_counts = SampleCounts(manifest.sample_counts)
        self.notes = manifest.notes
        self._progress = manifest.progress
        self._digests = saved.saved_digests(folder)
        model.note_new_weights(manifest.progress.steps)
        self._history = model.backend.resumed_from = manifest.history
        self._learning = TrainingClient(model.backend, trainable, states)
        model.origins.note_training(manifest.progress.steps, manifest.history)
        self._saves.note(folder, manifest.history, resumed=True)

    def __enter__(self) -> Self:
        if self._save_on_error:
            self._signal_handlers.enter_context(exiting_on_signals())
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._signal_handlers:
            self._close_after(exception[1])

    def close(self) -> None:
        """End the ranks, and with them the weights. In a `finally` or `except` block, save unsaved steps first."""
        self._close_after(sys.exception())

    def _close_after(self, error: BaseException | None) -> None:
        had_ranks = self._model.backend.is_loaded
        other_threads_wait = self._model.lock if error else nullcontext()
        with holding_signals(f"saving step {self.steps}" if error else ""), other_threads_wait:
            try:
                self._rescue(error)
            finally:
                self._is_closed = bool(self._model.backend.if_lost)
                super().close()
        if had_ranks and not error:
            self._warn_of_gradients("were lost in close")

    @property
    def steps(self) -> int:
        """The number of steps that were made, those before a resume included."""
        return self._progress.steps

    @property
    def digests(self) -> tuple[StepDigests, ...]:
        """What went into each step and what came out, also before a resume. A save has them in digests.jsonl."""
        return tuple(self._digests)

    @contextmanager
    def verifying(self, run: str | Path, *, last_step: int | None = None) -> Iterator[None]:
        """Compare each step that the block makes with the same step of a saved run, and at its end, the saved tensors.

        Run the loop that made `run` again in the block, from its base model or from an earlier save. In `full` mode any
        layout will do, and so will JAX. With `last_step`, only the steps up to that one are compared.

        Raises:
            ReplayError: A step or a saved tensor differs, the block ends too early, or the folder lacks a
                file of tensors or its config, and there is no `last_step`.
            InputError: The run has no digests for these steps, or has another dtype, mode or arithmetic.
        """
        replay = Replay(run, last_step)
        with replaying(self, replay):
            yield
        if not replay.holds:
            raise ReplayError(
                f"the steps hold, but {replay.folder} lacks {', '.join(replay.missing_files)}; "
                f"to verify the steps alone, give last_step={replay.last_step}",
                replay.last_step,
            )

    def _check_replay(self, step: StepDigests | None = None) -> None:
        """If a run is being verified, compare it with the weights that have just changed, and with this step."""
        if self._replay is None:
            return
        if step:
            self._replay.compare_step(step)
        if self._replay.awaits_tensors(self.steps, self._history):
            self._replay.compare_configs(self._contents.saved_files())
            self._replay.compare_tensors(self._subject.tensors.chunks(self._learning.tensors))

    def _note_change(self, change: object) -> None:
        """Record that the ranks now hold weights that no file has."""
        backend = self._model.backend
        if not backend.if_lost:
            rescue_at_exit(self._rescue)
        backend.if_lost = (
            f"the trainer's weights after step {self.steps} ended with its ranks; use Trainer.resume on the last save"
        )
        self._model.note_new_weights()
        self._history = saved.with_change(self._history, change)
        self._model.origins.note_training(backend.backlog.weight_version, self._history)

    def load_weights(
        self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]], *, in_flight: str | None = None
    ) -> None:
        """Replace master weights, which are given as to `Engine.load_weights`. The moments stay.

        A frozen tensor may be among them only if it is unchanged. With an adapter, they are the `lora_A` and `lora_B`
        of some or all of its projections, as `state_dict` or PEFT gives them. `in_flight` is that of
        `Engine.load_weights`.
        """
        with self._model.changing_weights(in_flight):
            self._require_no_gradients("load_weights")
            with self._subject.new_masters(state_dict) as source:
                checksum = 0
                for name in sorted(source.updates):
                    values = source.read(name, "float32")
                    if not np.isfinite(values).all():
                        raise NotFiniteError(f"{name} has a number that is not finite, so no weight was loaded")
                    checksum = zlib.crc32(values.data, checksum)
                with holding_signals("loading the weights"):
                    self._learning.load_masters(source, set(source.updates))
                    self._note_change(checksum)
                    self._check_replay()

    def state_dict(self, part: str = WEIGHTS) -> dict[str, Any]:
        """Return whole tensors, by the names that `load_weights` takes: torch's on the CPU, or with JAX, NumPy's.

        `part` may also be "masters", "first_moments" or "second_moments", which are float32 and lack frozen tensors.
        With an adapter these are its tensors alone, under PEFT's names, and `Engine.load_adapter` takes them.
        """
        require_choice("part", part, (WEIGHTS, *STATES))
        with self._model.lock, holding_signals("gathering the tensors"):
            tensors: dict[str, Any] = self._subject.tensors.state_dict(
                self._learning.tensors, None if part == WEIGHTS else part
            )
        if self._model.options.backend == "torch":
            from samesum.torch_backend.arrays import to_torch

            converted = {id(values): to_torch(values) for values in tensors.values()}  # a tied head stays tied
            tensors = {name: converted[id(values)] for name, values in tensors.items()}
        return self._subject.labelled(tensors)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a model that transformers and `Engine` load, and all that `resume` needs.

        With an adapter it writes that in place of the model, as a folder that PEFT, vLLM and `Engine` load.

        It replaces an earlier save of this run, and one of another run only with `overwrite`. If it fails, the earlier
        save stays as it was. While one process saves to a folder, another is refused.
        """
        if os.getpid() != self._process:  # a DataLoader's worker runs the signal handlers that it has inherited
            warn("a forked process has no weights to save; only the one that made the trainer does")
            return
        if self._replay and settled(folder) == self._replay.folder:
            raise InputError(f"the run in {folder} is being verified, and a save would replace it; use another folder")
        try:
            notes = json.loads(json.dumps(self.notes))
        except (TypeError, ValueError) as error:
            raise InputError(f"the notes cannot be saved as JSON: {error}") from None
        self._save(lambda: self._saves.claim(folder, self._history, overwrite=overwrite), notes)
        self._warn_of_gradients("are not in the save")

    def _saved_options(self) -> dict[str, Any]:
        """Return the options that a resume takes over: those that decide the bits, or whether a step fits."""
        model, settings = self._model, self._model.settings
        options = {name: getattr(settings, name) for name in ("dtype", "invariance", "bits_version")}
        options |= {"seed": model.options.seed, "date": model.tokenizer.date.isoformat()}
        if not settings.in_leaves:
            options |= {"tp": settings.tp, "dp": settings.dp}
            if settings.experts_span_replicas:
                options["enable_expert_parallel"] = True
        if self._recompute:
            options["recompute"] = True
        spec = model.checkpoint.spec
        if spec.quantization:
            options["quantization"] = spec.quantization
        if model.options.max_model_len or takes_long_angles(spec, spec.context):
            options["max_model_len"] = spec.context
        return options | self._subject.saved_options

    def _save(self, claim: Claim, notes: dict[str, Any]) -> Path:
        model = self._model
        with model.lock, holding_signals("saving"):
            self._contents.take_tokenizer()
            manifest = saved.Manifest(
                recipe=self._recipe,
                progress=self._progress,
                options=self._saved_options(),
                takes_bytes=model.tokenizer.takes_bytes,
                notes=notes,
                history=self._history,
                arithmetic=model.origins.arithmetic,
                sample_counts=model.sample_counts.as_dict(),
                base_digest=self._subject.base_digest,
            )
            files = dict(self._contents.saved_files())
            if self._digests:
                files[DIGESTS] = digests_text(self._digests).encode()
            folder = self._learning.save(claim, manifest, files, self._subject.tensors)
            self._saves.note(folder, self._history)
        return folder

    def _rescue(self, error: BaseException | None) -> str | None:
        """Save unsaved steps before this error ends the ranks. Return the note that it adds to the error, if any."""
        if error is None or not is_accident(error) or os.getpid() != self._process:
            return None
        with holding_signals(f"saving step {self.steps}"), self._model.lock:
            if not self._save_on_error or self._history == self._saves.latest_history or self._is_closed:
                return None
            outcome = self._save_to_new_folder()
            error.add_note(outcome)
            if not isinstance(error, Exception):  # the notes of an exit or of Ctrl-C may never be printed
                warn(outcome)
        return outcome

    def _save_to_new_folder(self) -> str:
        if not self._model.backend.is_loaded:
            return f"Step {self.steps} ended with its ranks, and was not saved."
        if not self._model.backend.all_come_to("a save after an error"):
            return f"Step {self.steps} could not be saved: the other processes did not stop"
        notes = json.loads(json.dumps(self.notes, skipkeys=True, default=repr))
        return save_to_new_folder(partial(self._save, notes=notes), self.steps, self._saves.latest_folder)


def require_own_folder(trainer: Trainer, folder: Path) -> None:
    """Raise now if the trainer's save to this folder would be refused. This is for samesum's own commands."""
    with trainer._saves.claim(folder, trainer._history, overwrite=False):
        pass


@contextmanager
def replaying(trainer: Trainer, replay: Replay) -> Iterator[None]:
    """Do as `Trainer.verifying`, for a run that is open already. This is for samesum's own commands."""
    if trainer._replay:
        raise InputError(f"this trainer is verifying {trainer._replay.folder} already; verify one run at a time")
    replay.start_after(trainer.steps)
    replay.require_settings(trainer._model.settings, trainer._model.origins.arithmetic)
    trainer._replay = replay
    try:
        yield
    finally:
        trainer._replay = None
    replay.require_complete(trainer.steps)
