"""The parts of a reply, as a splitter finds them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from samesum.core.text.conversations import Message
from samesum.core.text.stops import cut_marker_start


class ToolCall(NamedTuple):
    """One call of a tool. It has an `id` only if the model wrote one."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None

    def as_field(self) -> dict[str, Any]:
        """Return it as an entry of a message's `tool_calls`, in the form that chat templates take."""
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else {"id": self.id, **call}


@dataclass(frozen=True)
class Delta:
    """What a reply has gained. A tool call comes whole, once it has ended."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class TextPart:
    """The content or the reasoning. Whitespace next to a marker is layout, and is dropped.

    Where markers interrupt the text, a line break takes their place.
    """

    def __init__(self) -> None:
        self.text = ""
        self._taken = 0  # characters
        self._spaces = ""  # that end the text so far, and wait for what follows
        self._is_after_marker = False

    def add(self, text: str) -> None:
        """Append text."""
        if self._is_after_marker:
            text = text.lstrip()
            if not text:
                return
            self._spaces = "\n" if self.text else ""
            self._is_after_marker = False
        text = self._spaces + text
        visible = text.rstrip()
        self.text += visible
        self._spaces = text[len(visible) :]

    def add_marker(self) -> None:
        """Note that a marker follows the text so far."""
        self._spaces = ""
        self._is_after_marker = True

    def finish(self) -> None:
        """Keep the whitespace at the end, which no marker follows."""
        self.text += self._spaces
        self._spaces = ""

    def take(self) -> str:
        """Return the text that was not taken before."""
        new_text = self.text[self._taken :]
        self._taken = len(self.text)
        return new_text


class Reply:
    """Gathers the parts of one reply."""

    def __init__(self) -> None:
        self.content = TextPart()
        self.reasoning = TextPart()
        self.tool_calls: list[ToolCall] = []
        self._taken_calls = 0

    def add_calls(self, calls: list[ToolCall]) -> None:
        """Append calls, which interrupt the content."""
        self.content.add_marker()
        self.tool_calls += calls

    def take_delta(self) -> Delta:
        """Return what was added since the last delta."""
        calls = self.tool_calls[self._taken_calls :]
        self._taken_calls = len(self.tool_calls)
        return Delta(self.content.take(), self.reasoning.take(), calls)

    def message(self) -> Message:
        """Return the assistant's message. It has `reasoning_content` and `tool_calls` only if there are any."""
        message: Message = {"role": "assistant", "content": self.content.text}
        if self.reasoning.text:
            message["reasoning_content"] = self.reasoning.text
        if self.tool_calls:
            message["tool_calls"] = [call.as_field() for call in self.tool_calls]
        return message


class Splitter(Protocol):
    """Sorts a model's text into a `Reply`. How the text is cut into pieces must not change the result."""

    def reads(self, special_text: str) -> bool:
        """Say whether it wants to get the text of this special token."""

    def add(self, text: str) -> None:
        """Take the next piece of text."""

    def finish(self) -> None:
        """Take the end of the text."""


class Scan(NamedTuple):
    """A text, cut at its first marker."""

    before: str
    marker: str  # empty if there is none. Then `after` is the end of the text that may still become one
    after: str


def scan(text: str, markers: Collection[str], *, is_complete: bool) -> Scan:
    """Cut a text at the first of these markers. Unless it `is_complete`, more text may follow."""
    places = [(text.index(marker), marker) for marker in markers if marker in text]
    if places:
        start, marker = min(places)
        return Scan(text[:start], marker, text[start + len(marker) :])
    cut_starts = [] if is_complete else [cut_marker_start(text, marker) for marker in markers]
    start = min(cut_starts, default=len(text))
    return Scan(text[:start], "", text[start:])
