"""Text to tokens and back, by transformers' `AutoTokenizer`. Presets have no tokenizer: their tokens are bytes."""

import datetime
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from threading import RLock
from typing import Any

from samesum.core.errors import InputError
from samesum.core.files import reporting
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.source import VOCABULARIES
from samesum.core.text.conversations import Message, is_template_text
from samesum.core.text.dates import with_date
from samesum.core.text.decoding import Detokenizer

# No token is this long, so a longer text can be refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 256
_PIECE_CHARACTERS = 1 << 16


class Tokenizer:
    """A model's tokenizer, which is loaded only when there is text. `options` go to `from_pretrained`.

    `date` is the day that a chat template takes for today.
    """

    def __init__(self, checkpoint: Checkpoint, **options: Any) -> None:
        self.date = datetime.date.today()
        self._options = options
        self._checkpoint = checkpoint
        self._name = checkpoint.name
        self._source = checkpoint.source
        self._config_fields = checkpoint.fields
        self._lock = RLock()  # a call may change the library's settings

    def with_options(self, **options: Any) -> "Tokenizer":
        """Return a tokenizer of the same files and date, which is loaded with these options too."""
        tokenizer = Tokenizer(self._checkpoint, **self._options | options)
        tokenizer.date = self.date
        return tokenizer

    def saved_template(self) -> Any:
        """Return the chat template that loading would give, as its file holds it, or None if there is none."""
        return self._options.get("chat_template") or (self._source and self._source.chat_template())

    @property
    def takes_bytes(self) -> bool:
        return self._source is None

    @cached_property
    def exists(self) -> bool:
        return self._source is not None and any(self._source.find_all(VOCABULARIES))

    @property
    def has_template(self) -> bool:
        return self.exists and bool(self.loaded.chat_template)

    @property
    def template_text(self) -> str:
        """Return the text of all its chat templates, for a search in them. It is empty if there is none."""
        templates = self.loaded.chat_template if self.has_template else ""
        return "".join(templates.values()) if isinstance(templates, dict) else templates

    @cached_property
    def loaded(self) -> Any:
        """Load transformers' own object, or raise InputError if the model has no tokenizer."""
        if not (self._source and self.exists):
            raise InputError(f"{self._name} has no tokenizer.json; give token_ids in place of text")
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

        self._source.fetch_tokenizer()
        # The class is chosen by these fields alone. The rest of the config is ours to judge.
        fields = self._config_fields
        family = fields["model_type"]
        chosen_by = {name: fields[name] for name in ("tokenizer_class", "model_name") if name in fields}
        config_class = CONFIG_MAPPING[family] if family in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
        config = config_class(name_or_path=self._name, **chosen_by)
        try:
            return AutoTokenizer.from_pretrained(
                self._source.folder, config=config, trust_remote_code=False, **self._options
            )
        except Exception as error:  # the library raises plain Exception
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot read the tokenizer in {self._source.folder}: {reason}") from None

    def files(self) -> dict[str, bytes]:
        """Return the files that transformers saves for this tokenizer, by relative path. There may be none."""
        if not self.exists:
            return {}
        with self._lock, reporting("save the tokenizer"), tempfile.TemporaryDirectory() as folder:
            self.loaded.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            utf8 = text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode") from None
        if self.takes_bytes:
            return list(utf8)
        with self._lock:
            return self.loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _added_around(self) -> tuple[list[int], list[int]]:
        """Find the special tokens that the tokenizer puts before a text and after it."""
        if self.takes_bytes:
            return [], []
        with self._lock:
            probe = self.loaded("a", return_special_tokens_mask=True)
        tokens, is_added = probe["input_ids"], probe["special_tokens_mask"]
        if all(is_added):
            return tokens, []
        start = is_added.index(0)
        return tokens[:start], tokens[start + is_added.count(0) :]

    def encode_start(self, text: str) -> list[int]:
        """Tokenize the start of a sequence. It gets the tokenizer's BOS, unless it has one, and never an added EOS."""
        tokens = self._encode(text, add_special_tokens=False)
        before, _ = self._added_around()
        return tokens if tokens[: len(before)] == before else before + tokens

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenize text, without checking the context limit. A BOS or EOS that the text has is not added again."""
        if not add_special_tokens:
            return self._encode(text, add_special_tokens=False)
        tokens = self._encode(text, add_special_tokens=True)
        before, after = self._added_around()
        text_tokens = tokens[len(before) : len(tokens) - len(after)]
        if text_tokens[: len(before)] == before:
            before = []
        if text_tokens[-len(after) :] == after:
            after = []
        return before + text_tokens + after

    def require_near_context(self, text: str, context: int) -> None:
        """Refuse a text that is far longer than the context, at a cost that does not grow with the text.

        Tokenizing such a text whole can take minutes and all the memory.
        """
        too_long = InputError(f"{len(text)} characters exceed the context length of {context} tokens")
        if len(text) > context * MAX_CHARACTERS_PER_TOKEN:
            raise too_long
        if len(text) <= max(16 * context, _PIECE_CHARACTERS):
            return
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count += len(self._encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False))
            if count > 2 * context:  # the cuts between the pieces add a few tokens
                raise too_long

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str | None:
        """Decode tokens as transformers does, or return None if the model has no tokenizer, as a preset has none."""
        with self._lock:
            return self.loaded.decode(list(tokens), skip_special_tokens=skip_special_tokens) if self.exists else None

    @cached_property
    def detokenizer(self) -> Detokenizer:
        """Make the decoder for streams of new tokens, or raise InputError if the model takes no text."""
        return Detokenizer.for_bytes() if self.takes_bytes else Detokenizer.of(self.loaded)

    def apply_template(self, messages: list[Message], /, **options: Any) -> str:
        """Call transformers' `apply_chat_template` on `date`. `templates.render` prepares and checks a conversation."""
        choice = options.pop("chat_template", None)
        if not isinstance(choice, str | None):
            raise InputError(f"chat_template is {choice!r:.40}; give a template's text or name")
        if self.takes_bytes:
            raise InputError(f"{self._name} has no chat template and no tokenizer; give text or tokens")
        if not (self.loaded.chat_template or choice):
            raise InputError(
                f"{self._name} has no chat template; give one with --chat-template in `samesum train` or `serve`, "
                "with chat_template= in `chat`, or as chat_template.jinja in the model's folder"
            )
        try:
            with self._lock:
                template = self.loaded.get_chat_template(choice or None, options.get("tools"))
                dated = with_date(template, self.date)
                text = self.loaded.apply_chat_template(messages, chat_template=dated, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refuses it: {' '.join(str(error).split()):.200}") from None
        if not is_template_text(template):
            raise InputError(f"chat_template is {template!r:.80}, which is no template, nor the name or file of one")
        return text
