"""Finds the tokens of a conversation that are the assistant's, under any chat template.

Each answer is rendered after the prompt that the sampler would get for it. Most templates only ever append, so all of
a conversation's answers lie in one sequence. Where a template rewrites earlier turns, as those do that cut their
thoughts, an answer gets a sequence of its own.
"""

from collections.abc import Sequence
from functools import cached_property

from samesum.core.errors import InputError
from samesum.core.text.conversations import Conversation, Message, without_field
from samesum.core.text.row_messages import LEARNING_FLAGS
from samesum.core.text.templates import PLACEHOLDER, end_of_turn_token, render, render_unchecked, renders_as
from samesum.core.text.token_lists import shared_length
from samesum.core.text.tokenizer import Tokenizer

_OPEN_THOUGHTS, _CLOSE_THOUGHTS = "<think>", "</think>"
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MARK = "Xq7mark7qX"  # no real text holds it, so it shows where a part of an answer goes

FlaggedTokens = tuple[list[int], list[bool]]  # with True for each token that is learned


def _thoughts_in(content: str) -> str:
    return content.rpartition(_CLOSE_THOUGHTS)[0].strip().removeprefix(_OPEN_THOUGHTS).strip()


def _other_fields(message: Message) -> set[str]:
    """Name the fields of a message that have no meaning to us, though they may have one to a template."""
    known = {"role", "content", "id", "tool_calls", "tool_call_id"}
    if message["role"] == "tool":
        known.add("name")
    if message["role"] == "assistant":
        known.update(LEARNING_FLAGS)
        known.update(name for name in _THOUGHT_FIELDS if isinstance(message.get(name), str))
    else:  # only answers are learned, so a flag that skips another message is obeyed
        known.update(name for name in LEARNING_FLAGS if not message.get(name))
    return message.keys() - known


def _as_sampled(answer: Message, prompt: str) -> str:
    """Return an answer's content as the model would write it after this prompt, which may have opened its thoughts."""
    content = answer["content"]
    if not prompt.rstrip().endswith(_OPEN_THOUGHTS):
        return content
    if content.lstrip().startswith(_OPEN_THOUGHTS):
        after_tag = prompt.rpartition(_OPEN_THOUGHTS)[2]
        return content.lstrip().removeprefix(_OPEN_THOUGHTS).removeprefix(after_tag)
    thoughts = next((answer[name] for name in _THOUGHT_FIELDS if answer.get(name)), None)
    return f"{thoughts}\n{_CLOSE_THOUGHTS}\n\n{content}" if thoughts else content


class _Turn:
    """One of the assistant's messages, with those before it."""

    def __init__(self, conversation: Conversation, index: int, tokenizer: Tokenizer) -> None:
        self._history = conversation.with_messages(conversation.messages[:index])
        self._answer = conversation.messages[index]
        self._tokenizer = tokenizer

    def _render_with(self, answer: Message) -> str:
        return render_unchecked(self._history.with_messages([*self._history.messages, answer]), self._tokenizer)

    def _before_content(self) -> str:
        """Render up to the place where the template puts a plain answer."""
        before, placeholder, _ = self._render_with({"role": "assistant", "content": PLACEHOLDER}).partition(PLACEHOLDER)
        if not placeholder:
            raise InputError("the chat template does not show the assistant's messages")
        return before

    def prompt(self) -> str:
        """Render the prompt that the sampler would get."""
        if not self._history.messages:  # transformers renders no empty conversation
            return self._before_content()
        return render_unchecked(self._history.with_options(add_generation_prompt=True), self._tokenizer)

    def answer(self, prompt: str, **changes: str) -> str:
        """Render what the model should write after the prompt, through the end of its turn.

        `changes` replace fields of the answer.
        """
        answer = self._answer | changes
        whole = self._render_with(answer)
        if whole.startswith(prompt) and _thoughts_in(answer["content"]) in whole[len(prompt) :]:
            return whole[len(prompt) :]
        return self._answer_as_written(answer, prompt)

    def answer_start(self, prompt: str, length: int) -> str:
        """Render the answer as far as the first `length` characters of its content."""
        content = self._answer["content"]
        start, mark, _ = self.answer(prompt, content=content[:length] + _MARK + content[length:]).partition(_MARK)
        if not mark:
            raise InputError("the chat template cannot continue the prompt's last message; move it to the completion")
        return start

    def loses_text_beside_call(self, prompt: str) -> bool:
        """Say whether the answer has both text and tool calls, and the template leaves out the text."""
        content = self._answer["content"]
        if "tool_calls" not in self._answer or not content.strip():
            return False
        return _MARK not in self.answer(prompt, content=content + _MARK)

    def _lost_thoughts(self, prompt: str) -> str | None:
        """Name a field of the answer with thoughts that the rendered answer lacks, if there is one."""
        fields = {name: text.strip() for name in _THOUGHT_FIELDS if isinstance(text := self._answer.get(name), str)}
        for name, thoughts in fields.items():
            if thoughts in _thoughts_in(self._answer["content"]):
                continue
            copies = {other: _MARK for other in fields if fields[other] == thoughts}  # servers write them twice
            if _MARK not in self.answer(prompt, **copies):
                return name
        return None

    def require_place_for_thoughts(self, prompt: str, answer_text: str) -> None:
        """Refuse an answer whose thoughts would vanish, or would follow a prompt that has ended the thoughts."""
        lost_field = self._lost_thoughts(prompt)
        writes_thoughts = _CLOSE_THOUGHTS in answer_text or answer_text.lstrip().startswith(_OPEN_THOUGHTS)
        number = len(self._history.messages) + 1
        if prompt.rstrip().endswith(_CLOSE_THOUGHTS) and (lost_field or writes_thoughts):
            raise InputError(
                f"message {number} has thoughts, but its prompt turns thinking off; drop the thoughts, "
                'or turn thinking on in chat_template_kwargs, as with "enable_thinking": true'
            )
        if lost_field:
            raise InputError(
                f'the chat template does not show the "{lost_field}" of message {number}; drop the field, '
                f"or move its text to the start of the content, between {_OPEN_THOUGHTS} and {_CLOSE_THOUGHTS}"
            )

    def _answer_as_written(self, answer: Message, prompt: str) -> str:
        """Render an answer under a template that writes a finished turn in another way than it asks for one.

        The content stays as the data has it. The template gives only the tool calls and the end of the turn.
        """
        before = self._before_content()
        header = before.rstrip()
        without_thoughts = {name: value for name, value in answer.items() if name not in _THOUGHT_FIELDS}
        whole = self._render_with(without_thoughts | {"content": PLACEHOLDER})
        if not whole.startswith(header):
            raise InputError("the chat template does not start a tool call as it starts an answer; give text")
        turn = whole.removeprefix(header)
        if prompt.startswith(before) or prompt[-1:].isspace():  # the prompt has the space that follows the header
            turn = turn.lstrip()
        if PLACEHOLDER not in turn:  # the template shows the tool calls in place of the content
            turn = PLACEHOLDER + turn
        return turn.replace(PLACEHOLDER, _as_sampled(answer, prompt))


