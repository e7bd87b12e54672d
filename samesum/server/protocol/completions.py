"""`/v1/completions`: prompts as text or tokens, and their continuations."""

from typing import Any

from samesum.core.text.prompts import Prompt
from samesum.core.text.token_lists import as_tokens
from samesum.pieces import Piece
from samesum.server.protocol.calls import MAX_TOKENS, Call, Json
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.logprobs import Top, completion_logprobs
from samesum.server.protocol.sampling import read_settings
from samesum.server.protocol.served import ServedModel
from samesum.server.protocol.texts import TextOffsets, read_text_options

DEFAULT_MAX_TOKENS = 16


def encoded(served: ServedModel, text: str, *, add_special_tokens: bool) -> list[int]:
    """Tokenize a client's text, and refuse at little cost one that is far longer than the context."""
    tokenizer = served.model.tokenizer
    tokenizer.require_near_context(text, served.model.checkpoint.spec.context)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


class CompletionCall(Call):
    """A request for completions. Its choices are the n samples of the first prompt, then those of the next."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, served: ServedModel, body: Any, *, seed: int | None = None) -> None:
        # Unlike any other field, a `max_tokens` of null is not an absent one: it asks for all the room there is.
        self._is_unlimited = isinstance(body, dict) and body.get("max_tokens", 0) is None
        self._begun: set[int] = set()
        self._text_offsets: dict[int, TextOffsets] = {}  # by choice
        super().__init__(served, body, seed=seed)

    def read(self, fields: Fields) -> None:
        prompt = fields.require("prompt", str, list)
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        self._raw_prompts = [prompt] if is_single else prompt
        add_special_tokens = fields.take("add_special_tokens", bool, default=True)
        self._echoes = fields.take("echo", bool, default=False)
        default_max_tokens = None if self._is_unlimited else DEFAULT_MAX_TOKENS
        least_tokens = 0 if self._echoes else 1
        max_tokens = fields.count("max_tokens", least=least_tokens, most=MAX_TOKENS, default=default_max_tokens)
        self.top_count = self.read_top_count(fields, "logprobs")
        self.read_prompt_logprobs(fields)
        self.text_options = read_text_options(self.served, fields)
        settings = read_settings(fields)
        fields.finish()

        self.require_few_choices(len(self._raw_prompts), settings["n"])
        prompts = []
        longest_prompt: list[int] = []
        for index, raw_prompt in enumerate(self._raw_prompts):
            where = "prompt" if is_single else f"prompt[{index}]"
            if isinstance(raw_prompt, str):
                raw_prompt = encoded(self.served, raw_prompt, add_special_tokens=add_special_tokens)
            tokens = as_tokens(f"{where}, if it is no text,", raw_prompt)
            prompts.append(Prompt(where, tokens))
            longest_prompt = max(longest_prompt, tokens, key=len)
        if max_tokens is None:
            max_tokens = self.default_max_tokens(longest_prompt)
        # As in vLLM, a prompt that comes back as `prompt_token_ids` is not also echoed.
        self._echoes = self._echoes and not (self.returns_token_ids and self.served.model.tokenizer.exists)
        echoed_top_count = self.top_count if self._echoes else None
        self.make_requests(prompts, settings, max_tokens=max_tokens, echoed_top_count=echoed_top_count)

    def about_prompt(self) -> Json:
        return {}  # there may be several, so each choice has its own

    def _prompt_text(self, prompt_index: int) -> str:
        raw_prompt = self._raw_prompts[prompt_index]
        if isinstance(raw_prompt, str):
            return raw_prompt
        return self.served.model.tokenizer.decode(raw_prompt, skip_special_tokens=False) or ""

    def _offsets(self, piece: Piece, *, with_prompt: bool) -> list[int]:
        """Return where the tokens of a piece start in its choice's text. With no tokenizer that text is empty."""
        prompt_index = piece.index // self.n
        prompt = self.prompts[prompt_index]
        if not self.served.model.tokenizer.exists:
            return [0] * (len(prompt) * with_prompt + len(piece.token_ids))
        echo = self._prompt_text(prompt_index) if with_prompt else ""
        offsets = TextOffsets(self.served).in_echo(prompt, echo) if with_prompt else []
        if piece.index not in self._text_offsets:
            self._text_offsets[piece.index] = TextOffsets(self.served, prompt, start=len(echo))
        finder = self._text_offsets[piece.index]
        shows_special_tokens = not self.text_options.skip_special_tokens
        return offsets + [finder.add(token, shows_special_token=shows_special_tokens) for token in piece.token_ids]

    def _logprobs(self, piece: Piece, *, count: int, with_prompt: bool) -> Json:
        """Return the logprobs of a choice's next piece."""
        tokens = list(piece.token_ids)
        tops: list[Top | None] = list(piece.top_logprobs or ())
        if with_prompt:
            prompt_index = piece.index // self.n
            tokens = [*self.prompts[prompt_index], *tokens]
            tops = [None, *self.scores[prompt_index].top, *tops]
        offsets = self._offsets(piece, with_prompt=with_prompt)
        return completion_logprobs(tokens, tops, count=count, text_of=self.text_of, offsets=offsets)

    def choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.index, "text": self.text(piece), "logprobs": None} | self.ending(piece)
        is_first = piece.index not in self._begun
        if is_first:
            self._begun.add(piece.index)
            prompt_index = piece.index // self.n
            choice["prompt_logprobs"] = self.prompt_logprobs(prompt_index)
            choice["prompt_token_ids"] = self.prompts[prompt_index] if self.returns_token_ids else None
            if self._echoes:
                choice["text"] = self._prompt_text(prompt_index) + choice["text"]
        if self.top_count is not None:
            choice["logprobs"] = self._logprobs(piece, count=self.top_count, with_prompt=is_first and self._echoes)
        if self.returns_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice
