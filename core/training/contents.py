"""What a trained model keeps of the one that it started from: its configs and its tokenizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from samesum.core.errors import InputError, warn
from samesum.core.files import read_bytes
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.context import with_chosen_angles
from samesum.core.model.family import with_layers
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.presets import config_of
from samesum.core.model.source import CONFIG, Source
from samesum.core.model.tied_head import with_settled_tie
from samesum.core.text.templates import end_of_turn_token
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.fp8_files import FP8_SUBFOLDER, fp8_folder, quantization_config
from samesum.core.training.packs import Pack

GENERATION_CONFIG = "generation_config.json"
_COPIED_FILES = (
    GENERATION_CONFIG,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


def model_type_of(checkpoint: Checkpoint) -> str:
    """Return the `model_type` under which transformers knows a model, which may be a preset."""
    return str((checkpoint.fields or config_of(checkpoint.spec))["model_type"])


def _config(checkpoint: Checkpoint, dtype: str, *, in_fp8: bool) -> dict[str, Any]:
    """Return the fields of the config.json that a save gets."""
    source_fields = checkpoint.fields or config_of(checkpoint.spec)
    left_out = ("torch_dtype", "transformers_weights", "compression_config")
    fields = {key: value for key, value in source_fields.items() if key not in left_out}
    if checkpoint.spec.interleaved_experts:  # a save has them in floats, even if they came in MXFP4
        fields.pop("quantization_config", None)
    fields = with_layers(fields, checkpoint.spec) | {"dtype": dtype}
    if in_fp8:
        fields["quantization_config"] = quantization_config(checkpoint)
    if text_config := fields.get("text_config"):
        text_config["dtype"] = dtype
    return with_settled_tie(with_chosen_angles(fields, checkpoint.spec), checkpoint.spec)


def _turn_ending_tokens(tokenizer: Tokenizer) -> set[int]:
    """Return the tokenizer's end of a text, and its chat template's end of an answer."""
    tokens = (tokenizer.loaded.eos_token_id, end_of_turn_token(tokenizer)) if tokenizer.exists else ()
    return {token for token in tokens if token is not None}


class Contents:
    """All that a save holds besides its tensors and the manifest.

    It needs nothing of the checkpoint's folder later, so a run may replace or outlive that. `configs` are the files
    that describe the tensors. A file that is copied comes from `first_source` if that has it, as an adapter's may.

    Attributes:
        files: The bytes of the configs and of the tokenizer's files, by file name.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        configs: Mapping[str, bytes],
        *,
        first_source: Source | None = None,
    ) -> None:
        self.files: dict[str, bytes] = {}
        for source in filter(None, (checkpoint.source, first_source)):
            self.files |= {path.name: read_bytes(path) for path in source.find_all(_COPIED_FILES) if path}
        self._copied_files = {*self.files, *configs, GENERATION_CONFIG}
        self._tokenizer: Tokenizer | None = tokenizer
        try:
            self.files |= tokenizer.files()
        except InputError as error:
            self._tokenizer = None
            warn(f"{error}; saves will have no tokenizer")
        # Without a generation config, transformers takes these from the model's config.
        fields = checkpoint.fields
        special_tokens = {name: fields[name] for name in ("bos_token_id", "pad_token_id") if name in fields}
        self._generation_config = special_tokens | checkpoint.generation.settings
        self.files |= configs

    @classmethod
    def of_model(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, dtype: str) -> "Contents":
        """Return the contents of a save that is a whole model in this dtype."""
        quantized = fp8_folder(checkpoint)
        configs = {
            folder + CONFIG: json.dumps(_config(checkpoint, dtype, in_fp8=folder == quantized), indent=2).encode()
            for folder in ("", quantized or "")
        }
        return cls(checkpoint, tokenizer, configs)

    def saved_files(self) -> dict[str, bytes]:
        """Return the `files`, and for an FP8 checkpoint in a subfolder, its copies of all but the config."""
        if FP8_SUBFOLDER + CONFIG not in self.files:
            return self.files
        shared = {name: data for name, data in self.files.items() if name not in (CONFIG, FP8_SUBFOLDER + CONFIG)}
        return self.files | {FP8_SUBFOLDER + name: data for name, data in shared.items()}

    def take_tokenizer(self) -> None:
        """Bring the tokenizer's files up to date, as its user may have given it a chat template or a padding token."""
        try:
            tokenizer_files = self._tokenizer.files() if self._tokenizer else {}
        except InputError as error:
            warn(f"{error}; the save has the tokenizer as it was before")
            return
        for name in self.files.keys() - self._copied_files:
            del self.files[name]
        self.files.update(tokenizer_files)

    def with_learned_ends(self, generation: GenerationDefaults, packs: Sequence[Pack]) -> GenerationDefaults:
        """List a token that ends a turn among the model's end tokens, once a step has taught it to end one.

        Otherwise a base model that is tuned on chats would never stop, here or in another engine.
        """
        turn_ends = _turn_ending_tokens(self._tokenizer) if self._tokenizer else set()
        unlisted = turn_ends.difference(generation.end_tokens)
        learned = sorted(token for token in unlisted if any(pack.teaches_to_end_with(token) for pack in packs))
        if not learned:
            return generation
        end_tokens = (*generation.end_tokens, *learned)
        fields = self._generation_config
        if GENERATION_CONFIG in self.files:
            fields = json.loads(self.files[GENERATION_CONFIG])
        fields = {name: value for name, value in fields.items() if name != "_from_model_config"}
        self.files[GENERATION_CONFIG] = json.dumps(fields | {"eos_token_id": end_tokens}, indent=2).encode()
        return replace(generation, end_tokens=end_tokens)
