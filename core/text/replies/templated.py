"""Splits a reply by transformers' response parser, for a tokenizer that has a `response_template`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from samesum.core.errors import InputError
from samesum.core.text.replies.calls import checked_call
from samesum.core.text.replies.reply import Reply

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TemplatedSplitter:
    """A `Splitter` over transformers' `ResponseParser`, which gets the text one character at a time.

    That parser raises for a call that it cannot read, and drops the events of the piece that it was reading. So small
    pieces lose nothing. The text of such a call, and all after it, becomes content.
    """

    def __init__(self, template: Any, reply: Reply, prompt: str, tools: Sequence[Any], *, with_calls: bool) -> None:
        try:
            from transformers.utils.chat_parsing import ResponseParser

            self._parser = ResponseParser(template, prefix=prompt, tools=list(tools))
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"transformers cannot parse by the tokenizer's response_template ({error!s:.100}); "
                "upgrade it, or name a format"
            ) from None
        self._reply = reply
        self._with_calls = with_calls
        self._unsorted = ""  # the text since the latest that went into the reply
        self._has_failed = False

    def reads(self, special_text: str) -> bool:
        return not self._has_failed

    def add(self, text: str) -> None:
        for character in text:
            self._unsorted += character
            if not self._has_failed:
                try:
                    self._take(self._parser.feed(character))
                except Exception:  # a template's transforms may raise anything
                    self._has_failed = True
        self._give_up_if_failed()

    def finish(self) -> None:
        if not self._has_failed:
            try:
                _, events = self._parser.finalize()
                self._take(events)
            except Exception:
                self._has_failed = True
        self._give_up_if_failed()

    def _give_up_if_failed(self) -> None:
        if self._has_failed:
            self._reply.content.add(self._unsorted)
            self._unsorted = ""

    def _take(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Put the parser's events into the reply."""
        reply = self._reply
        for event in events:
            field = event["field"]
            if field == "tool_calls":
                if event["type"] == "region_close":
                    self._take_calls(event["value"])
                continue
            part = reply.reasoning if field in _REASONING_FIELDS else reply.content
            if event["type"] == "region_chunk":
                part.add(event["text"])
                self._unsorted = ""
            else:
                part.add_marker()

    def _take_calls(self, value: Any) -> None:
        if self._with_calls:
            entries = value if isinstance(value, list) else [value]
            functions = [entry.get("function", entry) for entry in entries]
            self._reply.add_calls([checked_call(each["name"], each.get("arguments", {})) for each in functions])
        else:
            self._reply.content.add(self._unsorted)
        self._unsorted = ""
