"""Splits a reply in a `TaggedFormat`."""

from enum import Enum, auto

from samesum.core.text.replies.calls import Schemas, try_reading
from samesum.core.text.replies.formats import TaggedFormat
from samesum.core.text.replies.reply import Reply, scan


class _Place(Enum):
    START = auto()  # only whitespace so far. Thoughts can begin nowhere else
    THOUGHTS = auto()
    CONTENT = auto()
    CALL = auto()


class TaggedSplitter:
    """A `Splitter` for thoughts between tags and marked tool calls. A call that cannot be read stays in the content.

    `opening` is the end of the prompt, which may have begun the thoughts. With no `schemas`, no call is looked for.
    """

    def __init__(self, format: TaggedFormat, reply: Reply, opening: str, schemas: Schemas | None) -> None:
        self._format = format
        self._reply = reply
        self._schemas = schemas if format.read_calls else None
        self._markers = format.markers
        self._unread = ""
        self._call_start = ""  # the marker of the call that is open
        self._call_text = ""
        is_thinking = opening.rfind(format.thoughts_start) > opening.rfind(format.thoughts_end)
        self._place = _Place.THOUGHTS if is_thinking else _Place.START

    def reads(self, special_text: str) -> bool:
        if self._schemas is None:
            return special_text in (self._format.thoughts_start, self._format.thoughts_end)
        return special_text in self._markers

    def add(self, text: str) -> None:
        self._unread += text
        while self._read_on(is_complete=False):
            pass

    def finish(self) -> None:
        while self._read_on(is_complete=True):
            pass
        if self._place is _Place.CALL:  # a stop text, or the end of the turn, may stand for the call's end
            self._end_call("")

    def _read_on(self, *, is_complete: bool) -> bool:
        """Read as far as the next change of place, and say whether there was one."""
        if self._place is _Place.START:
            return self._leave_start(is_complete=is_complete)
        format = self._format
        call_start = "" if self._schemas is None else format.call_start
        awaited = {_Place.THOUGHTS: format.thoughts_end, _Place.CONTENT: call_start, _Place.CALL: format.call_end}
        marker = awaited[self._place]
        text, marker, self._unread = scan(self._unread, [marker] if marker else [], is_complete=is_complete)
        if self._place is _Place.THOUGHTS:
            self._reply.reasoning.add(text)
            if marker:
                self._move_past_tag(_Place.CONTENT)
        elif self._place is _Place.CONTENT:
            self._reply.content.add(text)
            if marker:
                self._call_start = marker
                self._place = _Place.CALL
        else:
            self._call_text += text
            if marker:
                self._end_call(marker)
        return bool(marker)

    def _move_past_tag(self, place: _Place) -> None:
        self._reply.reasoning.add_marker()
        self._reply.content.add_marker()
        self._place = place

    def _leave_start(self, *, is_complete: bool) -> bool:
        """Decide what the reply starts with, and say whether that is known yet."""
        text = self._unread.lstrip()
        tag = self._format.thoughts_start
        if tag and text.startswith(tag):
            self._unread = text.removeprefix(tag)
            self._move_past_tag(_Place.THOUGHTS)
        elif tag.startswith(text) and not is_complete:
            return False
        elif self._format.has_bare_calls and self._schemas is not None and text.startswith("{"):
            self._place = _Place.CALL
        else:
            self._place = _Place.CONTENT
        return True

    def _end_call(self, end_marker: str) -> None:
        format = self._format
        assert format.read_calls and self._schemas is not None
        is_cut = format.needs_call_end and not end_marker
        if not is_cut and (calls := try_reading(format.read_calls, self._call_text, self._schemas)):
            self._reply.add_calls(calls)
        else:
            self._reply.content.add(self._call_start + self._call_text + end_marker)
        self._call_text = ""
        self._place = _Place.CONTENT
