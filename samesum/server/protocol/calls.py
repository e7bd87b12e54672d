"""What the routes that generate have in common: from a body to the engine's requests, and from results to JSON."""

import secrets
import time
import uuid
from collections.abc import Sequence
from itertools import groupby
from typing import Any, ClassVar

from samesum.choice_texts import PLAIN_TEXT, ChoiceText
from samesum.core.scheduling.demand import room_for_new_tokens
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.prompts import Prompt
from samesum.outputs import Generation, generation_of
from samesum.pieces import Piece
from samesum.server.protocol.errors import ApiError
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.logprobs import TokenText, prompt_logprobs
from samesum.server.protocol.sampling import MAX_CHOICES
from samesum.server.protocol.served import ServedModel, token_placeholder
from samesum.work import work_to_continue, work_to_score

Json = dict[str, Any]
SEED_BITS = 53  # JavaScript reads a larger number wrongly
MAX_ECHOED_TOKENS = 1 << 20  # of prompts, with their logprobs, over all choices of one answer
MAX_TOKENS = 1 << 31
_MAX_STATED_CHARACTERS = 1 << 25  # of settings, which each choice's origin repeats
_MAX_ID_CHARACTERS = 256


class Call:
    """One checked request of a client. A subclass reads its route's fields, and writes its choices.

    The engine must run `scoring`, which has a request for each prompt if their logprobs are wanted, and `generating`,
    which has one for each choice. The answer is either `whole`, or the chunks of a stream. Both make their choices by
    the same method, from pieces, so they agree.

    `seed` serves a body that has none. By default it is random. Bad input raises InputError.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the field `object` of a whole answer
    chunk_object: ClassVar[str]

    def __init__(self, served: ServedModel, body: Any, *, seed: int | None = None) -> None:
        fields = Fields(body)
        self.served = served
        self.seed = secrets.randbits(SEED_BITS) if seed is None else seed
        self.adapter = served.adapter_named(fields.take("model", str))
        self.request_id = fields.take("request_id", str, default=uuid.uuid4().hex)[:_MAX_ID_CHARACTERS]
        self.created = int(time.time())

        self.streams = fields.take("stream", bool, default=False)
        if "stream_options" in fields and not self.streams:
            raise fields.error("stream_options", "has no effect without stream; drop it")
        stream_options = fields.nested("stream_options")
        self.ends_with_usage = stream_options.take("include_usage", bool, default=False)
        self.usage_in_chunks = stream_options.take("continuous_usage_stats", bool) and self.ends_with_usage
        stream_options.finish()

        self.returns_token_ids = fields.take("return_token_ids", bool, default=not served.model.tokenizer.exists)
        as_ids = fields.take("return_tokens_as_token_ids", bool)
        self.text_of: TokenText = token_placeholder if as_ids else served.token_text
        fields.discard("user", "metadata", "safety_identifier", "prompt_cache_key", "session_id")
        fields.discard("spaces_between_special_tokens")  # none are added, as in vLLM with a tokenizer.json
        self.returns_weight_versions = fields.take("return_weight_versions", bool, default=False)
        self.text_options = PLAIN_TEXT
        self._choice_texts: dict[int, ChoiceText] = {}

        self.prompts: list[tuple[int, ...]] = []
        self.n = 1
        self.top_count: int | None = None  # of the top logprobs of new tokens, if logprobs are wanted
        self.prompt_top_count: int | None = None  # the same for `prompt_logprobs`
        self.scoring: list[Request] = []
        self.generating: list[Request] = []
        self.scores: Sequence[Result] = ()  # the results of `scoring`, once they are there
        self.generations: list[Generation] = []  # those that have ended, as far as they have been written
        self._new_tokens = 0
        self._weight_versions: set[int] = set()
        self.read(fields)

    def read(self, fields: Fields) -> None:
        """Read the route's own fields, finish `fields`, and call `make_requests`."""
        raise NotImplementedError

    def choice(self, piece: Piece) -> Json:
        """Return the choice for a piece: a chunk's if the call streams, and otherwise that of the whole answer."""
        raise NotImplementedError

    def about_prompt(self) -> Json:
        """Return the fields that describe the prompt outside the choices, in a whole answer or the first chunk."""
        return {
            "prompt_logprobs": self.prompt_logprobs(0),
            "prompt_token_ids": self.prompts[0] if self.returns_token_ids else None,
        }

    def read_top_count(self, fields: Fields, name: str) -> int | None:
        """Read a field that asks for so many top logprobs."""
        return fields.count(name, least=0, most=self.served.max_logprobs)

    def read_prompt_logprobs(self, fields: Fields) -> None:
        """Read `prompt_logprobs`, which as in vLLM only a whole answer has."""
        self.prompt_top_count = self.read_top_count(fields, "prompt_logprobs")
        if self.streams and self.prompt_top_count is not None:
            raise fields.error("prompt_logprobs", "cannot be streamed; drop it, or stream")

    def default_max_tokens(self, prompt: Sequence[int]) -> int | None:
        """Return the checkpoint's `max_new_tokens` as far as it fits, or None for all the room that there is."""
        limit = self.served.default_max_tokens
        model = self.served.model
        room = room_for_new_tokens(len(prompt), model.checkpoint.spec.context, model.settings)
        return limit if limit and limit <= room else None

    def require_few_choices(self, prompt_count: int, n: int) -> None:
        """Refuse a request with too many choices, before its prompts are tokenized."""
        if prompt_count * n > MAX_CHOICES:
            raise ApiError(f"{prompt_count} prompts with n={n} are more than {MAX_CHOICES} choices", param="n")

    def make_requests(
        self, prompts: Sequence[Prompt], settings: Json, *, max_tokens: int | None, echoed_top_count: int | None = None
    ) -> None:
        """Check the prompts and the settings, and fill `scoring` and `generating`.

        With `echoed_top_count`, the prompts are scored even without `prompt_logprobs`. With `max_tokens` of 0 they are
        only scored.
        """
        model = self.served.model
        self.seed = settings.get("seed", self.seed)
        self.n = settings["n"]
        chosen: Json = {"seed": self.seed, "logprobs": self.top_count, "adapter": self.adapter}
        chosen["max_tokens"] = 1 if max_tokens == 0 else max_tokens
        params = SamplingParams(**self.served.defaults | settings | chosen)
        if max_tokens != 0:
            self.generating = work_to_continue(model, prompts, [params] * len(prompts), for_text=False).requests
            if len(self.generating) * len(repr(params)) > _MAX_STATED_CHARACTERS:
                raise ApiError("each choice would repeat these long settings in its origin; ask for fewer choices")
            self.prompts = [request.prompt for request in self.generating[:: self.n]]
            prompts = [Prompt(old.where, list(tokens)) for old, tokens in zip(prompts, self.prompts, strict=True)]
        top_counts = [count for count in (self.prompt_top_count, echoed_top_count) if count is not None]
        if top_counts or max_tokens == 0:
            top_count = max(top_counts, default=None)
            self.scoring = work_to_score(model, prompts, logprobs=top_count, adapter=self.adapter).requests
            self.prompts = [request.prompt for request in self.scoring]
            if self.n * self.prompt_tokens > MAX_ECHOED_TOKENS:
                raise ApiError(f"the choices would repeat over {MAX_ECHOED_TOKENS:,} tokens of prompts; ask for fewer")

    @property
    def requests(self) -> list[Request]:
        """Return all that the engine must run, in the order in which `whole` takes the results."""
        return self.scoring + self.generating

    @property
    def prompt_tokens(self) -> int:
        """Count the tokens of the prompts, each once whatever `n` is."""
        return sum(map(len, self.prompts))

    def prompt_logprobs(self, prompt_index: int) -> list[Any] | None:
        """Return a prompt's `prompt_logprobs`, or None if they are not wanted."""
        if self.prompt_top_count is None:
            return None
        prompt = self.prompts[prompt_index]
        return prompt_logprobs(prompt, self.scores[prompt_index], count=self.prompt_top_count, text_of=self.text_of)

    def text(self, piece: Piece) -> str:
        """Return the text of a choice's next piece, under the `text_options`. Call this once for each piece."""
        if self.text_options == PLAIN_TEXT or not self.generating:
            return piece.text or ""
        if piece.index not in self._choice_texts:
            detokenizer = self.served.model.tokenizer.detokenizer
            self._choice_texts[piece.index] = ChoiceText(self.text_options, self.generating[piece.index], detokenizer)
        return self._choice_texts[piece.index].add(piece)

    def ending(self, piece: Piece) -> Json:
        """Return the fields of a choice that say why it ended and what made it, which come with its last piece.

        OpenAI's API has no reason for a grammar that could not go on, so that fails the call.
        """
        if piece.generation is None:
            return {"finish_reason": None}
        if piece.generation.error:
            raise ApiError(f"the constraint on the text could not be met: {piece.generation.error}")
        generation = piece.generation
        ending: Json = {"finish_reason": generation.finish_reason, "stop_reason": generation.stop_reason}
        if generation.origin:
            ending["origin"] = generation.origin.as_json()
        if self.returns_weight_versions:
            ending["weight_versions"] = _version_spans(generation.weight_versions)
        if self.text_options != PLAIN_TEXT:  # so that an audit does not take the text for the engine's
            ending["text_options"] = self.text_options._asdict()
        return ending

    def empty_pieces(self) -> list[Piece]:
        """Return the pieces of a call that generates nothing, as an `echo` with `max_tokens` of 0 does."""
        prompts = [prompt for prompt in self.prompts for _ in range(self.n)]
        generations = [Generation(list(prompt), [], [], "", "length", top_logprobs=[]) for prompt in prompts]
        return [_only_piece(index, generation) for index, generation in enumerate(generations)]

    def _count(self, piece: Piece) -> None:
        self._new_tokens += len(piece.token_ids)
        if piece.generation:
            self.generations.append(piece.generation)
            self._weight_versions.update(piece.generation.weight_versions)

    def usage(self) -> Json:
        """Return the counts of tokens so far."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self.prompt_tokens + self._new_tokens,
        }

    def envelope(self) -> Json:
        """Return the fields with which a whole answer and every chunk start."""
        return {
            "id": self.id_prefix + self.request_id,
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": self.created,
            "model": self.adapter or self.served.names[0],
        }

    def _provenance(self) -> Json:
        """Return what it takes, beside the request, to get this answer again."""
        adapter = (self.scoring or self.generating)[0].adapter
        return {"seed": self.seed, "system_fingerprint": self.served.fingerprints.of(adapter, self._weight_versions)}

    def whole(self, results: Sequence[Result]) -> Json:
        """Return the answer of a call that does not stream, from the results of its `requests`."""
        self.scores = results[: len(self.scoring)]
        pairs = zip(self.generating, results[len(self.scoring) :], strict=True)
        generations = [generation_of(self.served.model, request, result) for request, result in pairs]
        pieces = [_only_piece(index, generation) for index, generation in enumerate(generations)]
        choices = []
        for piece in pieces or self.empty_pieces():
            self._count(piece)
            choices.append(self.choice(piece))
        answer = self.envelope() | {"choices": choices, "usage": self.usage()}
        return answer | self._provenance() | self.about_prompt()

    def chunk(self, piece: Piece) -> Json:
        """Return a stream's chunk for a piece, without the `envelope`. A choice's last one has the fingerprint."""
        is_first = not self._new_tokens
        self._count(piece)
        chunk: Json = {"choices": [self.choice(piece)]}
        if is_first:
            chunk |= {"seed": self.seed} | self.about_prompt()
        if self.usage_in_chunks:
            chunk["usage"] = self.usage()
        if piece.generation:
            chunk |= self._provenance()
        return chunk

    def usage_chunk(self) -> Json:
        """Return the chunk that ends a stream with `include_usage`, without the `envelope`."""
        return {"choices": [], "usage": self.usage()} | self._provenance()


def _version_spans(weight_versions: Sequence[int]) -> list[Json]:
    """Turn each token's version of the weights into vLLM's half-open ranges, whose versions are texts."""
    spans = []
    start = 0
    for version, tokens in groupby(weight_versions):
        end = start + len(list(tokens))
        spans.append({"version": str(version), "start": start, "end": end})
        start = end
    return spans


def _only_piece(index: int, generation: Generation) -> Piece:
    """Return a whole generation as one piece."""
    return Piece(
        index=index,
        token_ids=generation.token_ids,
        logprobs=generation.logprobs,
        text=generation.text,
        top_logprobs=generation.top_logprobs,
        generation=generation,
    )
