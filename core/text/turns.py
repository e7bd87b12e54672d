"""Finds the tokens of a conversation that are the assistant's, under any chat template.

Each answer is rendered after the prompt that the sampler would get for it. Most templates only ever append, so all of
a conversation's answers lie in one sequence. Where a template rewrites earlier turns, as those do that cut their
thoughts, an answer gets a sequence of its own.
"""

from collections.abc import Sequence

from samesum.core.errors import InputError
from samesum.core.text.conversations import Conversation, Message
from samesum.core.text.templates import PLACEHOLDER, end_of_turn_token, render, render_unchecked
from samesum.core.text.token_lists import shared_length
from samesum.core.text.tokenizer import Tokenizer

_OPEN_THOUGHTS, _CLOSE_THOUGHTS = "<think>", "</think>"
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")

FlaggedTokens = tuple[list[int], list[bool]]  # with True for each token that is learned


def _thoughts_in(content: str) -> str:
    return content.rpartition(_CLOSE_THOUGHTS)[0].strip().removeprefix(_OPEN_THOUGHTS).strip()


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

    def answer(self, prompt: str) -> str:
        """Render what the model should write after the prompt, through the end of its turn."""
        whole = self._render_with(self._answer)
        if whole.startswith(prompt) and _thoughts_in(self._answer["content"]) in whole[len(prompt) :]:
            return whole[len(prompt) :]
        # The template writes a finished turn in another way than it asks for one. So we keep the content as it is,
        # and take from the template only what follows that.
        before = self._before_content()
        header = before.rstrip()
        content = _as_sampled(self._answer, prompt)
        _, placeholder, ending = self._render_with(self._answer | {"content": PLACEHOLDER}).partition(PLACEHOLDER)
        if not placeholder:  # it shows a turn's tool calls in place of the content
            if not whole.startswith(header):
                raise InputError("the chat template does not start a tool call as it starts an answer; give text")
            ending = whole[len(header) :].lstrip()
        has_gap = prompt[-1:].isspace() or prompt.endswith(_OPEN_THOUGHTS)
        gap = "" if has_gap else before[len(header) :]
        return gap + content + ending


def _end_in(later: list[int], tokens: list[int], start: int, tokenizer: Tokenizer) -> int | None:
    """Find where the answer `tokens[start:]` ends in a later sequence, if that has the same prompt and answer."""
    shared = shared_length(tokens, later)
    if shared == len(tokens):
        return shared
    if shared <= start:
        return None
    # Some templates close a whole conversation with more than they close a turn with.
    end_token = end_of_turn_token(tokenizer)
    return shared if end_token in tokens[start:shared] and end_token not in tokens[shared:] else None


def flag_answers(
    conversation: Conversation, indices: Sequence[int], tokenizer: Tokenizer, context: int
) -> list[FlaggedTokens]:
    """Tokenize a conversation into sequences in which each of the messages at `indices` is learned once."""
    conversation = conversation.with_options(add_generation_prompt=False, continue_final_message=False)
    whole_text = render(conversation, tokenizer)
    tokenizer.require_near_context(whole_text, context)
    whole_tokens = tokenizer.encode(whole_text, add_special_tokens=False)
    sequences = [(whole_tokens, [False] * len(whole_tokens))]
    for index in reversed(indices):
        turn = _Turn(conversation, index, tokenizer)
        prompt = turn.prompt()
        text = prompt + turn.answer(prompt)
        tokenizer.require_near_context(text, context)
        tokens = whole_tokens if text == whole_text else tokenizer.encode(text, add_special_tokens=False)
        # As in TRL, a token that spans the prompt's end and the answer's start is learned.
        start = shared_length(tokenizer.encode(prompt, add_special_tokens=False), tokens)
        if start == len(tokens):
            raise InputError(f"the chat template shows nothing of message {index + 1}")
        for later_tokens, flags in sequences:
            if end := _end_in(later_tokens, tokens, start, tokenizer):
                flags[start:end] = [True] * (end - start)
                break
        else:
            sequences.append((tokens, [False] * start + [True] * (len(tokens) - start)))
    return [(tokens, flags) for tokens, flags in reversed(sequences) if any(flags)]