class ChatReader:
    """Tokenizes conversations for a model with this context length, and flags the answers in them.

    It notes what the template left out of all of them, so that the caller can warn once.
    """

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self.unused_fields: set[str] = set()  # of messages
        self.lost_text_beside_call = False

    @cached_property
    def _end_token(self) -> int | None:
        return end_of_turn_token(self._tokenizer)

    def _encode(self, text: str) -> list[int]:
        self._tokenizer.require_near_context(text, self._context)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _without_next_header(self, tokens: list[int], start: int, prompt: str) -> list[int]:
        """Cut what follows the answer `tokens[start:]` under a template that always asks for another answer."""
        ends = [index + 1 for index in range(start, len(tokens)) if tokens[index] == self._end_token]
        if not ends:
            return tokens
        trailing_text = self._tokenizer.detokenizer.decode(tokens[ends[-1] :])
        return tokens[: ends[-1]] if trailing_text.strip() and prompt.endswith(trailing_text) else tokens

    def _end_in(self, later: list[int], tokens: list[int], start: int) -> int | None:
        """Find where the answer `tokens[start:]` ends in a later sequence, if that has the same prompt and answer."""
        shared = shared_length(tokens, later)
        # Some templates close a whole conversation with more than they close a turn with.
        shares_turn = self._end_token in tokens[start:shared] and self._end_token not in tokens[shared:]
        return shared if shared == len(tokens) or shares_turn else None

    def _note_unused_fields(self, conversation: Conversation, text: str) -> None:
        """Note the fields of messages without which the conversation still renders as `text`."""
        messages = conversation.messages
        for name in set().union(*map(_other_fields, messages)) - self.unused_fields:
            reduced = [without_field(each, name) if name in _other_fields(each) else each for each in messages]
            if renders_as(conversation.with_messages(reduced), text, self._tokenizer):
                self.unused_fields.add(name)

    def flag_answers(
        self, conversation: Conversation, indices: Sequence[int], prefilled: int = 0
    ) -> list[FlaggedTokens]:
        """Return sequences in which each of the messages at `indices` is learned once.

        The first `prefilled` characters of the last message belong to the prompt, and are not learned.
        """
        conversation = conversation.with_options(add_generation_prompt=False, continue_final_message=False)
        whole_text = render(conversation, self._tokenizer)
        whole_tokens = self._encode(whole_text)
        self._note_unused_fields(conversation, whole_text)
        sequences = [(whole_tokens, [False] * len(whole_tokens))]
        for index in reversed(indices):
            turn = _Turn(conversation, index, self._tokenizer)
            prompt = turn.prompt()
            answer_text = turn.answer(prompt)
            turn.require_place_for_thoughts(prompt, answer_text)
            self.lost_text_beside_call |= turn.loses_text_beside_call(prompt)
            is_prefilled = prefilled > 0 and index == len(conversation.messages) - 1
            prefill = turn.answer_start(prompt, prefilled) if is_prefilled else ""
            text = prompt + answer_text
            tokens = whole_tokens if text == whole_text else self._encode(text)
            if len(tokens) > self._context:  # now, because each further turn would tokenize most of it again
                raise InputError(f"{len(tokens)} tokens exceed the context length of {self._context}")
            # As in TRL, a token that spans the prompt's end and the answer's start is learned.
            start = shared_length(self._encode(prompt + prefill), tokens)
            if start == len(tokens):
                raise InputError(f"the chat template shows nothing of message {index + 1}")
            tokens = self._without_next_header(tokens, start, prompt)
            for later_tokens, flags in sequences:
                if end := self._end_in(later_tokens, tokens, start):
                    flags[start:end] = [True] * (end - start)
                    break
            else:
                sequences.append((tokens, [False] * start + [True] * (len(tokens) - start)))
        return [(tokens, flags) for tokens, flags in reversed(sequences) if any(flags)]
