"""Chooses a model's format, and gives its splitter the text of a generation with the special tokens in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from samesum.core.errors import InputError, require_choice
from samesum.core.text.conversations import Message
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.replies import harmony
from samesum.core.text.replies.calls import schemas_of
from samesum.core.text.replies.formats import (
    FORMATS,
    HARMONY,
    ONLY_THOUGHTS,
    PLAIN,
    RESPONSE_TEMPLATE,
    TAGGED_FORMATS,
    format_of_template,
)
from samesum.core.text.replies.reply import Delta, Reply, Splitter
from samesum.core.text.replies.tagged import TaggedSplitter
from samesum.core.text.replies.templated import TemplatedSplitter
from samesum.core.text.special_tokens import SpecialTokenPlacer
from samesum.core.text.tokenizer import Tokenizer


class _Traits(NamedTuple):
    """What a tokenizer says of its model's replies."""

    format: str | None
    has_thoughts: bool
    added_tokens: dict[int, str]


_TRAITS: WeakKeyDictionary[Tokenizer, _Traits] = WeakKeyDictionary()


def _traits_of(tokenizer: Tokenizer) -> _Traits:
    if not tokenizer.exists:
        return _Traits(None, False, {})
    if tokenizer not in _TRAITS:
        loaded = tokenizer.loaded
        template = tokenizer.template_text
        _TRAITS[tokenizer] = _Traits(
            format=RESPONSE_TEMPLATE if getattr(loaded, "response_template", None) else format_of_template(template),
            has_thoughts=ONLY_THOUGHTS.thoughts_start in template or ONLY_THOUGHTS.thoughts_end in template,
            added_tokens={token: entry.content for token, entry in loaded.added_tokens_decoder.items()},
        )
    return _TRAITS[tokenizer]


class ReplyParser:
    """Parses one generation, whole or in pieces, with the same result. Whatever the model wrote, it does not raise."""

    def __init__(self, splitter: Splitter, reply: Reply, prompt: Sequence[int], detokenizer: Detokenizer) -> None:
        self._splitter = splitter
        self._reply = reply
        self._placer = SpecialTokenPlacer(detokenizer, prompt)

    def add(self, token_ids: Sequence[int], text: str | None) -> Delta:
        """Take the next tokens and the next text of a generation, and return what they add to the reply.

        The text decides, so a stop text stays cut off. The tokens only tell where it lacks special tokens.
        """
        for segment in self._placer.add(token_ids, text or ""):
            if not segment.is_special or self._splitter.reads(segment.text):
                self._splitter.add(segment.text)
        return self._reply.take_delta()

    def finish(self) -> Delta:
        """Take the end of the generation, and return what was held back."""
        self._splitter.finish()
        self._reply.content.finish()
        self._reply.reasoning.finish()
        return self._reply.take_delta()

    def message(self) -> Message:
        """Return the assistant's message, with `content`, and `reasoning_content` and `tool_calls` if it has any."""
        return self._reply.message()


def _last_index(prompt: Sequence[int], tokens: set[int]) -> int:
    """Return where the last of these tokens is in a prompt, or 0 if it has none."""
    return next((index for index in reversed(range(len(prompt))) if prompt[index] in tokens), 0)


def reply_parser(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    *,
    tools: Sequence[Any] | None = None,
    format: str | None = None,
    with_calls: bool = True,
) -> ReplyParser:
    """Return a parser for what a model writes after this prompt.

    Args:
        tokenizer: The model's.
        prompt: Its tokens. A template may have begun the thoughts in it.
        tools: Those that the model was given. Their schemas give the types of arguments that have no quotes.
        format: One of `FORMATS`. By default it is found from the tokenizer.
        with_calls: Whether to look for tool calls.

    Raises:
        InputError: The format is unknown, or there are tools and the model's format is none of ours.
    """
    detokenizer = tokenizer.detokenizer
    traits = _traits_of(tokenizer)
    if format is not None:
        require_choice("the reply format", format, FORMATS)
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools is {tools!r:.40}; give a list")
    format = format or traits.format
    if tools and with_calls and not format:
        raise InputError(
            f"the chat template writes tool calls in no format that is known; name one of {', '.join(FORMATS)}"
        )
    reply = Reply()
    splitter: Splitter
    if format == RESPONSE_TEMPLATE:
        template = getattr(tokenizer.loaded, "response_template", None)
        if not template:
            raise InputError("the tokenizer has no response_template; name another format")
        splitter = TemplatedSplitter(template, reply, detokenizer.decode(prompt), tools or (), with_calls=with_calls)
    elif format == HARMONY:
        starts = {token for token, text in traits.added_tokens.items() if text == harmony.START}
        opening = detokenizer.decode(prompt[_last_index(prompt, starts) :]).rpartition(harmony.START)[2]
        splitter = harmony.HarmonySplitter(reply, opening, with_calls=with_calls)
    else:
        tagged = TAGGED_FORMATS[format] if format else ONLY_THOUGHTS if traits.has_thoughts else PLAIN
        # A turn's header has an added token. A tag before that is in an earlier message, and opens nothing.
        tags = (tagged.thoughts_start, tagged.thoughts_end)
        headers = {token for token, text in traits.added_tokens.items() if text.strip() and text not in tags}
        opening = detokenizer.decode(prompt[_last_index(prompt, headers) :])
        splitter = TaggedSplitter(tagged, reply, opening, schemas_of(tools or ()) if with_calls else None)
    return ReplyParser(splitter, reply, prompt, detokenizer)


def parse_reply(
    tokenizer: Tokenizer, prompt: Sequence[int], token_ids: Sequence[int], text: str | None, **options: Any
) -> Message:
    """Return the assistant's message for a whole generation. The options are those of `reply_parser`."""
    parser = reply_parser(tokenizer, prompt, **options)
    parser.add(token_ids, text)
    parser.finish()
    return parser.message()
