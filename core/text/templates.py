"""Renders a conversation by a chat template, and refuses one of which the template would drop a part."""

from collections.abc import Iterator
from contextlib import suppress

from samesum.core.errors import InputError
from samesum.core.text.conversations import Conversation, Message, with_parsed_arguments
from samesum.core.text.tokenizer import Tokenizer

# A message's content that no real text holds, by which we find where a template puts the content.
PLACEHOLDER = "Xq7placeholder7qX"


def render_unchecked(conversation: Conversation, tokenizer: Tokenizer) -> str:
    """Render a conversation, with the special tokens that its template writes."""
    parsed = [with_parsed_arguments(message) for message in conversation.messages]
    try:
        return tokenizer.apply_template(parsed, **conversation.options)
    except InputError:
        if parsed == conversation.messages:
            raise
    # DeepSeek's templates join a call's arguments to other text, so they take them only as text.
    return tokenizer.apply_template(conversation.messages, **conversation.options)


def _without_calls(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "tool_calls"}


def _with_other_reply(message: Message) -> Message:
    return message | {"content": PLACEHOLDER} if message["role"] == "tool" else message


def _without_each_part(conversation: Conversation) -> Iterator[tuple[str, Conversation]]:
    """Yield the name of each part that a template may not know of, and the conversation without it."""
    messages = conversation.messages
    for name in ("tools", "documents"):
        if conversation.options.get(name):
            yield name, conversation.with_options(**{name: None})
    if any("tool_calls" in message for message in messages):
        yield "tool calls", conversation.with_messages([_without_calls(message) for message in messages])
    if any(message["role"] == "tool" for message in messages):
        yield "replies of tools", conversation.with_messages([_with_other_reply(message) for message in messages])


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    """Render a conversation. Raise InputError if its tools, tool calls or their replies leave no trace in the text."""
    text = render_unchecked(conversation, tokenizer)
    for part, reduced in _without_each_part(conversation):
        reduced_text = None
        with suppress(InputError):  # a template that cannot do without the part does read it
            reduced_text = render_unchecked(reduced, tokenizer)
        if reduced_text == text:
            raise InputError(f"the chat template shows no {part}; drop them, or give a chat_template that does")
    return text


def end_of_turn_token(tokenizer: Tokenizer) -> int | None:
    """Return the special token with which the chat template ends an answer, or None if there is none."""
    if not tokenizer.has_template:
        return None
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
    try:
        ending = tokenizer.apply_template(exchange).partition(PLACEHOLDER)[2]
    except InputError:
        return None
    added = tokenizer.loaded.added_tokens_decoder
    tokens = tokenizer.encode(ending, add_special_tokens=False)
    return next((token for token in tokens if token in added and added[token].content.strip()), None)
