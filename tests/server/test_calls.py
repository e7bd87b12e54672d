"""How calls read their bodies and write their texts, bytes and offsets. These run no model."""

from dataclasses import replace

import pytest

from samesum.core.diff.logprob_files import ending_of_choice
from samesum.core.errors import InputError
from samesum.core.scheduling.messages import NewTokens
from samesum.core.scheduling.requests import Result
from samesum.core.text.grammars import GrammarMatcher
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.pieces import PieceMaker
from samesum.server.protocol.chats import ChatCall
from samesum.server.protocol.completions import CompletionCall
from samesum.server.protocol.served import ServedModel
from tests.core.text.grid import PLAIN, STYLES, Model, user
from tests.servers import CALL, END, NAME

KEEPS_SPECIAL = {"skip_special_tokens": False}
KEEPS_STOP = {"include_stop_str_in_output": True}


def served_from(folder, **options):
    return ServedModel(LoadedModel(Options(model=str(folder), device="cpu", **options)), [NAME])


@pytest.fixture(scope="module")
def chat_model(folder):
    return served_from(folder)


@pytest.fixture(scope="module", params=STYLES)
def served(request, tmp_path_factory):
    folder = Model(tmp_path_factory.mktemp("texts"), f"{request.param} bos", PLAIN).folder
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    return served_from(folder, load_format="dummy")


def choices(call_class, served, body, written):
    """Return the whole choice of a model that writes this text, and the choices of a stream with a token in each."""
    tokens = served.model.tokenizer.encode(written, add_special_tokens=False)
    call = call_class(served, body)
    [request] = call.generating
    result = Result(tokens, [-1.0] * len(tokens), [{token: -1.0} for token in tokens])
    scores = [Result(top=[{token: -1.0} for token in scored.prompt[1:]]) for scored in call.scoring]
    [whole] = call.whole([*scores, result])["choices"]

    call = call_class(served, body | {"stream": True})
    call.scores = scores
    maker = PieceMaker(served.model, replace(request, stated=None))
    parts = []
    for index, token in enumerate(tokens):
        ended = result if index == len(tokens) - 1 else None
        piece = maker.add(NewTokens(index, [token], [-1.0], [{token: -1.0}], ended))
        parts += call.chunk(piece)["choices"]
    return whole, parts


@pytest.mark.parametrize(
    ("fields", "written", "expected"),
    [
        ({}, f"a<|turn|>b{END}", "ab"),
        (KEEPS_SPECIAL, f"a<|turn|>é<|answer|>{END}", "a<|turn|>é<|answer|>"),
        (KEEPS_SPECIAL | KEEPS_STOP, f"a<|turn|>b{END}", f"a<|turn|>b{END}"),
        (KEEPS_SPECIAL | {"ignore_eos": True}, f"a{END}b{END}", f"a{END}b{END}"),
        (KEEPS_STOP, f"a<|turn|>b{END}", "ab"),
        (KEEPS_STOP | {"stop": "bc"}, "abc", "abc"),
        (KEEPS_STOP | {"stop": "sum"}, "aThe sum", "aThe sum"),
        (KEEPS_STOP | {"stop": "The"}, "aThe sum", "aThe"),
        (KEEPS_STOP | {"stop_token_ids": [ord("b") - ord("!")]}, "ab", "ab"),
        (KEEPS_SPECIAL | {"stop": "bc"}, "a<|turn|>bc", "a<|turn|>"),
        (KEEPS_SPECIAL | {"stop": "<|turn|>b"}, "a<|answer|><|turn|>b", "a<|answer|>"),
        (KEEPS_SPECIAL | KEEPS_STOP | {"stop": "<|turn|>"}, "a<|turn|>", "a<|turn|>"),
    ],
)
def test_a_text_keeps_its_special_tokens_or_its_stop_whole_or_streamed(chat_model, fields, written, expected):
    whole, parts = choices(CompletionCall, chat_model, {"prompt": "x"} | fields, written)
    assert whole["text"] == "".join(part["text"] for part in parts) == expected
    assert ending_of_choice(whole)["text"] == (None if fields else expected)  # which an audit compares


