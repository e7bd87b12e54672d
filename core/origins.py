"""What made a result: all that decides its bits, and nothing of the layout or the backend that computed them."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, NamedTuple

from samesum.core.errors import InputError

DIGEST_DIGITS = 32  # hexadecimal ones, from the start of a SHA-256
# These say where to find what the digests stand for. Two copies of a model may differ in them.
LOCATIONS = ("model", "revision", "adapter_source", "calibration_prompts")


@dataclass(frozen=True)
class WeightChange:
    """The weights and the adapter that made a generation's new tokens from `first_token` on."""

    first_token: int
    weights: str
    adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What made a score or a generation. A field that does not apply is None, and is left out of the JSON.

    Attributes:
        model: The model as it was named: a preset, a path, or a name on the hub.
        revision: Its commit on the hub.
        layers: How many of its layers ran.
        max_model_len: Set if it chose LongRoPE's long angles.
        config: A digest of the model's shape and constants.
        weights: A digest of the tensors. Those that only the ranks hold have a label instead: "trained:" and a digest
            of the run's history, or for those from a GPU "version:" and the engine's `weight_version`.
        weights_seed: The seed of dummy weights.
        adapter: A digest of the LoRA adapter, or the label of one that is being trained.
        adapter_source: The folder or the name on the hub that the adapter was loaded from.
        changes: For a generation that went on under new weights, each later version.
        dtype: The dtype that it ran in.
        quantization: The FP8 scheme.
        calibration: A digest of the prompts that gave the static FP8 scales.
        calibration_prompts: Their file.
        invariance: The mode.
        tp: The TP size, where it changes the bits.
        order: The order of sums, if one was chosen.
        bits_version: The version of the bits, unless none are promised.
        arithmetic: How the device computes a dot product.
        end_tokens: For a generation, the model's own end tokens.
        sampling: The keywords of `score` or `generate` that are not at their default. A sample also has its `seed`,
            and in `copy` how many samples of the same prompt and seed came before it.
    """

    model: str
    revision: str | None = None
    layers: int
    max_model_len: int | None = None
    config: str
    weights: str
    weights_seed: int | None = None
    adapter: str | None = None
    adapter_source: str | None = None
    changes: tuple[WeightChange, ...] | None = None
    dtype: str
    quantization: str | None = None
    calibration: str | None = None
    calibration_prompts: str | None = None
    invariance: str
    tp: int | None = None
    order: str | None = None
    bits_version: int | None = None
    arithmetic: str
    end_tokens: tuple[int, ...] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def as_json(self) -> dict[str, Any]:
        """Return the object that a file or a server's answer holds."""
        entries = {name: value for name, value in vars(self).items() if value is not None}
        if self.changes:
            entries["changes"] = [dict(vars(change)) for change in self.changes]
        if self.end_tokens is not None:
            entries["end_tokens"] = list(self.end_tokens)
        return entries

    @classmethod
    def from_json(cls, value: Any) -> "Origin":
        """Check and read what `as_json` or `dataclasses.asdict` gave, or raise InputError."""
        if not isinstance(value, Mapping):
            raise InputError(f"its origin is {value!r:.40}; expected an object")
        entries = {name: entry for name, entry in value.items() if entry is not None}
        if unknown := entries.keys() - {known.name for known in fields(cls)}:
            raise InputError(f"its origin has the unknown field {min(unknown)!r:.40}; upgrade samesum")
        for known in fields(cls):
            if known.name not in entries and known.default is MISSING and known.name != "sampling":
                raise InputError(f"its origin has no {known.name}")
        return cls(**{name: _checked(name, entry) for name, entry in entries.items()})

    def versions(self) -> list[WeightChange]:
        """Return each version of the weights that made a part of the result, the first included."""
        return [WeightChange(0, self.weights, self.adapter), *(self.changes or ())]

    def of_model(self, weights: str | None = None) -> "Origin":
        """Return what all results of one loaded model share, optionally with other `weights`."""
        return replace(
            self, weights=weights or self.weights, adapter=None, adapter_source=None, changes=None, sampling={}
        )


_COUNTS = ("layers", "max_model_len", "weights_seed", "tp", "bits_version")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_text(value: Any) -> bool:
    """Say whether a value is a text that a report can print, with no line break or escape."""
    return isinstance(value, str) and value.isprintable()


def _is_change(value: Any) -> bool:
    """Say whether a JSON value is a `WeightChange`."""
    match value:
        case {"first_token": first_token, "weights": weights, **others} if others.keys() <= {"adapter"}:
            adapter = others.get("adapter")
            return _is_count(first_token) and _is_text(weights) and (adapter is None or _is_text(adapter))
    return False


def _checked(name: str, value: Any) -> Any:
    """Return a field of an origin's JSON in the type that `Origin` has for it, or raise InputError."""
    is_list = isinstance(value, list | tuple)
    if name == "changes":
        if is_list and all(map(_is_change, value)):
            return tuple(WeightChange(**change) for change in value) or None
    elif name == "end_tokens":
        if is_list and all(type(token) is int for token in value):
            return tuple(value)
    elif name == "sampling":
        if isinstance(value, Mapping):
            return dict(value)
    elif _is_count(value) if name in _COUNTS else _is_text(value):
        return value
    raise InputError(f"its origin has a bad {name}: {value!r:.40}")


class SettingGap(NamedTuple):
    """A setting in which two results differ. None stands for its default."""

    name: str
    left: Any
    right: Any


def _settings(origin: Origin, *, with_sampling: bool) -> dict[str, Any]:
    """Return an origin's fields and its sampling settings side by side."""
    entries = origin.as_json()
    sampling = entries.pop("sampling")
    if not with_sampling:
        entries.pop("end_tokens", None)
    return entries | (dict(sampling) if with_sampling else {})


def differing_settings(pairs: Iterable[tuple[Origin, Origin]]) -> list[SettingGap]:
    """Return each setting in which any pair differs, with its values in the first such pair.

    A model's name counts only where its digests differ too. Between a score and a generation, only the model counts.
    """
    gaps: dict[str, SettingGap] = {}
    for left, right in pairs:
        if left == right:
            continue
        is_same_kind = (left.end_tokens is None) == (right.end_tokens is None)
        left_settings = _settings(left, with_sampling=is_same_kind)
        right_settings = _settings(right, with_sampling=is_same_kind)
        is_same_model = (left.config, left.weights) == (right.config, right.weights)
        for name in left_settings | right_settings:
            gap = SettingGap(name, left_settings.get(name), right_settings.get(name))
            if gap.left != gap.right and (name not in LOCATIONS or (name == "model" and not is_same_model)):
                gaps.setdefault(name, gap)
    return list(gaps.values())
