"""vLLM's routes for tokens: `/inference/v1/generate`, `/tokenize` and `/detokenize`."""

from typing import Any

from samesum.core.text.prompts import Prompt
from samesum.core.text.token_lists import as_tokens, require_in_vocabulary
from samesum.pieces import Piece
from samesum.server.protocol.calls import MAX_TOKENS, Call, Json
from samesum.server.protocol.completions import encoded
from samesum.server.protocol.conversations import read_conversation
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.logprobs import token_logprobs
from samesum.server.protocol.sampling import read_settings
from samesum.server.protocol.served import ServedModel


class TokenCall(Call):
    """A request with tokens in and tokens out, whose settings are under `sampling_params`."""

    id_prefix = "generate-tokens-"
    whole_object = "generate"
    chunk_object = "generate.chunk"

    def read(self, fields: Fields) -> None:
        tokens = as_tokens("token_ids", fields.require("token_ids", list))
        sampling = fields.nested("sampling_params")
        fields.finish()
        self.returns_weight_versions = True  # as in vLLM, this route always does
        max_tokens = sampling.count("max_tokens", least=1, most=MAX_TOKENS, default=self.default_max_tokens(tokens))
        self.top_count = self.read_top_count(sampling, "logprobs")
        self.read_prompt_logprobs(sampling)
        settings = read_settings(sampling)
        # These concern only the text, which this route does not return.
        sampling.discard("detokenize", "skip_special_tokens", "spaces_between_special_tokens")
        sampling.discard("include_stop_str_in_output")
        sampling.discard("routed_experts_prompt_start")  # nor does it return the routed experts
        sampling.finish()
        self.make_requests([Prompt("token_ids", tokens)], settings, max_tokens=max_tokens)

    def envelope(self) -> Json:
        return super().envelope() | {"request_id": self.id_prefix + self.request_id, "output_mode": "tokens"}

    def choice(self, piece: Piece) -> Json:
        logprobs = None if self.top_count is None else token_logprobs(piece, count=self.top_count)
        return {"index": piece.index, "token_ids": piece.token_ids, "logprobs": logprobs} | self.ending(piece)


def tokenize(served: ServedModel, body: Any) -> Json:
    """Answer `/tokenize`, for a `prompt` or for `messages`, with the tokens that the other routes would run."""
    fields = Fields(body)
    served.adapter_named(fields.take("model", str))
    wants_texts = fields.take("return_token_strs", bool)
    if "messages" in fields:
        tokens = read_conversation(served, fields).tokens
    else:
        add_special_tokens = fields.take("add_special_tokens", bool, default=True)
        tokens = encoded(served, fields.require("prompt", str), add_special_tokens=add_special_tokens)
    fields.finish()
    return {
        "count": len(tokens),
        "max_model_len": served.model.checkpoint.spec.context,
        "tokens": tokens,
        "token_strs": served.model.tokenizer.loaded.convert_ids_to_tokens(tokens) if wants_texts else None,
    }


def detokenize(served: ServedModel, body: Any) -> Json:
    """Answer `/detokenize` with the text of the tokens, special ones included."""
    fields = Fields(body)
    served.adapter_named(fields.take("model", str))
    tokens = as_tokens("tokens", fields.require("tokens", list))
    fields.finish()
    require_in_vocabulary("tokens", tokens, served.model.checkpoint.spec)
    tokenizer = served.model.tokenizer
    text = tokenizer.decode(tokens, skip_special_tokens=False)
    return {"prompt": tokenizer.detokenizer.decode(tokens) if text is None else text}