def test_a_chat_that_keeps_special_tokens_is_still_parsed(chat_model):
    body = {"messages": [user("x")], "tools": [{"function": {"name": "add"}}]} | KEEPS_SPECIAL
    whole, parts = choices(ChatCall, chat_model, body, f"<think>a</think>b<|turn|><tool_call>{CALL}</tool_call>{END}")
    message = whole["message"]
    assert (message["reasoning"], message["content"], len(message["tool_calls"])) == ("a", "b<|turn|>", 1)
    assert "".join(part["delta"]["content"] or "" for part in parts) == message["content"]


def test_the_bytes_of_a_chats_tokens_join_to_its_text(served):
    whole, _ = choices(ChatCall, served, {"messages": [user("x")], "logprobs": True}, "the 🙂é")
    entries = whole["logprobs"]["content"]
    assert "\ufffd" in [entry["token"] for entry in entries]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == whole["message"]["content"]


@pytest.mark.parametrize("fields", [{}, KEEPS_SPECIAL])
def test_text_offsets_point_into_the_text_past_cut_characters_and_special_tokens(served, fields):
    body = {"prompt": "4🙂<|turn|>4", "echo": True, "logprobs": 0} | fields
    whole, parts = choices(CompletionCall, served, body, "🙂<|end|>4é4")
    offsets = whole["logprobs"]["text_offset"]
    fours = [offset for offset, token in zip(offsets, whole["logprobs"]["tokens"], strict=True) if "4" in token]
    assert len(fours) == 4
    assert all(whole["text"][offset:].lstrip().startswith("4") for offset in fours)
    assert offsets == sorted(offsets) == [offset for part in parts for offset in part["logprobs"]["text_offset"]]


def test_reasoning_effort_is_taken_if_the_template_reads_it(tmp_path):
    folder = Model(tmp_path, "byte-level none", "{{ enable_thinking }}" + PLAIN).folder
    served = served_from(folder, load_format="dummy")
    calls = [ChatCall(served, {"messages": [user("x")], "reasoning_effort": effort}) for effort in ("low", "none")]
    assert [served.model.tokenizer.decode(call.prompts[0])[:4] for call in calls] == ["True", "Fals"]


def test_a_checkpoints_default_length_gives_way_to_a_small_cache(tmp_path):
    folder = Model(tmp_path).folder
    (folder / "generation_config.json").write_text('{"max_new_tokens": 300}')
    served = served_from(folder, load_format="dummy", kv_cache_tokens=128)
    [request] = ChatCall(served, {"messages": [user("x")]}).generating
    assert request.inputs == 128


def arguments_are_allowed(served, all_parameters, name, arguments):
    """Say whether a forced call of one of these tools, which are named by their places, may have these arguments."""
    tools = [{"function": {"name": str(index), "parameters": each}} for index, each in enumerate(all_parameters)]
    [request] = ChatCall(served, {"messages": [user("x")], "tools": tools, "tool_choice": "required"}).generating
    matcher = GrammarMatcher(request.constraints.grammar, served.model.tokenizer.detokenizer)
    try:
        matcher.add(served.model.tokenizer.encode(f'[{{"name":"{name}","parameters":{arguments}}}]'))
    except InputError:
        return False
    return matcher.is_complete


def test_each_required_tool_has_its_own_references_and_takes_only_an_object(chat_model):
    draft_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}  # only a name, as zod writes it
    tools = [
        {"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"const": 1}}},
        {"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"const": 2}}},
        {"properties": {"a": {"$ref": "#"}}},
        draft_7 | {"properties": {"a": {"const": 3}, "b": {"$ref": "#/properties/a"}}},
        {"$ref": "#/$defs/x", "$defs": {"x": {"type": "object", "properties": {"a": {"$ref": "#/$defs/x"}}}}},
    ]
    good = ['{"a":1}', '{"a":2}', '{"a":{"a":{}}}', '{"b":3}', '{"a":{}}']
    bad = ["12", '{"a":1}', '{"a":[{"name":"2","parameters":{}}]}', '{"b":4}', '{"a":1}']
    assert [arguments_are_allowed(chat_model, tools, *call) for call in enumerate(good)] == [True] * 5
    assert [arguments_are_allowed(chat_model, tools, *call) for call in enumerate(bad)] == [False] * 5
