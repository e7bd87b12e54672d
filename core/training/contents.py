"""What a trained model keeps of the one that it started from: its config, its tokenizer, and its tensors' layout."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samesum.core.errors import InputError, warn
from samesum.core.files import read_bytes
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.families import mixtral
from samesum.core.model.family import with_layers
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.names import our_name
from samesum.core.model.presets import config_of
from samesum.core.model.source import CONFIG
from samesum.core.model.storage import STORED_AS, stored_tensors
from samesum.core.model.tensors import Shape, tensor_shapes
from samesum.core.model.tied_head import with_settled_tie
from samesum.core.text.templates import end_of_turn_token
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.packs import Pack

GENERATION_CONFIG = "generation_config.json"
_COPIED_FILES = (GENERATION_CONFIG, "preprocessor_config.json", "processor_config.json")


class Entry(NamedTuple):
    """A tensor in a saved file. It holds the tensors of ours that `parts` names, one after the other."""

    shape: Shape
    parts: list[str]


def _config(checkpoint: Checkpoint, dtype: str) -> dict[str, Any]:
    """Return the fields of the config.json that a save gets."""
    source_fields = checkpoint.fields or config_of(checkpoint.spec)
    left_out = ("torch_dtype", "transformers_weights")
    fields = {key: value for key, value in source_fields.items() if key not in left_out}
    fields = with_layers(fields, checkpoint.spec) | {"dtype": dtype}
    if text_config := fields.get("text_config"):
        text_config["dtype"] = dtype
    return with_settled_tie(fields, checkpoint.spec)


def _dummy_entries(checkpoint: Checkpoint, model_type: str) -> Iterator[tuple[str, Entry]]:
    """Yield the entries of a model that has no files, under the names that transformers expects."""
    renamings = mixtral.RENAMINGS if model_type == mixtral.FAMILY.model_type else ()
    for name, shape in tensor_shapes(checkpoint.spec):
        saved_as = name
        for pattern, replacement in renamings:
            saved_as = saved_as.replace(replacement, pattern.replace("\\", ""))
        yield saved_as, Entry(shape, [name])


def _turn_ending_tokens(tokenizer: Tokenizer) -> set[int]:
    """Return the tokenizer's end of a text, and its chat template's end of an answer."""
    tokens = (tokenizer.loaded.eos_token_id, end_of_turn_token(tokenizer)) if tokenizer.exists else ()
    return {token for token in tokens if token is not None}


class Contents:
    """All that a save holds besides the trained values and the manifest.

    It needs nothing of the checkpoint's folder later, so a run may replace or outlive that.

    Attributes:
        files: The bytes of the configs and of the tokenizer's files, by file name.
        entries: The tensors that a saved file has, by their names there.
        others: Stored tensors that are no part of our model, such as a vision tower's.
    """

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, dtype: str) -> None:
        config = _config(checkpoint, dtype)
        source = checkpoint.source
        paths = source.find_all(_COPIED_FILES) if source else ()
        self.files = {path.name: read_bytes(path) for path in paths if path}
        self._copied_files = set(self.files) | {GENERATION_CONFIG, CONFIG}
        self._tokenizer: Tokenizer | None = tokenizer
        try:
            self.files |= tokenizer.files()
        except InputError as error:
            self._tokenizer = None
            warn(f"{error}; saves will have no tokenizer")
        # Without a generation config, transformers takes these from the model's config.
        special_tokens = {name: config[name] for name in ("bos_token_id", "pad_token_id") if name in config}
        self._generation_config = special_tokens | checkpoint.generation.settings
        self.files[CONFIG] = json.dumps(config, indent=2).encode()
        self.others: dict[str, np.ndarray] = {}
        self.entries: dict[str, Entry] = {}
        if not (source and checkpoint.files):
            self.entries.update(_dummy_entries(checkpoint, config["model_type"]))
            return
        stored = stored_tensors(source, checkpoint.fields.get("transformers_weights"))
        for name, part in sorted(checkpoint.files.items(), key=lambda item: item[1].offset):
            entry = self.entries.setdefault(part.saved_as, Entry(stored[part.saved_as].shape, []))
            entry.parts.append(name)
        if ignored := checkpoint.spec.ignored:
            for name, tensor in stored.items():
                if re.match(ignored, our_name(name, ())):
                    self.others[name] = tensor.mapped()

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

    @property
    def names(self) -> list[str]:
        """Our names of the tensors, in the order in which a file holds them."""
        return [name for entry in self.entries.values() for name in entry.parts]

    def header(self, dtypes: Mapping[str, str], *, with_others: bool) -> bytes:
        """Return the start of a safetensors file that holds the `names` in these dtypes, and then perhaps the `others`.

        The library's own writer would need all tensors in memory at once.
        """
        layouts = {name: (np.dtype(dtypes[entry.parts[0]]), entry.shape) for name, entry in self.entries.items()}
        if with_others:
            layouts |= {name: (values.dtype, values.shape) for name, values in self.others.items()}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        start = 0
        for name, (dtype, shape) in layouts.items():
            stop = start + dtype.itemsize * math.prod(shape)
            header[name] = {"dtype": STORED_AS[dtype.name], "shape": shape, "data_offsets": [start, stop]}
            start = stop
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text
