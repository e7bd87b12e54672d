"""Training examples: sequences of tokens, each token with a flag that says whether it is learned."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.text.conversations import without_nulls
from samesum.core.text.data_sources import read_rows
from samesum.core.text.decoding import TextStream
from samesum.core.text.row_forms import RowReader, form_of
from samesum.core.text.token_lists import require_fit
from samesum.core.text.tokenizer import Tokenizer

START_MARK, END_MARK = "[[", "]]"


class Example(NamedTuple):
    tokens: tuple[int, ...]
    learned: tuple[bool, ...]  # one for each token. The first is False, because nothing predicts the first token.


def read_examples(
    source: str, checkpoint: Checkpoint, tokenizer: Tokenizer, *, split: str | None = None
) -> list[Example]:
    """Read the examples of a file, of standard input (`-`), of a folder or of a data set on the hub.

    `split` chooses among a data set's splits, and defaults to "train". A row may give several examples. A row whose
    masks or weights leave nothing to learn is skipped with a warning, and a bad one raises InputError.
    """
    reader = RowReader(checkpoint, tokenizer)
    examples: list[Example] = []
    skipped_rows: list[str] = []
    unused_fields: set[str] = set()
    for where, value in read_rows(str(source), split):
        row = without_nulls(value) if isinstance(value, Mapping) else {}
        with placed(where):
            form = form_of(row)
            sequences = [(tokens, flags) for tokens, flags in form.read(reader, row) if any(flags[1:])]
        for tokens, flags in sequences:
            examples.append(Example(require_fit(where, tokens, checkpoint.spec), (False, *flags[1:])))
        if not sequences:
            skipped_rows.append(where)
        unused_fields |= row.keys() - {"id", "origin", *form.required, *form.optional}
    if not examples:
        raise InputError(f"{source} holds no examples" + (" with a token to learn" if skipped_rows else ""))
    if skipped_rows:
        warn(f"rows with no token to learn are skipped: {len(skipped_rows)}, of which the first is {skipped_rows[0]}")
    if unused_fields:
        warn(f"these fields of {source} have no effect: {some_of(sorted(unused_fields), 6)}")
    if message_fields := sorted(reader.chats.unused_fields):
        warn(f"these fields of the messages in {source} have no effect: {some_of(message_fields, 6)}")
    if reader.chats.lost_text_beside_call:
        warn(f"the chat template shows no text beside a tool call, so such text in {source} is not learned")
    return examples


def _spans(example: Example) -> Iterator[tuple[bool, list[int]]]:
    """Yield the longest runs of tokens that are all learned or all not, each after its flag."""
    for is_learned, pairs in groupby(zip(example.tokens, example.learned, strict=True), key=lambda pair: pair[1]):
        yield is_learned, [token for token, _ in pairs]


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """Return an example's text, special tokens included, with each run of learned tokens between `[[` and `]]`.

    A model with no tokenizer shows the tokens' numbers.
    """
    spans = list(_spans(example))
    if tokenizer.exists or tokenizer.takes_bytes:
        stream = TextStream(tokenizer.detokenizer)
        texts = ["".join(map(stream.add, tokens)) for _, tokens in spans]
        texts[-1] += stream.held_text
    else:
        texts = ["".join(f"<{token}>" for token in tokens) for _, tokens in spans]
    pairs = zip(spans, texts, strict=True)
    return "".join(f"{START_MARK}{text}{END_MARK}" if is_learned else text for (is_learned, _), text in pairs)
