"""Opens the run in a folder, and refuses to go on with it under choices that would give other weights."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError
from samesum.core.text.examples import Example
from samesum.core.training.folder import MANIFEST
from samesum.core.training.recipe import Recipe
from samesum.engine import loaded_model
from samesum.options import Options, our_dtype
from samesum.trainer import Trainer

NOTES = "samesum train"  # the key of the command's choices, in the trainer's notes
SOURCES = "sources"  # the key, among those choices, of what a replay needs
# The rules by which rows become tokens. Version 1 learned only a chat's last turn, and tokenized a completion alone.
TOKEN_RULES = 2
_FROM_THE_SAVE = ("model", "revision", "layers", "load_format", "dtype", "invariance", "bits_version", "seed")
_WITHOUT_FLAGS = {
    "steps": "a schedule of {} steps",
    "arithmetic": "the bits of another --device or kind of GPU, whose arithmetic is {}",
}


def open_trainer(options: Options, out: Path | None, recipe: Recipe, trainer_flags: Mapping[str, Any]) -> Trainer:
    """Resume the run in `out` if there is one, and otherwise start one. A flag that is not given is not passed on."""
    flags: dict[str, Any] = {**vars(options), **trainer_flags}
    keywords: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if out is None or not (out / MANIFEST).exists():
        return Trainer(**keywords, **asdict(recipe))
    trainer = Trainer.resume(out, **{name: value for name, value in keywords.items() if name not in _FROM_THE_SAVE})
    if not isinstance(trainer.notes.get(NOTES), dict):
        raise InputError(f"{out} holds a run that this command did not save; use another --out")
    trainer.notes[NOTES].setdefault("share_prefixes", False)  # a release that did not note it never shared
    return trainer


def model_choices(options: Options, trainer: Trainer) -> dict[str, Any]:
    """Return those of the shared flags that decide the bits. Two ways to write one choice give the same value."""
    settings = loaded_model(trainer).settings
    choices = {name: getattr(options, name) for name in _FROM_THE_SAVE}
    earlier_model = trainer.notes.get(NOTES, choices)["model"]
    if os.path.realpath(earlier_model) == os.path.realpath(options.model):
        choices["model"] = earlier_model
    choices["dtype"] = settings.dtype if options.dtype == "auto" else our_dtype(options.dtype)
    choices["bits_version"] = options.bits_version or settings.bits_version
    choices["quantization"] = loaded_model(trainer).checkpoint.spec.quantization
    choices["arithmetic"] = loaded_model(trainer).origins.arithmetic
    earlier = trainer.notes.get(NOTES, {})
    if SOURCES not in earlier and earlier.get("arithmetic") == settings.arithmetic:
        earlier["arithmetic"] = choices["arithmetic"]  # release 0.1.0 noted `hopper` for every GPU
    return choices


def _as_flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if name in _WITHOUT_FLAGS:
        return _WITHOUT_FLAGS[name].format(value)
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if value is None:
        return f"--{flag} 0" if name == "max_grad_norm" else f"no --{flag}"
    return " ".join([f"--{flag}", *map(str, value if isinstance(value, list) else [value])])


def require_same_choices(out: Path, trainer: Trainer, choices: Mapping[str, Any]) -> None:
    """Note the choices of a new run, or compare them with those of a resumed one."""
    earlier = trainer.notes.setdefault(NOTES, {})
    for name, value in json.loads(json.dumps(choices)).items():
        if earlier.setdefault(name, value) != value:
            flag = _as_flag(name, earlier[name])
            raise InputError(f"the run in {out} has {flag}; give the same to resume it, or use another --out")


def _digest(examples: Sequence[Example]) -> str:
    """Hash each example's tokens, and the lengths of its learned and unlearned runs after the first."""
    rows = []
    for tokens, learned in examples:
        _, *lengths = (len(list(run)) for _, run in groupby(learned))
        rows.append([tokens, *lengths])
    return hashlib.blake2b(json.dumps(rows).encode(), digest_size=16).hexdigest()


def require_same_examples(out: Path, trainer: Trainer, examples: Sequence[Example]) -> None:
    """Note the examples of a new run, or compare them with those of a resumed one."""
    earlier, digest = trainer.notes[NOTES], _digest(examples)
    if earlier.setdefault("examples", digest) == digest:
        earlier["token_rules"] = TOKEN_RULES
    elif earlier.get("token_rules", 1) == TOKEN_RULES:
        raise InputError(
            f"the run in {out} has other examples; give the same data, --chat-template and --date to resume it, "
            "or use another --out"
        )
    else:
        raise InputError(
            f"the run in {out} has other examples, and an earlier samesum saved it. If the data is the same, that "
            "release learned wrong tokens from it (--show prints the right ones): start again with another --out, or "
            f"from these weights with --model {out}. If the chat template prints a date, give the run's day as --date"
        )
