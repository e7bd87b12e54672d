"""New tokens become the right text, and a stop text ends them at the right token."""

import pickle
import random
from types import SimpleNamespace

import pytest
import transformers

from samesum.core.scheduling.messages import NewTokens
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sequence import Sequence
from samesum.core.text.decoding import Detokenizer, text_after
from samesum.outputs import generation_of
from samesum.pieces import PieceMaker
from tests.core.text.grid import SPECIAL, STYLES, Model


@pytest.fixture(scope="module", params=STYLES)
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("model"), f"{request.param} bos")
    model.ours.loaded.add_tokens([".\n\n"])
    return model


def continuation(model, text):
    """Return the tokens of a text that follows another, so with no space put before it."""
    return model.ours.encode(f"<|turn|>{text}", add_special_tokens=False)[1:]


def generate(model, prompt, script, **settings):
    """Give the result of a model that writes the scripted tokens, until the ranks' own check stops it."""
    script = continuation(model, script) if isinstance(script, str) else script
    request = Request(tuple(model.ours.encode(prompt)), len(script), **settings)
    sequence = Sequence(0, request)
    on_rank = pickle.loads(pickle.dumps(model.ours.detokenizer))
    count = next((n for n, token in enumerate(script, 1) if sequence.stops_after(token, on_rank)), len(script))
    return generation_of(SimpleNamespace(tokenizer=model.ours), request, Result(script[:count]))


@pytest.mark.parametrize("prompt", ["hi 🙂🙂\n", "🙂🙂🙂", "hi \ufffd", "hi" + "<|end|>" * 9])
def test_characters_of_several_tokens_survive_any_prompt(model, prompt):
    assert generate(model, prompt, "🙂🙂").text == "🙂🙂"
    assert generate(model, prompt, " the 🙂").text == " the 🙂"
    stopped = generate(model, prompt, "🙂🙂", stop_texts=("🙂",))
    assert (len(stopped.token_ids), stopped.text, stopped.stop_reason) == (4, "", "🙂")


def test_a_cut_or_wrong_character_spoils_no_other(model):
    cut = continuation(model, "🙂🙂")[:5]
    assert generate(model, "hi", cut).text == "🙂\ufffd"
    assert generate(model, "hi", cut + continuation(model, " the cat")).text == "🙂\ufffd the cat"
    assert generate(model, "hi", "€€€€!", stop_texts=("\ufffd",)).finish_reason == "length"


@pytest.mark.parametrize("stops", [("\n\n", "."), (".", "\n\n"), (".\n", ".")])
def test_the_stop_that_starts_first_ends_the_text(model, stops):
    stopped = generate(model, "hi", "a.\n\nthe", stop_texts=stops)
    assert (len(stopped.token_ids), stopped.text, stopped.stop_reason) == (2, "a", ".")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<s>", "the cat"), ("at<s> s", "the c"), ("cat sat", "the "), ("e cat sat o", "th")],
)
def test_a_stop_may_name_a_special_token_or_span_one(model, stop, text):
    stopped = generate(model, "hi", "the<|end|> cat<s> sat on the mat", stop_texts=(stop,))
    assert (stopped.text, stopped.stop_reason, stopped.finish_reason) == (text, stop, "stop")


def test_a_part_of_a_special_token_stops_only_as_in_transformers(model):
    assert generate(model, "hi", "a<s>b", stop_texts=(">",)).text == "ab"
    assert generate(model, "hi", "a<s>b", stop_texts=(">",), stops_as_transformers=True).text == "a"


def test_an_end_token_is_no_part_of_the_text_even_if_it_is_not_special(model):
    tokens = continuation(model, "a.\n\n")
    ended = generate(model, "hi", tokens, end_tokens=(tokens[-1],))
    assert (ended.text, ended.finish_reason, ended.stop_reason) == ("a", "stop", None)


def test_a_stop_is_seen_in_a_token_that_ends_in_a_cut_character(tmp_path):
    model = Model(tmp_path, "byte-level none")
    first_byte, *other_bytes = model.theirs.tokenize("€")
    model.ours.loaded.add_tokens([f".{first_byte}"])
    script = model.ours.loaded.convert_tokens_to_ids(["a", f".{first_byte}", *other_bytes])
    assert generate(model, "hi", script).text == "a.€"
    assert generate(model, "hi", script, stop_texts=(".",)).token_ids == script[:2]


def test_random_bytes_decode_as_in_python():
    generator = random.Random(0)
    pieces = [b"a", "é".encode(), "🙂".encode(), b"\xf0\x9f", b"\x80" * 15, b"\xe2" * 17]
    detokenizer = Detokenizer.for_bytes()
    for _ in range(200):
        data = b"".join(generator.choices(pieces, k=8))
        assert text_after((), list(data), detokenizer) == data.decode(errors="replace")


def test_random_tokens_keep_all_that_transformers_can_read_of_them(model):
    generator = random.Random(0)
    prompt = model.tokens("the")
    for _ in range(100):
        tokens = generator.choices(range(len(SPECIAL), len(model.theirs)), k=40)
        expected = model.theirs.decode(prompt + tokens).removeprefix("the")
        characters = iter(text_after(prompt, tokens, model.ours.detokenizer))
        assert all(character in characters for character in expected.replace("\ufffd", ""))


@pytest.mark.parametrize("repeated", ["the", "\n", "<s>", None], ids=["words", "line breaks", "special", "wrong bytes"])
def test_the_cost_of_a_token_does_not_grow_with_the_text(model, repeated, monkeypatch):
    wrong_byte = continuation(model, "🙂")[1:2]
    tokens = wrong_byte + (continuation(model, repeated) if repeated else wrong_byte) * 500
    lengths = []
    decode = Detokenizer.decode
    monkeypatch.setattr(Detokenizer, "decode", lambda self, held: lengths.append(len(held)) or decode(self, held))
    assert generate(model, "hi", tokens, stop_texts=("never",)).token_ids == tokens
    assert max(lengths) < 40


def test_a_tokenizer_written_in_python_streams_too():
    tokenizer = transformers.CanineTokenizer()
    prompt, tokens = (tokenizer.encode(text) for text in ("hi", " thé 🙂"))
    assert text_after(prompt, tokens, Detokenizer.of(tokenizer)) == " thé 🙂"


@pytest.mark.parametrize("stops", [(), ("🙂 the", " at"), ("t<|end|>", "t<|turn|> c"), ("|> the</s>", "\ufffd\ufffd")])
def test_the_pieces_of_any_tokens_join_to_the_final_text(model, stops):
    generator = random.Random(0)
    tokens = continuation(model, "🙂 the cat<|end|> the</s> sat<|turn|> cat at.\n\n")
    loaded = SimpleNamespace(tokenizer=model.ours)
    early_characters = 0
    for _ in range(60):
        starts = generator.choices(range(len(tokens)), k=4)
        script = [token for start in starts for token in tokens[start : start + 5]]
        whole = generate(model, "hi", script, stop_texts=stops)
        result = Result(whole.token_ids)
        maker = PieceMaker(loaded, Request(tuple(whole.prompt_token_ids), len(script), stop_texts=stops))
        early = "".join(maker.add(NewTokens(0, [token], [])).text for token in whole.token_ids[:-1])
        assert early + maker.add(NewTokens(0, whole.token_ids[-1:], [], result=result)).text == whole.text
        early_characters += len(early)
    assert early_characters > 100
