"""The tokens that follow a sampled answer: the end of its turn, further messages, and the start of the next answer.

The conversation so far is never rendered again, because that could change it: templates cut earlier thoughts and
rewrite tool calls, and a text has several tokenizations. The messages are rendered after a stand-in for the answer.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from samesum.core.errors import InputError, placed
from samesum.core.text.conversations import Conversation, Message
from samesum.core.text.templates import end_of_turn_token, render, render_unchecked
from samesum.core.text.token_lists import shared_length
from samesum.core.text.tokenizer import Tokenizer

_MARK = "Xq7answer7qX"  # no real text holds it, so it shows where the stand-in ends
_QUESTION = {"role": "user", "content": "Hello"}


def _stand_ins(messages: Sequence[Message], called_names: Sequence[str]) -> Iterator[Message]:
    """Yield answers that these messages could follow, the best first.

    Before tools' replies, a template may need the calls, and copy their names. Some take only one, and some none.
    """
    replies = list(takewhile(lambda message: message["role"] == "tool", messages))
    calls = []
    for index, reply in enumerate(replies):
        name = reply.get("name") or (called_names[index] if index < len(called_names) else "tool")
        function = {"name": name, "arguments": json.dumps({"x": _MARK})}
        id = reply.get("tool_call_id", f"call{index:05}")  # Mistral's templates take only nine characters
        calls.append({"id": id, "type": "function", "function": function})
    if calls:
        yield {"role": "assistant", "content": "", "tool_calls": calls}
        yield {"role": "assistant", "content": "", "tool_calls": calls[:1]}
    yield {"role": "assistant", "content": _MARK}


def _stand_in(following: Conversation, called_names: Sequence[str], tokenizer: Tokenizer) -> Message:
    """Return the first stand-in that the template shows, or else the plainest."""
    *with_calls, plain = _stand_ins(following.messages, called_names)
    for answer in with_calls:
        with suppress(InputError):
            if _MARK in render_unchecked(following.with_messages([_QUESTION, answer, *following.messages]), tokenizer):
                return answer
    return plain


def _tokens_from_mark(text: str, tokenizer: Tokenizer, context: int) -> list[int]:
    """Tokenize a rendering from the stand-in's last mark on. So what follows is not tokenized as a text's start."""
    _, mark, ending = text.rpartition(_MARK)
    if not mark:
        raise InputError("the chat template does not show the assistant's messages")
    tokenizer.require_near_context(ending, context)
    return tokenizer.encode(mark + ending, add_special_tokens=False)


def tokens_after_answer(
    following: Conversation,
    tokenizer: Tokenizer,
    *,
    last_token: int | None,
    called_names: Sequence[str],
    end_tokens: Collection[int],
    context: int,
) -> list[int]:
    """Return the tokens between an answer and the next one.

    Args:
        following: The messages after the answer, with the template's keywords.
        tokenizer: The model's.
        last_token: The answer's, if it has any. Unless it ends a turn, the template's end of a turn comes first.
        called_names: The tools that the answer called.
        end_tokens: Those at which the model stops.
        context: The model's length, far beyond which messages are refused.
    """
    answer = _stand_in(following, called_names, tokenizer)
    exchange = following.with_messages([_QUESTION, answer]).with_options(add_generation_prompt=False)
    whole = exchange.with_messages([*exchange.messages, *following.messages])
    with placed("with the prompt and the answer as messages 1 and 2"):
        whole_text = render(whole.with_options(add_generation_prompt=True), tokenizer)
        continued = _tokens_from_mark(whole_text, tokenizer, context)
        alone = _tokens_from_mark(render_unchecked(exchange, tokenizer), tokenizer, context)

    turn_ends = {*end_tokens, end_of_turn_token(tokenizer, following.options.get("chat_template"))} - {None}
    shared = shared_length(alone, continued)
    # gpt-oss ends the last answer with another token than an earlier one, so the first that differs may be the end.
    end = next((index for index, token in enumerate(alone[: shared + 1]) if token in turn_ends), None)
    if end is not None and (last_token in turn_ends or last_token == continued[end]):
        return continued[end + 1 :]
    if "tool_calls" in answer:
        start = shared if end is None else end
    else:
        start = shared_length(tokenizer.encode(_MARK, add_special_tokens=False), continued)
    # GLM has no end of a turn. It stops at the header of the next message.
    has_next_header = last_token in turn_ends and continued[start : start + 1] == [last_token]
    return continued[start + has_next_header :]
