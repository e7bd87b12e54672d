"""Renders a conversation by a chat template, and refuses one of which the template would drop a part."""

import re
from collections.abc import Iterator
from contextlib import suppress

from samesum.core.errors import InputError, warn
from samesum.core.text.conversations import Conversation, Message, with_parsed_arguments, without_field
from samesum.core.text.tokenizer import Tokenizer

# A message's content that no real text holds, by which we find where a template puts the content.
PLACEHOLDER = "Xq7placeholder7qX"
_INSTRUCTING_ROLES = ("system", "developer")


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


def renders_as(conversation: Conversation, text: str, tokenizer: Tokenizer) -> bool:
    """Say whether a changed conversation still gives this text. A template that refuses the change does see it."""
    try:
        return render_unchecked(conversation, tokenizer) == text
    except InputError:
        return False


def _with_other_reply(message: Message) -> Message:
    return message | {"content": PLACEHOLDER} if message["role"] == "tool" else message


def _without_each_part(conversation: Conversation) -> Iterator[tuple[str, Conversation]]:
    """Yield the name of each part that a template may not know of, and the conversation without it."""
    messages = conversation.messages
    for name in ("tools", "documents"):
        if conversation.options.get(name):
            yield name, conversation.with_options(**{name: None})
    if any("tool_calls" in message for message in messages):
        without_calls = [without_field(message, "tool_calls") for message in messages]
        yield "tool calls", conversation.with_messages(without_calls)
    if any(message["role"] == "tool" for message in messages):
        yield "replies of tools", conversation.with_messages([_with_other_reply(message) for message in messages])


def _surely_shown(conversation: Conversation, tokenizer: Tokenizer) -> set[int]:
    """Find in one rendering the messages whose content the template copies, by a number at the end of each."""
    numbered = [
        message | {"content": f"{message['content']}{PLACEHOLDER}{index}X"}
        for index, message in enumerate(conversation.messages)
    ]
    try:
        text = render_unchecked(conversation.with_messages(numbered), tokenizer)
    except InputError:
        return set()
    return {int(index) for index in re.findall(rf"{PLACEHOLDER}(\d+)X", text)}


def _reads_content(conversation: Conversation, index: int, tokenizer: Tokenizer) -> bool:
    """Say whether another content in the message at `index` would give another text."""
    messages = list(conversation.messages)
    messages[index] = messages[index] | {"content": PLACEHOLDER}
    text = render_unchecked(conversation, tokenizer)
    return not renders_as(conversation.with_messages(messages), text, tokenizer)


def _is_shown(conversation: Conversation, index: int, tokenizer: Tokenizer) -> bool:
    """Say whether the template shows a message. Some, like Mistral's, show the system's only in an answer's prompt."""
    messages = conversation.messages
    if _reads_content(conversation, index, tokenizer):
        return True
    is_prompt = any(map(conversation.options.get, ("add_generation_prompt", "continue_final_message")))
    if is_prompt or messages[index]["role"] not in _INSTRUCTING_ROLES:
        return False
    asking = conversation.with_options(add_generation_prompt=True)
    answers = [later for later in range(index + 1, len(messages)) if messages[later]["role"] == "assistant"]
    return any(_reads_content(asking.with_messages(messages[:answer]), index, tokenizer) for answer in answers)


def _ignores_messages(conversation: Conversation, tokenizer: Tokenizer) -> bool:
    """Say whether the template makes its text from its keywords alone, so that not even a lone question shows."""
    with suppress(InputError):
        return not _reads_content(conversation.with_messages([{"role": "user", "content": "Hello"}]), 0, tokenizer)
    return False


def _require_contents(conversation: Conversation, tokenizer: Tokenizer) -> None:
    """Refuse a message whose content would vanish. Many templates show a tool call in place of the text beside it."""
    shown = _surely_shown(conversation, tokenizer)
    for index, message in enumerate(conversation.messages):
        is_exempt = "tool_calls" in message or not message["content"].strip()
        if index in shown or is_exempt or _is_shown(conversation, index, tokenizer):
            continue
        if not shown and _ignores_messages(conversation, tokenizer):
            warn("the chat template shows no message at all, so the messages have no effect")
            return
        raise InputError(
            f"the chat template does not show message {index + 1}, whose role is {message['role']!r:.40}; "
            "give it a role and a place that the template knows, or give a chat_template that shows it"
        )


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    """Render a conversation. Raise InputError if a message, the tools or their calls leave no trace in the text."""
    text = render_unchecked(conversation, tokenizer)
    for part, reduced in _without_each_part(conversation):
        if renders_as(reduced, text, tokenizer):
            raise InputError(f"the chat template shows no {part}; drop them, or give a chat_template that does")
    _require_contents(conversation, tokenizer)
    return text


def end_of_turn_token(tokenizer: Tokenizer, chat_template: str | None = None) -> int | None:
    """Return the special token with which the model's template, or this one, ends an answer, or else None."""
    if not (chat_template or tokenizer.has_template):
        return None
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
    try:
        ending = tokenizer.apply_template(exchange, chat_template=chat_template).partition(PLACEHOLDER)[2]
    except InputError:
        return None
    added = tokenizer.loaded.added_tokens_decoder
    tokens = tokenizer.encode(ending, add_special_tokens=False)
    return next((token for token in tokens if token in added and added[token].content.strip()), None)
