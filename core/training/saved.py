"""A saved run: a model for transformers or an adapter for PEFT, the optimiser's states beside it, and a manifest."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.errors import InputError, placed, warn, whole_number
from samesum.core.files import read_json, reporting
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.context import takes_long_angles
from samesum.core.model.names import under_our_names
from samesum.core.model.source import ADAPTER_CONFIG, CONFIG
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import require_tensor, tensors_in
from samesum.core.records import VERSION
from samesum.core.settings.settings import Settings
from samesum.core.training.folder import MANIFEST, listed_files
from samesum.core.training.learner import MASTERS, STATES
from samesum.core.training.recipe import Progress, Recipe
from samesum.core.training.step_digests import DIGESTS, StepDigests, read_digests
from samesum.core.training.trainable import Trainable

FORMAT = 3  # the newest that this release reads
WEIGHTS = "model.safetensors"
_STATES_FOLDER = "optimizer"  # vLLM would load any safetensors that lay beside the weights
STATE_FILES = {state: f"{_STATES_FOLDER}/{state}.safetensors" for state in STATES}
_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class Manifest:
    """All of a run that is not a tensor. A file that lacks one of the fields after `notes` has its default."""

    recipe: Recipe
    progress: Progress
    options: dict[str, Any]  # the trainer's options, which a resume takes unless it is given others
    takes_bytes: bool  # whether text is read as bytes, as for a preset, which has no tokenizer
    notes: dict[str, Any] = field(default_factory=dict)  # whatever the caller wants to keep
    history: str = ""  # see `with_change`
    arithmetic: str | None = None  # the arithmetic of the device that made the latest steps
    sample_counts: dict[str, int] = field(default_factory=dict)  # the state of `SampleCounts`
    base_digest: str | None = None  # of the base model, if the run trains an adapter

    @property
    def least_format(self) -> int:
        """The oldest format that can hold the run. So a release refuses only the runs that it would resume wrongly."""
        if self.recipe.share_prefixes:
            return 3
        return 2 if self.base_digest or "frozen" in self.options else 1

    def text(self, checksums: Mapping[str, int]) -> str:
        """Return the contents of the manifest's file, given the other files' checksums."""
        fields = {"format": self.least_format, "samesum": VERSION, **asdict(self)}
        fields |= {"recipe": self.recipe.as_saved(), "progress": self.progress._asdict()}
        if not self.base_digest:
            del fields["base_digest"]
        fields["crc32"] = dict(sorted(checksums.items())) | {MANIFEST: _checksum_of(fields)}
        return json.dumps(fields, indent=2) + "\n"


def with_change(history: str, change: object) -> str:
    """Add a change of the weights to a run's history, which has 8 hex digits for each.

    A save is an earlier state of a run if its history starts that run's. No layout changes it, as a random id would.
    """
    return f"{history}{zlib.crc32(repr(change).encode()):08x}"


def _history_of(fields: Mapping[str, Any]) -> str:
    """Return a manifest's history. One that has none starts a history that no other save shares."""
    return str(fields.get("history") or with_change("", fields.get("crc32")))


def history_in(folder: Path) -> str | None:
    """Return the history of the run that is saved in the folder, if its manifest can be read."""
    with suppress(InputError):
        return _history_of(read_json(folder / MANIFEST))
    return None


def base_digest_in(folder: Path) -> str | None:
    """Return the digest of the base model, if the folder is a saved run that trains an adapter."""
    with suppress(InputError):
        return read_json(folder / MANIFEST).get("base_digest")
    return None


def options_in(folder: Path) -> dict[str, Any]:
    """Return the options of the run that is saved in the folder. They are empty if there is none."""
    with suppress(InputError):
        if isinstance(options := read_json(folder / MANIFEST).get("options"), dict):
            return options
    return {}


def holds_a_run(folder: Path) -> bool:
    """Say whether the folder has a saved run, even one whose manifest is damaged."""
    return bool(listed_files(folder)) or (folder / STATE_FILES[MASTERS]).exists()


def require_run_or_free(folder: Path, side_files: Collection[str]) -> None:
    """Refuse a folder in which a save would replace files that no save wrote."""
    with reporting(f"save to {folder}"):
        names = (
            *side_files,
            CONFIG,
            WEIGHTS,
            ADAPTER_CONFIG,
            ADAPTER_WEIGHTS,
            *STATE_FILES.values(),
            DIGESTS,
            MANIFEST,
            _STATES_FOLDER,
        )
        if holds_a_run(folder):
            return
        if taken := [name for name in names if (folder / name).is_file()]:
            raise InputError(f"cannot save to {folder}: it holds {min(taken)}, and is no saved run; use another")


