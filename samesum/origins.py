"""Keeps track of what makes a loaded model's results, through each change of its weights."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from threading import Lock

import numpy as np

from samesum.backends.backend import Backend, Value
from samesum.core.adapters.versions import LEARNED, AdapterVersion
from samesum.core.digests import digest
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.context import takes_long_angles
from samesum.core.model.source import is_hub_name
from samesum.core.model.weight_digests import (
    TensorDigests,
    config_digest,
    digests_of,
    joined_digest,
    tensor_digests_of,
)
from samesum.core.numerics.arithmetics import BY_CAPABILITY
from samesum.core.origins import DIGEST_DIGITS, Origin, WeightChange
from samesum.core.scheduling.requests import Request, Result, WeightSpan
from samesum.options import Options

_ARITHMETIC_BY_DEVICE_KIND = {str(capability): name for capability, name in BY_CAPABILITY.items()}


def arithmetic_of(device_kind: str) -> str:
    """Name the arithmetic of a backend's `device_kind`. A card that has no known one keeps the name of its kind."""
    return _ARITHMETIC_BY_DEVICE_KIND.get(device_kind, device_kind)


def trained_label(history: str) -> str:
    """Return what names a trainer's weights, or its adapter, after the changes in a run's history."""
    return f"trained:{digest(history)[:DIGEST_DIGITS]}"


def adapter_digest(adapter: AdapterVersion) -> str:
    """Return what names a loaded adapter in an origin."""
    return adapter.digest.hex()[:DIGEST_DIGITS]


def _latest(by_version: dict[int, Value], version: int) -> Value:
    """Return the entry for a version. One that has none left things as they were."""
    if version not in by_version:
        version = max(known for known in list(by_version) if known < version)
    return by_version[version]


class Origins:
    """Gives the `Origin` of each result of one model. A version of the weights is known by its `weight_version`.

    `calibration` has the prompts that give the static FP8 scales, if any do.
    """

    def __init__(self, options: Options, backend: Backend, calibration: list[tuple[int, ...]]) -> None:
        self._options = options
        self._backend = backend
        self.calibration = digest(calibration)[:DIGEST_DIGITS] if calibration else None
        self._first_checkpoint = backend.checkpoint
        self._lock = Lock()
        self._weights: dict[int, str | Future[str]] = {}  # by version
        self._learned_adapters = {0: trained_label("")}  # by version
        self._tensor_digests: TensorDigests | None = None  # of the latest version, unless only the ranks hold it
        self._hasher = ThreadPoolExecutor(1)  # which starts its thread with the first update

    @cached_property
    def arithmetic(self) -> str:
        """The arithmetic of the model's device. `Settings.arithmetic` is `hopper` on any GPU."""
        return arithmetic_of(self._backend.device_kind())

    @property
    def has_read_weights(self) -> bool:
        """Say whether the weights that the model started with need no more reading."""
        return bool(self._weights)

    def read_weights(self) -> None:
        """Hash the weights that the model starts with, unless that is done. Later, their files may be gone."""
        with self._lock:
            if not self._weights:
                self._tensor_digests = tensor_digests_of(self._first_checkpoint)
                self._weights[0] = joined_digest(self._first_checkpoint, self._tensor_digests)

    def note_update(self, version: int, earlier: Checkpoint, checkpoint: Checkpoint) -> None:
        """Note a version that came through a file. Its new tensors are hashed in a thread, while the ranks go on."""
        if self._tensor_digests is None:
            self.note_unread(version)
            return
        changed = {name: stored for name, stored in checkpoint.updates.items() if stored != earlier.updates.get(name)}
        # The next update may remove these files, and a map outlives that.
        file_bytes = {path: np.memmap(path, np.uint8, "r") for path in {stored.path for stored in changed.values()}}
        tensor_digests = self._tensor_digests

        def hash_update() -> str:
            tensor_digests.update(digests_of(changed, lambda stored: stored.view_of(file_bytes[stored.path])))
            return joined_digest(checkpoint, tensor_digests)

        self._weights[version] = self._hasher.submit(hash_update)

    def note_unread(self, version: int) -> None:
        """Note a version whose tensors went from a GPU to the ranks. Hashing them would take longer than that did."""
        self._tensor_digests = None
        self._weights[version] = f"version:{version}"

    def note_training(self, version: int, history: str) -> None:
        """Note a version that a trainer has made or resumed."""
        if self._backend.trainable.adapted:
            self._learned_adapters[version] = trained_label(history)
        else:
            self._tensor_digests = None
            self._weights[version] = trained_label(history)

    def weights(self, version: int) -> str:
        """Return the digest or the label of a version's weights. It waits for a digest that is not ready."""
        self.read_weights()
        weights = _latest(self._weights, version)
        return weights if isinstance(weights, str) else weights.result()

    @cached_property
    def _of_model(self) -> Origin:
        """Return the fields that all results share."""
        options = self._options
        settings = self._backend.settings
        checkpoint = self._first_checkpoint
        spec = checkpoint.spec
        is_from_hub = checkpoint.folder and checkpoint.name == str(options.model) and is_hub_name(checkpoint.name)
        invariance = "off" if options.backend == "transformers" else settings.invariance
        calibration_file = options.calibration_prompts
        return Origin(
            model=str(options.model),
            revision=checkpoint.folder.name if checkpoint.folder and is_from_hub else options.revision,
            layers=spec.layers,
            max_model_len=spec.context if takes_long_angles(spec, spec.context) else None,
            config=config_digest(spec),
            weights="",
            weights_seed=None if checkpoint.files else checkpoint.seed,
            dtype=settings.dtype,
            quantization=spec.quantization,
            calibration=self.calibration,
            calibration_prompts=str(calibration_file) if isinstance(calibration_file, str | os.PathLike) else None,
            invariance=invariance,
            tp=None if settings.in_leaves else settings.tp,
            order=str(settings.order) if settings.order else None,
            bits_version=None if invariance == "off" else settings.bits_version,
            arithmetic=self.arithmetic,
        )

    def of_model(self, version: int | None = None) -> Origin:
        """Return what all results of a version share. By default that is the present one."""
        version = self._backend.backlog.weight_version if version is None else version
        return replace(self._of_model, weights=self.weights(version))

    def _adapter(self, span: WeightSpan) -> str | None:
        if span.adapter == LEARNED:
            return _latest(self._learned_adapters, span.version)
        return adapter_digest(span.adapter) if span.adapter else None

    def of(self, request: Request, result: Result) -> Origin:
        """Return the origin of a result, whose request must have `stated` settings."""
        assert request.stated
        spans = result.weight_spans or [WeightSpan(0, self._backend.backlog.weight_version, request.adapter)]
        versions: list[WeightChange] = []
        for span in spans:
            version = WeightChange(span.first_token, self.weights(span.version), self._adapter(span))
            if not versions or (version.weights, version.adapter) != (versions[-1].weights, versions[-1].adapter):
                versions.append(version)
        first_adapter = spans[0].adapter
        end_tokens = request.end_tokens or self._backend.checkpoint.generation.end_tokens
        return replace(
            self._of_model,
            weights=versions[0].weights,
            adapter=versions[0].adapter,
            adapter_source=first_adapter.source if first_adapter else None,
            changes=tuple(versions[1:]) or None,
            end_tokens=end_tokens if request.max_tokens else None,
            sampling=request.stated.as_json(request.max_tokens),
        )
