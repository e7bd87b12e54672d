"""Reads the fields that say how a prompt is continued."""

from typing import Any

from samesum.server.protocol.fields import Fields

MAX_CHOICES = 1024  # of one request: its prompts times its n
MAX_STOP_TEXTS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
_ANY_OBJECT = {"type": "object"}
_PLAIN_FIELDS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "min_tokens": int,
    "ignore_eos": bool,
    "seed": int,
    "allowed_token_ids": list,
    "logit_bias": dict,
}


def _stop_texts(fields: Fields) -> list[str]:
    stop = fields.take("stop", str, list, default=[], longest=MAX_STOP_TEXTS)
    texts = [stop] if isinstance(stop, str) else stop
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in texts):
        raise fields.error("stop", f"must be texts of 1 to {MAX_STOP_CHARACTERS} characters")
    return texts


def _response_format(fields: Fields) -> list[tuple[str, Any]]:
    """Return the grammar that OpenAI's `response_format` asks for, if any, as a setting's name and value."""
    response_format = fields.nested("response_format")
    kind = response_format.take("type", str, default="text")
    grammars: list[tuple[str, Any]] = []
    if kind == "json_object":
        grammars.append(("json_schema", _ANY_OBJECT))
    elif kind == "json_schema":
        wrapper = response_format.nested("json_schema")
        grammars.append(("json_schema", wrapper.require("schema", dict)))
        wrapper.discard("name", "description", "strict")  # a schema is always enforced
        wrapper.finish()
    elif kind != "text":
        raise response_format.error("type", f"is {kind!r:.40}; use text, json_object or json_schema")
    response_format.finish()
    return grammars


def _structured_outputs(fields: Fields) -> list[tuple[str, Any]]:
    """Return the grammars that vLLM's `structured_outputs` asks for, each as a setting's name and value."""
    outputs = fields.nested("structured_outputs")
    grammars = [
        ("json_schema", outputs.take("json", dict, str)),
        ("json_schema", _ANY_OBJECT if outputs.take("json_object", bool) else None),
        ("regex", outputs.take("regex", str)),
        ("choice", outputs.take("choice", list)),
    ]
    outputs.finish()
    return [(name, value) for name, value in grammars if value is not None]


def read_settings(fields: Fields) -> dict[str, Any]:
    """Return the keywords for `SamplingParams` that all routes spell alike, without those that the request lacks."""
    settings = {name: fields.take(name, kind) for name, kind in _PLAIN_FIELDS.items()}
    settings["n"] = fields.count("n", least=1, most=MAX_CHOICES, default=1)
    settings["stop"] = _stop_texts(fields)
    settings["stop_token_ids"] = fields.take("stop_token_ids", list, longest=MAX_STOP_TOKENS)
    grammars = _response_format(fields) + _structured_outputs(fields)
    if len(grammars) > 1:
        raise fields.error("structured_outputs", "has a second constraint on the text; give only one")
    return {name: value for name, value in [*settings.items(), *grammars] if value is not None}
