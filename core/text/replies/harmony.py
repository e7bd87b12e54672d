"""Splits a reply in gpt-oss's format, harmony: a row of messages, each with a header that says what it is."""

import re

from samesum.core.text.replies.calls import checked_call, try_reading
from samesum.core.text.replies.reply import Reply, TextPart, scan

START = "<|start|>"
_BODY_START = "<|message|>"
_BODY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_MARKERS = {START, "<|channel|>", "<|constrain|>", _BODY_START, *_BODY_ENDS}
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class HarmonySplitter:
    """A `Splitter` for harmony. A message with a recipient is a call, `analysis` is reasoning, and the rest content.

    `opening` is the prompt from its last `<|start|>` on.
    """

    def __init__(self, reply: Reply, opening: str, *, with_calls: bool) -> None:
        self._reply = reply
        self._with_calls = with_calls
        self._unread = ""
        self._header, body_start, body = opening.partition(_BODY_START)
        if any(end in body for end in _BODY_ENDS):
            self._header = body_start = ""
        self._prompt_header = self._header
        self._is_in_body = bool(body_start)
        self._call_text = ""

    def reads(self, special_text: str) -> bool:
        return special_text in _MARKERS

    def add(self, text: str) -> None:
        self._unread += text
        while self._read_on(is_complete=False):
            pass

    def finish(self) -> None:
        while self._read_on(is_complete=True):
            pass
        if self._is_in_body:
            self._end_call()
            return
        text = self._header.removeprefix(self._prompt_header)
        for end in _BODY_ENDS:
            text = text.removesuffix(end)
        if "<|" not in text and not _RECIPIENT.search(text):  # an answer with no header, as a grammar forces one
            self._reply.content.add(text)

    def _recipient(self) -> str | None:
        match = _RECIPIENT.search(self._header) if self._with_calls else None
        return match[1].removeprefix("functions.") if match else None

    def _text_part(self) -> TextPart:
        return self._reply.reasoning if _ANALYSIS.search(self._header) else self._reply.content

    def _read_on(self, *, is_complete: bool) -> bool:
        """Read to the end of the header or of the body, and say whether that was reached."""
        markers = _BODY_ENDS if self._is_in_body else (_BODY_START,)
        text, marker, self._unread = scan(self._unread, markers, is_complete=is_complete)
        if not self._is_in_body:
            self._header += text
        elif self._recipient():
            self._call_text += text
        else:
            self._text_part().add(text)
        if not marker:
            return False
        if self._is_in_body:
            self._end_call()
            self._text_part().add_marker()
            self._header = self._prompt_header = ""
        self._is_in_body = not self._is_in_body
        return True

    def _end_call(self) -> None:
        """End a message, if it has a recipient. Arguments that are no JSON object become content."""
        if name := self._recipient():
            if calls := try_reading(lambda text, _: [checked_call(name, text)], self._call_text, {}):
                self._reply.add_calls(calls)
            else:
                self._reply.content.add(self._call_text)
        self._call_text = ""
