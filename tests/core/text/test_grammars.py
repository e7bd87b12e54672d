"""The tokens that a grammar allows, and the grammars that are refused."""

import json
import sys

import pytest

from samesum import InputError, SamplingParams
from samesum.core.text.decoding import Detokenizer, text_after
from samesum.core.text.grammars import GrammarMatcher, grammar_of
from tests.core.text.grid import STYLES, VOCABULARY, Model

pytest.importorskip("llguidance")
BYTES = Detokenizer.for_bytes()


def matcher_for(detokenizer=BYTES, **settings):
    return GrammarMatcher(grammar_of(SamplingParams(**settings)), detokenizer)


def matches(text, **settings):
    matcher = matcher_for(**settings)
    for byte in text.encode():
        if not matcher.next_tokens(256)[byte]:
            return False
        matcher.add([byte])
    return matcher.is_complete


@pytest.mark.parametrize("style", STYLES)
def test_every_way_to_spell_a_choice_is_allowed_and_nothing_else(style, tmp_path):
    model = Model(tmp_path, f"{style} bos")
    detokenizer = model.ours.detokenizer
    choices = [" the", "4🙂", "<s>"]

    def spellings(tokens):
        matcher = matcher_for(detokenizer, choice=choices)
        matcher.add(tokens)
        if matcher.is_complete:
            yield tokens
        for token in matcher.next_tokens(VOCABULARY + 5).nonzero()[0].tolist():
            yield from spellings([*tokens, token])

    texts = [text_after(model.tokens("cat"), tokens, detokenizer) for tokens in spellings([])]
    assert set(texts) == set(choices) and texts.count(" the") > 2


@pytest.mark.parametrize(
    ("settings", "good", "bad"),
    [
        ({"json_schema": {"type": "object"}}, '{"a": [1, {"b": null}]}', "[1]"),
        ({"json_schema": '{"type": "array", "maxItems": 1}'}, '["é"]', "[1, 2]"),
        ({"json_schema": {}}, "12", "{"),
        ({"regex": r"\d+/x\n"}, "12/x\n", "٣/x\n"),
        ({"regex": ""}, "", "a"),
        ({"choice": ['"\\\n\x7f\0', "a.b"]}, '"\\\n\x7f\0', "axb"),
        ({"choice": [str(7 * number) for number in range(3000)]}, "20993", "20994"),
    ],
)
def test_a_grammar_takes_its_texts_and_no_others(settings, good, bad):
    assert matches(good, **settings) and not matches(bad, **settings)


CHAIN = {"$defs": {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(3500)}, "$ref": "#/$defs/0"}


def short_and_deep():
    """Return a schema of under 4,000 characters whose arrays are 360 deep."""
    definitions = {"3": {}}
    for link in range(3):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(120):
            schema = {"items": schema}
        definitions[str(link)] = schema
    return {"$defs": definitions, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"not": {}}}, "Unimplemented keys"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"json_schema": CHAIN}, "nested too deeply"),
        ({"json_schema": short_and_deep()}, "nested too deeply"),
        pytest.param({"regex": "a?" * 60_000}, "more than 1 s", marks=pytest.mark.slow),
    ],
)
def test_a_bad_grammar_is_refused_with_its_reason(settings, message):
    with pytest.raises(InputError, match=message):
        matcher_for(**settings)


def test_a_schema_cannot_refer_to_a_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps({"type": "integer"}))
    with pytest.raises(InputError, match="the grammar is refused"):
        matcher_for(json_schema={"$ref": path.as_uri()})


def test_a_missing_library_and_a_tokenizer_in_python_are_named(monkeypatch):
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        matcher_for(Detokenizer(object(), {}), regex="a")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InputError, match="pip install 'llguidance"):
        matcher_for(choice=["a"])