def _checksum_of(fields: Mapping[str, Any]) -> int:
    """Return the checksum of a manifest's fields, leaving out the field that holds the checksums."""
    covered = {key: value for key, value in fields.items() if key != "crc32"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    """Report an `InputError` in the block as damage to the saved run."""
    with placed(f"the run in {folder} is damaged"):
        yield


def _file_checksum(path: Path) -> int:
    checksum = 0
    with reporting(f"read {path.name}"), path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _check_files(folder: Path, checksums: Mapping[str, int], *, is_adapter: bool) -> None:
    """Refuse files of tensors that do not match their checksums, and warn of such a config."""
    config, weights = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if is_adapter else (CONFIG, WEIGHTS)
    for name in (weights, *STATE_FILES.values()):
        path = folder / name
        if _file_checksum(path) != checksums.get(name):
            raise InputError(f"{path.name} does not match its checksum")
    if _file_checksum(folder / config) != checksums.get(config):
        warn(f"{folder / config} has changed since the save, and the run goes on with the changed one")


def saved_digests(folder: Path) -> list[StepDigests]:
    """Return the digests that a resumed run keeps. It can go on without them, so damage gives only a warning."""
    checksum = listed_files(folder).get(DIGESTS)
    if checksum is None:
        return []
    with suppress(InputError):
        if _file_checksum(folder / DIGESTS) == checksum:
            return read_digests(folder)
    warn(f"{folder / DIGESTS} is missing or has changed, so the run's later saves have no digests of its steps so far")
    return []


def read_manifest(folder: Path, *, checks_files: bool = True) -> Manifest:
    """Read a saved run's manifest. With `checks_files`, verify the other checksums too, which reads every tensor once.

    Raises `InputError` if the folder holds no run, a damaged one, or one of a newer format.
    """
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} has no {MANIFEST}, so it is no saved run; to start from a model, use Trainer(model)"
        )
    with _as_damage(folder):
        fields = read_json(folder / MANIFEST)
    if (whole_number(fields.get("format")) or 0) > FORMAT:
        raise InputError(f"{folder} has format {fields['format']}, and this samesum reads up to {FORMAT}; upgrade it")
    with _as_damage(folder):
        checksums = fields.get("crc32")
        if not isinstance(checksums, dict) or checksums.get(MANIFEST) != _checksum_of(fields):
            raise InputError(f"{MANIFEST} does not match its checksum")
        if checks_files:
            _check_files(folder, checksums, is_adapter=bool(fields.get("base_digest")))
    progress = Progress(fields["progress"]["steps"], tuple(fields["progress"]["powers"]))
    plain_fields = ("options", "takes_bytes", "notes", "arithmetic", "sample_counts", "base_digest")
    stored = {name: fields[name] for name in plain_fields if name in fields}
    return Manifest(Recipe(**fields["recipe"]), progress, history=_history_of(fields), **stored)


def require_same_layout(folder: Path, manifest: Manifest, settings: Settings) -> None:
    """Refuse a layout that would change a run's bits."""
    options = manifest.options
    if not settings.in_leaves and settings.invariance == options["invariance"]:
        reason = f"with --invariance {settings.invariance} the layout decides the bits"
        if "tp" not in options:
            warn(f"{folder} does not say which layout it ran on, and {reason}; give the same --tp and --dp")
        elif (options["tp"], options["dp"]) != (settings.tp, settings.dp):
            layout = f"--tp {options['tp']} --dp {options['dp']}"
            raise InputError(f"the run in {folder} has {layout}, and {reason}; give the same to resume it")
        elif options.get("enable_expert_parallel", False) != settings.experts_span_replicas:
            had = "does not have" if settings.experts_span_replicas else "has"
            raise InputError(f"the run in {folder} {had} --enable-expert-parallel, and {reason}; resume it as it was")


def require_same_bits(folder: Path, manifest: Manifest, settings: Settings, arithmetic: str) -> None:
    """Refuse to resume on a layout that would change the bits, and warn if the device has another `arithmetic`."""
    require_same_layout(folder, manifest, settings)
    if manifest.arithmetic not in (None, arithmetic):
        warn(
            f"the run in {folder} has the arithmetic {manifest.arithmetic}, and goes on with {arithmetic}; "
            "its later steps will have other bits than on its own device"
        )


def require_same_angles(folder: Path, manifest: Manifest, spec: ModelSpec) -> None:
    """Refuse to resume with a `max_model_len` that chooses other angles for LongRoPE than the run had."""
    if takes_long_angles(spec, manifest.options.get("max_model_len")) != takes_long_angles(spec, spec.context):
        raise InputError(
            f"a max_model_len of {spec.context} chooses other angles for LongRoPE than the run in {folder} has; "
            "drop it, or start a new run from the save with Trainer(folder, max_model_len=...)"
        )


def saved_states(folder: Path, checkpoint: Checkpoint, trainable: Trainable) -> dict[str, Checkpoint]:
    """Return each of the optimiser's saved states as a checkpoint, so that it can be read as weights are."""
    spec = checkpoint.spec
    states = {}
    with _as_damage(folder):
        for state, file in STATE_FILES.items():
            stored = tensors_in(folder / file)
            if not trainable.adapted:
                stored = under_our_names(stored, spec)
            files = {name: require_tensor(stored, name, shape) for name, shape in trainable.shapes(spec).items()}
            if trainable.adapted:
                states[state] = replace(checkpoint, updates=files)
            else:
                # A model in FP8 reads what it must quantise from its `updates`.
                updates = {name: files.get(name, stored) for name, stored in checkpoint.updates.items()}
                states[state] = replace(checkpoint, files=checkpoint.files | files, updates=updates)
    return states
