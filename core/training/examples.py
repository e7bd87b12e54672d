"""A file of prompts and completions, and the order in which a run goes through it."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.files import json_values, read_text
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.serving.prompts import Prompt, as_conversation, as_tokens, require_fit, tokens_of
from samesum.core.text.tokenizer import Tokenizer

FORMS = (("prompt_token_ids", "token_ids"), ("prompt", "completion"), ("messages",))
_FOR_TEMPLATES = ("tools", "chat_template_kwargs")


class Example(NamedTuple):
    tokens: tuple[int, ...]
    learned: int  # so many of the last


def _is_chat(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)


def _of_chat(where: str, prompt: Any, answer: Any, fields: Mapping[str, Any], tokenizer: Tokenizer) -> list[list[int]]:
    """The template ends the answer itself."""
    if not isinstance(options := fields.get("chat_template_kwargs", {}), Mapping):
        raise InputError(f"{where}: chat_template_kwargs is {options!r:.40}; give an object")
    answer = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    asked, answered = (as_conversation(where, x, {}).messages for x in (prompt, answer))
    with placed(where):
        if answered[-1]["role"] != "assistant":
            raise InputError("the last message must be the assistant's")
        options = {"tools": fields.get("tools"), **options}
        start = tokenizer.render(asked, **options | {"add_generation_prompt": True})
        if not (whole := tokenizer.render(asked + answered, **options)).startswith(start):
            raise InputError("the chat template does not start the conversation with its prompt; give both as text")
        return [tokenizer.encode(text, add_special_tokens=False) for text in (start, whole.removeprefix(start))]


def _end_of_text(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    own = None if tokenizer.takes_bytes else tokenizer.loaded.eos_token_id
    return list(checkpoint.generation.end_tokens[:1]) if own is None else [own]


def _parts(
    where: str, form: tuple[str, ...], fields: Mapping[str, Any], model: Checkpoint, tokenizer: Tokenizer
) -> list[list[int]]:
    """The prompt is encoded alone, as it will be for the sampler."""
    prompt, completion = fields[form[0]], fields[form[-1]]
    if len(form) == 1:
        if not (_is_chat(prompt) and len(prompt) > 1):
            raise InputError(f"{where}: give a list of at least two messages")
        return _of_chat(where, prompt[:-1], prompt[-1:], fields, tokenizer)
    if _is_chat(prompt):
        return _of_chat(where, prompt, completion, fields, tokenizer)
    content = prompt if isinstance(prompt, str) else as_tokens(f"{where}: {form[0]}, if no text,", prompt)
    start = list(tokens_of(Prompt(where, content), tokenizer, model.spec))
    if not isinstance(completion, str):
        return [start, as_tokens(f"{where}: {form[1]}, if no text,", completion)]
    with placed(where):
        rest, end = tokenizer.encode(completion, add_special_tokens=False), _end_of_text(model, tokenizer)
    return [start, rest if rest[-1:] == end else rest + end]


def read_examples(path: Path, model: Checkpoint, tokenizer: Tokenizer) -> list[Example]:
    values, examples, unused = json_values(read_text(path), path), [], dict[str, None]()
    if len(values) == 1 and isinstance(items := values[0][1], list):
        values = [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    for where, given in values:
        fields = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {}
        if not (form := next((form for form in FORMS if fields.keys() >= set(form)), ())):
            raise InputError(f'{where}: expected an object with "prompt" and "completion", or with "messages"')
        prompt, completion = _parts(where, form, fields, model, tokenizer)
        if not (prompt and completion):
            raise InputError(f"{where}: the {'completion' if prompt else 'prompt'} is empty")
        examples.append(Example(require_fit(where, prompt + completion, model.spec), len(completion)))
        unused |= dict.fromkeys(sorted(fields.keys() - {"id", *form, *_FOR_TEMPLATES}))
    if not examples:
        raise InputError(f"{path} holds no examples")
    if unused:
        warn(f"these fields of {path} have no effect: {some_of(list(unused), 6)}")
    return examples


def batches(examples: int, size: int, seed: int | None) -> Iterator[list[int]]:
    """Epoch after epoch, each with a last batch that may be short. No library's release changes a hash's order."""
    for epoch in count():
        order = list(range(examples))
        if seed is not None:
            order.sort(key=lambda index: hashlib.blake2b(f"{seed} {epoch} {index}".encode()).digest())
        yield from (order[first : first + size] for first in range(0, examples, size))
