"""Text to tokens and back, by transformers' `AutoTokenizer`. Presets have no tokenizer: their tokens are bytes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from threading import RLock
from typing import Any

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.source import TOKENIZER_FILES, VOCABULARIES


def _from_bytes(tokens: list[int], *, skip_special_tokens: bool) -> str:
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


class Tokenizer:
    """Nothing is loaded until there is text. `options` go to `from_pretrained`."""

    def __init__(self, checkpoint: Checkpoint, **options: Any) -> None:
        self._options = options
        self._name, self._source, self._fields = checkpoint.name, checkpoint.source, checkpoint.fields
        self._lock = RLock()  # a call may change the library's settings

    @property
    def takes_bytes(self) -> bool:
        return self._source is None

    @cached_property
    def exists(self) -> bool:
        return self._source is not None and any(self._source.find_all(VOCABULARIES))

    @cached_property
    def loaded(self) -> Any:
        """transformers' own object."""
        if not (self._source and self.exists):
            raise InputError(f"{self._name} has no tokenizer.json; give token_ids in place of text")
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

        self._source.find_all(TOKENIZER_FILES)
        # The class is chosen by these fields alone. The rest of the config is ours to judge.
        family = self._fields["model_type"]
        chosen_by = {name: self._fields[name] for name in ("tokenizer_class", "model_name") if name in self._fields}
        kind = CONFIG_MAPPING[family] if family in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
        config = kind(name_or_path=self._name, **chosen_by)
        try:
            return AutoTokenizer.from_pretrained(
                self._source.folder, config=config, trust_remote_code=False, **self._options
            )
        except Exception as error:  # the library raises plain Exception
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot read the tokenizer in {self._source.folder}: {reason}") from None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            raw = text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode") from None
        if self.takes_bytes:
            return list(raw)
        with self._lock:
            return self.loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str | None:
        """None if there is no tokenizer."""
        with self._lock:
            return self.loaded.decode(list(tokens), skip_special_tokens=skip_special_tokens) if self.exists else None

    def bare_decode(self) -> Callable[..., str]:
        """For the ranks, which it spares the import of transformers."""
        if self.takes_bytes:
            return _from_bytes
        tokenizer = getattr(self.loaded, "backend_tokenizer", self.loaded)
        return lambda tokens, skip_special_tokens: tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """A conversation by the chat template, with its special tokens. `options` are `apply_chat_template`'s."""
        if self.takes_bytes or not (self.loaded.chat_template or options.get("chat_template")):
            raise InputError(f"{self._name} has no chat template")
        try:
            with self._lock:
                return self.loaded.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refuses it: {' '.join(str(error).split()):.200}") from None
