"""The forms that a row of training data can have, and the tokens that are learned from each."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samesum.core.errors import InputError, some_of
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.text.conversations import Message, checked_conversation, from_json_text, template_options
from samesum.core.text.row_messages import as_message, continued, is_learned
from samesum.core.text.token_lists import as_tokens, shared_length
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.text.turns import ChatReader, FlaggedTokens

IGNORED_LABEL = -100
_MASKS = ("completion_mask", "assistant_masks")
_FOR_TEMPLATES = ("tools", "functions", "chat_template_kwargs")

Row = Mapping[str, Any]


def _text_in(row: Row, name: str) -> str:
    """Return a field that must be text, or empty text if the row lacks it."""
    if not isinstance(text := row.get(name, ""), str):
        raise InputError(f'"{name}" is {text!r:.40}; give text')
    return text


def _numbers_in(row: Row, name: str) -> list[int]:
    numbers = from_json_text(name, row[name])
    if isinstance(numbers, list) and name in (*_MASKS, "attention_mask"):
        numbers = [int(flag) if isinstance(flag, bool) else flag for flag in numbers]
    return as_tokens(name, numbers)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _messages_in(row: Row, name: str) -> list[Any]:
    if not isinstance(turns := from_json_text(name, row[name]), list):
        raise InputError(f'"{name}" is {turns!r:.40}; give a list of messages')
    return [as_message(turn) for turn in turns]


def _system_message(row: Row) -> list[Message]:
    system = _text_in(row, "system")
    return [{"role": "system", "content": system}] if system else []


def _after_prompt(prompt: list[int], completion: list[int]) -> list[FlaggedTokens]:
    if not (prompt and completion):
        raise InputError(f"the {'completion' if prompt else 'prompt'} is empty")
    return [(prompt + completion, [False] * len(prompt) + [True] * len(completion))]


class RowReader:
    """Turns rows into tokens for one model. Each public method reads one form of row."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self.chats = ChatReader(tokenizer, checkpoint.spec.context)

    def _require_near_context(self, text: str) -> None:
        self._tokenizer.require_near_context(text, self._checkpoint.spec.context)

    def _with_end(self, tokens: list[int]) -> list[int]:
        """Append the token that ends a text, unless it is there."""
        eos = None if self._tokenizer.takes_bytes else self._tokenizer.loaded.eos_token_id
        end = list(self._checkpoint.generation.end_tokens[:1]) if eos is None else [eos]
        return tokens if tokens[-1:] == end else tokens + end

    def _chat(self, row: Row, prompt: list[Any], completion: list[Any]) -> list[FlaggedTokens]:
        """Learn the assistant's messages in `completion`."""
        conversation = checked_conversation(prompt + completion, template_options(row))
        messages = conversation.messages
        answers = [index for index in range(len(prompt), len(messages)) if messages[index]["role"] == "assistant"]
        if not answers:
            raise InputError('there is nothing to learn: no message of the answer has the role "assistant"')
        learned = [index for index in answers if is_learned(messages[index])]
        return self.chats.flag_answers(conversation, learned)

    def _chat_with_text(self, row: Row, prompt: list[Any], completion: str) -> list[FlaggedTokens]:
        """Learn a text as the answer. As in TRL, it continues an answer with which the prompt ends."""
        conversation = checked_conversation(prompt, template_options(row))
        *history, last = conversation.messages
        if last["role"] != "assistant" or "tool_calls" in last:
            return self._chat(row, prompt, [{"role": "assistant", "content": completion}])
        conversation = conversation.with_messages([*history, continued(last, completion)])
        return self.chats.flag_answers(conversation, [len(history)], prefilled=len(last["content"]))

    def _joined_texts(self, prompt: str, completion: str) -> list[FlaggedTokens]:
        """Tokenize both as one text. As in TRL, a token that spans the two is learned."""
        self._require_near_context(prompt + completion)
        prompt_tokens = self._tokenizer.encode_start(prompt)
        if not prompt_tokens:
            raise InputError('the prompt is empty; to learn a whole text, give it as "text"')
        tokens = self._tokenizer.encode_start(prompt + completion)
        start = shared_length(prompt_tokens, tokens)
        completion_tokens = self._with_end(tokens[start:])
        if not completion_tokens:
            raise InputError("the completion is empty")
        return [(tokens[:start] + completion_tokens, [False] * start + [True] * len(completion_tokens))]

    def _continuation(self, prompt: list[int], text: str) -> list[int]:
        """Tokenize text that follows fixed tokens, without the space that SentencePiece puts before a text."""
        self._require_near_context(text)
        last_token = [token for token in prompt[-1:] if 0 <= token < self._checkpoint.spec.vocabulary]
        for lead in (self._tokenizer.decode(last_token, skip_special_tokens=False), "\n"):
            if lead:
                lead_tokens = self._tokenizer.encode(lead, add_special_tokens=False)
                tokens = self._tokenizer.encode(lead + text, add_special_tokens=False)
                if tokens[: len(lead_tokens)] == lead_tokens:
                    return tokens[len(lead_tokens) :]
        return self._tokenizer.encode(text, add_special_tokens=False)

    def generation(self, row: Row) -> list[FlaggedTokens]:
        """Learn the new tokens of a line that `samesum generate` wrote."""
        return _after_prompt(_numbers_in(row, "prompt_token_ids"), _numbers_in(row, "token_ids"))

    def prompt_and_completion(self, row: Row) -> list[FlaggedTokens]:
        """Learn the completion. Both are messages, or each is text or tokens."""
        prompt, completion = row["prompt"], row["completion"]
        if _is_chat(prompt):
            if isinstance(completion, str):
                return self._chat_with_text(row, _messages_in(row, "prompt"), completion)
            return self._chat(row, _messages_in(row, "prompt"), _messages_in(row, "completion"))
        if _is_chat(completion):
            raise InputError("the completion is a list of messages, and the prompt is not; give both as messages")
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._joined_texts(prompt, completion)
        if isinstance(prompt, str):
            self._require_near_context(prompt)
            prompt_tokens = self._tokenizer.encode_start(prompt)
        else:
            prompt_tokens = as_tokens("prompt, if no text,", prompt)
        if isinstance(completion, str):
            return _after_prompt(prompt_tokens, self._with_end(self._continuation(prompt_tokens, completion)))
        return _after_prompt(prompt_tokens, as_tokens("completion, if no text,", completion))

    def messages(self, row: Row) -> list[FlaggedTokens]:
        return self._chat(row, [], _messages_in(row, "messages"))

    def sharegpt(self, row: Row) -> list[FlaggedTokens]:
        return self._chat(row, _system_message(row), _messages_in(row, "conversations"))

    def alpaca(self, row: Row) -> list[FlaggedTokens]:
        """Read the row as a chat, or for a model with no chat template, as text under Alpaca's headings."""
        instruction, details, output = (_text_in(row, name) for name in ("instruction", "input", "output"))
        if not (instruction or details):
            raise InputError("the instruction is empty")
        system = _system_message(row)
        history = from_json_text("history", row.get("history")) or []
        if not (self._tokenizer.has_template or system or history or any(map(row.get, _FOR_TEMPLATES))):
            input_section = f"### Input:\n{details}\n\n" if details else ""
            return self._joined_texts(f"### Instruction:\n{instruction}\n\n{input_section}### Response:\n", output)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f'"history" is {history!r:.40}; give pairs of an instruction and an output')
        messages = []
        for question, answer in [*history, ("\n\n".join(filter(None, (instruction, details))), output)]:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return self._chat(row, system, messages)

    def input_ids(self, row: Row) -> list[FlaggedTokens]:
        """Learn the tokens that neither the labels nor a mask leave out, and drop the padding."""
        tokens = _numbers_in(row, "input_ids")
        columns = {name: _numbers_in(row, name) for name in ("labels", "attention_mask", *_MASKS) if name in row}
        for name, values in columns.items():
            if len(values) != len(tokens):
                raise InputError(f"there are {len(values)} {name} for {len(tokens)} input_ids")
        labels = columns.get("labels", tokens)
        masks = [columns[name] for name in _MASKS if name in columns]
        kept = [index for index, flag in enumerate(columns.get("attention_mask", [1] * len(tokens))) if flag]
        if any(labels[index] not in (tokens[index], IGNORED_LABEL) for index in kept):
            raise InputError(
                f"each of the labels must be the token in its place, or {IGNORED_LABEL}; do not shift them"
            )
        flags = [labels[index] != IGNORED_LABEL and all(mask[index] for mask in masks) for index in kept]
        return [([tokens[index] for index in kept], flags)]

    def text(self, row: Row) -> list[FlaggedTokens]:
        """Learn a whole text, and the token that ends it."""
        if "prompt" in row:
            raise InputError('there is a "prompt" and a "text"; rename the text to "completion", or drop the prompt')
        text = _text_in(row, "text")
        if not text.strip():  # corpora have blank lines
            return []
        self._require_near_context(text)
        tokens = self._with_end(self._tokenizer.encode_start(text))
        return [(tokens, [True] * len(tokens))]


class Form(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[RowReader, Row], list[FlaggedTokens]]


# A row has the first form whose required fields it has.
FORMS = (
    Form(("prompt_token_ids", "token_ids"), (), RowReader.generation),
    Form(("prompt", "completion"), _FOR_TEMPLATES, RowReader.prompt_and_completion),
    Form(("messages",), _FOR_TEMPLATES, RowReader.messages),
    Form(("input_ids",), ("labels", "attention_mask", *_MASKS), RowReader.input_ids),
    Form(("conversations",), ("system", *_FOR_TEMPLATES), RowReader.sharegpt),
    Form(("instruction", "output"), ("input", "system", "history", *_FOR_TEMPLATES), RowReader.alpaca),
    Form(("text",), (), RowReader.text),
)


def form_of(row: Row) -> Form:
    """Find a row's form, or raise an InputError that says which fields would make one."""
    for form in FORMS:
        if all(name in row for name in form.required):
            return form
    fields = f"the fields {some_of([f'{name!r:.40}' for name in row], 6)}" if row else "no fields"
    raise InputError(
        'expected an object with "prompt" and "completion", "messages", "text", "instruction" and "output", '
        f'"conversations" or "input_ids"; it has {fields}'
    )
