"""`/v1/chat/completions`: a conversation, and its answers with their reasoning and tool calls."""

import json
from collections import Counter
from typing import NamedTuple

from samesum.core.digests import digest
from samesum.core.settings.sampling_params import GRAMMARS
from samesum.core.text.prompts import Prompt
from samesum.core.text.replies import ReplyParser, reply_parser
from samesum.pieces import Piece
from samesum.server.protocol.calls import MAX_TOKENS, Call, Json
from samesum.server.protocol.conversations import read_conversation
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.logprobs import chat_logprobs
from samesum.server.protocol.sampling import read_settings
from samesum.server.protocol.texts import read_text_options
from samesum.server.protocol.tool_choice import AUTO, NAMED, FunctionCall, ToolChoice

CALL_ID_CHARACTERS = 9  # Mistral's templates take no other ids


class _Parts(NamedTuple):
    """What a piece adds to an answer."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[FunctionCall, ...] = ()


class ChatCall(Call):
    """A request for the next message of a conversation."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _read_logprobs(self, fields: Fields) -> None:
        top_count = self.read_top_count(fields, "top_logprobs")
        if fields.take("logprobs", bool):
            self.top_count = top_count or 0
        elif top_count:
            raise fields.error("top_logprobs", "has no effect unless logprobs is true; add that")
        self.read_prompt_logprobs(fields)

    def read(self, fields: Fields) -> None:
        max_tokens = fields.count("max_tokens", least=1, most=MAX_TOKENS)
        max_tokens = fields.count("max_completion_tokens", least=1, most=MAX_TOKENS, default=max_tokens)
        self._read_logprobs(fields)
        self._includes_reasoning = fields.take("include_reasoning", bool, default=True)
        self.text_options = read_text_options(self.served, fields)
        settings = read_settings(fields)
        chat = read_conversation(self.served, fields)
        self._tool_choice = ToolChoice(fields, chat.tools)
        fields.finish()

        has_grammar = any(name in settings for name in GRAMMARS)
        if self._tool_choice.is_forced:
            if has_grammar:
                raise fields.error("tool_choice", "already constrains the text; drop the other constraint")
            settings["json_schema"] = self._tool_choice.schema()
        max_tokens = max_tokens or self.default_max_tokens(chat.tokens)
        self.make_requests([Prompt("messages", chat.tokens)], settings, max_tokens=max_tokens)

        # A grammar holds from the first token, so its text has no reasoning and no calls in the model's own format.
        self._parsers: list[ReplyParser] = []
        if not (has_grammar or self._tool_choice.is_forced):
            self._parsers = [self._new_parser(chat.tools) for _ in range(self.n)]
        self._begun: set[int] = set()
        self._call_counts: Counter[int] = Counter()  # by choice

    def _new_parser(self, tools: list[Json]) -> ReplyParser:
        return reply_parser(
            self.served.model.tokenizer,
            self.prompts[0],
            tools=tools or None,
            format=self.served.reply_format,
            with_calls=self._tool_choice.mode == AUTO,
        )

    def _parts(self, piece: Piece) -> _Parts:
        """Split a piece into content, reasoning and the calls that it completes."""
        if self._tool_choice.is_forced:
            text = piece.generation.text or "" if piece.generation else ""
            calls = self._tool_choice.forced_calls(text) if text else []
            return _Parts(calls=tuple(calls)) if calls else _Parts(content=text)
        text = self.text(piece)
        if not self._parsers:
            return _Parts(content=text)
        parser = self._parsers[piece.index]
        # The parser puts the special tokens of its format back, unless the text has them already.
        token_ids = piece.token_ids if self.text_options.skip_special_tokens else []
        deltas = [parser.add(token_ids, text), *([parser.finish()] if piece.generation else [])]
        calls = [
            FunctionCall(call.name, json.dumps(call.arguments, ensure_ascii=False), call.id)
            for delta in deltas
            for call in delta.tool_calls
        ]
        return _Parts(
            content="".join(delta.content for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            calls=tuple(calls),
        )

    def _tool_calls(self, choice_index: int, calls: tuple[FunctionCall, ...]) -> list[Json]:
        """Number a choice's new calls, and give them ids.

        An id is not random, because some templates show it in the next turn's prompt, whose answer must repeat too.
        """
        entries = []
        for call in calls:
            index = self._call_counts[choice_index]
            if index and not self._tool_choice.allows_several:
                break
            self._call_counts[choice_index] += 1
            call_id = call.id or digest((self.prompts[0], choice_index, index, *call))[:CALL_ID_CHARACTERS]
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": call_id, "type": "function", "function": function}
            entries.append(entry | {"index": index} if self.streams else entry)
        return entries

    def _message(self, piece: Piece) -> Json:
        """Return a chunk's `delta`, or a whole answer's `message`."""
        parts = self._parts(piece)
        message: Json = {}
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            message["role"] = "assistant"
        if parts.reasoning and self._includes_reasoning:
            message["reasoning"] = parts.reasoning
        if parts.calls and (tool_calls := self._tool_calls(piece.index, parts.calls)):
            message["tool_calls"] = tool_calls
        is_absent = not parts.content and (parts.calls or parts.reasoning)
        message["content"] = None if is_absent else parts.content
        return message

    def choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.index, "logprobs": None}
        choice["delta" if self.streams else "message"] = self._message(piece)
        choice |= self.ending(piece)
        if choice["finish_reason"] == "stop" and self._call_counts[piece.index] and self._tool_choice.mode != NAMED:
            choice["finish_reason"] = "tool_calls"
        if self.top_count is not None:
            bytes_of = self.served.token_bytes
            choice["logprobs"] = chat_logprobs(piece, count=self.top_count, text_of=self.text_of, bytes_of=bytes_of)
        if self.returns_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice
