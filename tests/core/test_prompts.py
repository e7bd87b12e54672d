import pytest

from samesum import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.serving.prompts import Prompt, Tokenizer, read_prompts

FILES = {
    "p.jsonl": (['{"prompt": "caf\u00e9\u2028au lait"}', '{"token_ids": [1, 2]}'], ["caf\u00e9\u2028au lait", [1, 2]]),
    "p.txt": (["  caf\u00e9 ", "{braces}\x0c1"], ["  caf\u00e9 ", "{braces}\x0c1"]),
    "prompts": (['{"id": 7, "prompt": "a"}'], ["a"]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n", ""), ("", "\r", "\r")]
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, start, between, end):
    lines, expected = FILES[name]
    (tmp_path / name).write_bytes((start + between.join(lines) + end).encode())
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b', "line 3: not valid JSON"),
        (b'{"text": "a"}', "line 1: expected an object"),
        (b'{"token_ids": [1, 2.5]}', "whole numbers"),
        (b'{"token_ids": [true]}', "whole numbers"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: not UTF-8"),
        (b"\n \n", "no prompts"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, contents, cause):
    (tmp_path / "p.jsonl").write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("content", "new_tokens", "cause"),
    [
        ([], 0, "empty"),
        ([1, 1003], 0, "token 1003 is out of range"),
        ([-1], 0, "token -1 is out of range"),
        ([0] * 4097, 0, "4097 tokens exceed the context length of 4096"),
        ([0] * 4090, 7, "4090 tokens and 7 new ones"),
        ("a" * 2_000_000, 0, "2000000 characters exceed"),
        ("\ud800", 0, "not valid Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_tokens_that_the_model_cannot_take_are_refused(content, new_tokens, cause):
    with pytest.raises(InputError, match=f"here: .*{cause}"):
        list(Tokenizer(open_checkpoint("tiny")).encode([Prompt("here", content)], new_tokens))
