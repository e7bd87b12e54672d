import pytest

from samesum import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.conversations import Conversation
from samesum.core.text.prompt_files import read_prompts
from samesum.core.text.prompts import Prompt, tokens_of
from samesum.core.text.tokenizer import Tokenizer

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
        (b'{"question": "a"}', "line 1: expected an object"),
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
        tokens_of(Prompt("here", content), Tokenizer(tiny := open_checkpoint("tiny")), tiny.spec, new_tokens)


STRUCTURED = {
    "p.csv": 'id,Prompt\n7,"a, b"\n\n8,"c\nd"\n',
    "semicolons.csv": 'prompt;id\na, b;7\n"c\nd";8\n',
    "p.tsv": 'text\tid\na, b\t7\n"c\nd"\t8\n',
    "table.txt": 'id,prompt\n7,"a, b"\n8,"c\nd"\n',
    "lines.txt": '{"text": "a, b"}\n{"text": "c\\nd"}\n',
    "array.txt": '[\n "a, b",\n {"prompt": "c\\nd"}\n]\n',
    "pretty.json": '{\n "prompt": "a, b"\n}\n{\n "prompt": "c\\nd", "token_ids": null\n}',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STRUCTURED)
def test_a_structured_file_is_read_as_meant(tmp_path, name):
    (tmp_path / name).write_text(STRUCTURED[name], encoding="utf-8-sig", newline="\r\n")
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == ["a, b", "c\nd"]


@pytest.mark.parametrize("first", ['["Hi", she said]', '{"a": 1} is an object', "text", "text, please", "[1] A note"])
def test_a_text_that_only_starts_like_one_stays_text(tmp_path, first):
    (tmp_path / "p.txt").write_text(f"{first}\nmore")
    assert [prompt.content for prompt in read_prompts(tmp_path / "p.txt")] == [first, "more"]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("p.csv", b"question\na\n", "must name the columns"),
        ("p.csv", b"prompt\na, b\n", "line 2: 2 cells under 1 columns"),
        ("p.csv", b'prompt\n"a\n', "not a valid table"),
        ("p.txt", b'{"question": "a"}\n', "expected an object"),
        ("p.txt", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("p.txt", "a\nb".encode("utf-16-le"), "zero bytes"),
    ],
)
def test_or_it_is_refused(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / name)


def test_a_table_may_hold_messages_as_json(tmp_path):
    (tmp_path / "p.csv").write_text('messages,tools\n"[{""role"": ""user"", ""content"": ""a""}]",\n')
    [prompt] = read_prompts(tmp_path / "p.csv")
    assert prompt.content == Conversation([{"role": "user", "content": "a"}])


def test_a_field_with_no_effect_is_named(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,max_tokens,best_of\na,3,b\n")
    with pytest.warns(UserWarning, match=r"no effect: best_of \(.*line 2\)"):
        assert read_prompts(tmp_path / "p.csv")[0].id_and_settings == {"max_tokens": 3}
