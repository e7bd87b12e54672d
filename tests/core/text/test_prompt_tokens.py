"""A prompt has the tokens that transformers gives it, under every kind of tokenizer and template."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from samesum import Engine, InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.prompts import as_prompts, tokens_of
from samesum.core.text.templates import end_of_turn_token
from samesum.core.text.tokenizer import Tokenizer
from tests.core.text import grid
from tests.core.text.grid import CHAT, KINDS, TEMPLATES, TOOL_CHAT, TOOLS, Model, assistant, call, user

BOS = 1


def prompt_tokens(model, prompt, new_tokens=1):
    return list(tokens_of(as_prompts(prompt)[0], model.ours, model.checkpoint.spec, new_tokens))


def their_tokens(model, messages, **options):
    return model.theirs.apply_chat_template(messages, return_dict=False, **{"add_generation_prompt": True} | options)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_has_the_tokens_of_transformers_also_after_a_save(tmp_path, kind, template):
    model = Model(tmp_path / "first", kind, TEMPLATES[template])
    copy = tmp_path / "copy"
    for name, contents in (model.ours.files() | {"config.json": (model.folder / "config.json").read_bytes()}).items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(contents)
    tokenizers = (model.ours, Tokenizer(open_checkpoint(copy, load_format="dummy")))
    for tokenizer in tokenizers:
        model.ours = tokenizer
        assert prompt_tokens(model, "the cat") == model.theirs.encode("the cat")
        assert prompt_tokens(model, {"messages": CHAT[:3]}) == their_tokens(model, CHAT[:3])
        assert prompt_tokens(model, {"messages": CHAT}, 0) == their_tokens(model, CHAT, add_generation_prompt=False)
        if template in ("tools", "named"):
            with_tools = prompt_tokens(model, {"messages": TOOL_CHAT[:3], "tools": TOOLS})
            assert with_tools == their_tokens(model, TOOL_CHAT[:3], tools=TOOLS)


def test_a_model_with_no_tokenizer_has_no_files_and_no_end_of_turn():
    tokenizer = Tokenizer(open_checkpoint("tiny"))
    assert tokenizer.files() == {}
    assert end_of_turn_token(tokenizer) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_bos_or_eos_that_a_text_has_is_not_added_again(tmp_path, kind):
    model = Model(tmp_path, kind)
    assert prompt_tokens(model, "<s>the cat</s>") == model.tokens("<s>the cat</s>")
    assert prompt_tokens(model, "<s><s>the").count(BOS) == 2  # the user's own stay


@pytest.mark.parametrize(
    "prompt",
    [
        {"messages": [TOOL_CHAT[0], call('{"a": 1}'), TOOL_CHAT[2]], "tools": TOOLS},
        {"messages": json.dumps(TOOL_CHAT[:3]), "tools": json.dumps(TOOLS)},
        {"prompt": TOOL_CHAT[:3], "chat_template_kwargs": {"tools": TOOLS}},
        {"messages": [{"tool_calls": None, "name": None} | message for message in TOOL_CHAT[:3]], "tools": TOOLS},
        {"messages": [user([{"type": "text", "text": "add up", "image": None}]), *TOOL_CHAT[1:3]], "tools": TOOLS},
    ],
    ids=["arguments as text", "cells of a table", "messages as the prompt", "null fields", "parts"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_way_to_write_a_chat_with_tools_gives_the_same_tokens(tmp_path, prompt):
    model = Model(tmp_path, template=grid.WITH_TOOLS)
    before = json.dumps(prompt)
    assert prompt_tokens(model, prompt) == their_tokens(model, TOOL_CHAT[:3], tools=TOOLS)
    assert json.dumps(prompt) == before


def test_a_template_that_takes_arguments_only_as_text_gets_them_so(tmp_path):
    template = "{% for m in messages %}{{ 'run ' + m.tool_calls[0].function.arguments if m.tool_calls }}{% endfor %}"
    model = Model(tmp_path, template=template)
    assert prompt_tokens(model, {"messages": [user("a"), call('{"a":1}')]}) == model.tokens('run {"a":1}')


@pytest.mark.parametrize("template", [grid.WITH_TOOLS, grid.NAMED, grid.PLAIN], ids=["tools", "named", "plain"])
def test_empty_lists_count_as_no_tools_and_no_calls(tmp_path, template):
    model = Model(tmp_path, template=template)
    messages = [message | {"tool_calls": []} for message in CHAT[:3]]
    for empty in ({"tools": []}, {"chat_template_kwargs": {"tools": []}}):
        assert prompt_tokens(model, {"messages": messages} | empty) == their_tokens(model, CHAT[:3])


@pytest.mark.parametrize(
    ("template", "prompt", "cause"),
    [
        (grid.PLAIN, {"messages": CHAT, "tools": TOOLS}, "shows no tools"),
        (grid.PLAIN, {"messages": TOOL_CHAT}, "shows no tool calls"),
        (grid.NAMED, {"messages": TOOL_CHAT}, "shows no tool calls"),
        (grid.PLAIN, {"messages": CHAT, "chat_template_kwargs": {"documents": [{"text": "a"}]}}, "shows no documents"),
        (grid.WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"), {"messages": TOOL_CHAT}, "replies"),
        (grid.WITH_TOOLS, {"messages": [user("a"), call("{a: 1")]}, "arguments is .* not valid JSON"),
        (grid.WITH_TOOLS, {"messages": CHAT, "tools": TOOLS[0]}, "tools is .* give a list"),
        (grid.PLAIN, {"messages": [user([{"type": "image_url", "image_url": "a.png"}])]}, "give text"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_would_vanish_from_a_chat_is_refused(tmp_path, template, prompt, cause):
    with pytest.raises(InputError, match=rf"^prompts\[0\]: .*{cause}"):
        prompt_tokens(Model(tmp_path, template=template), prompt)


def test_a_prompt_can_continue_its_last_message(tmp_path):
    model = Model(tmp_path)
    prompt = {"messages": CHAT, "chat_template_kwargs": {"continue_final_message": True}}
    expected = their_tokens(model, CHAT, add_generation_prompt=False, continue_final_message=True)
    assert prompt_tokens(model, prompt) == expected


@pytest.mark.parametrize("layout", ["%d %b %Y", "%A, %B %-d", "%Y-%m-%d %H:%M", "100%% %%d"])
def test_a_template_prints_the_tokenizers_date(tmp_path, layout):
    template = "\n{% macro today() %}{{ strftime_now(layout) }}{% endmacro %}{{ today() }}|"
    tokenizer = Model(tmp_path, template=template).ours
    assert tokenizer.date == datetime.date.today()
    for date in (datetime.date(2024, 2, 29), datetime.date(2024, 3, 1)):
        tokenizer.date = date
        assert tokenizer.apply_template(CHAT, layout=layout) == f"\n{date.strftime(layout)}|"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), template=grid.NAMED)


@pytest.fixture(scope="module")
def engine(model, borrowed_ranks):
    with Engine(model.folder, load_format="dummy", device="cpu") as engine:
        yield engine


def test_chat_takes_a_template_as_text_name_or_file(engine, model, tmp_path):
    path = tmp_path / "short.jinja"
    path.write_text(grid.NAMED["short"])
    for template in (grid.NAMED["short"], "short", path, str(path)):
        [answer] = engine.chat(CHAT[:1], chat_template=template, max_tokens=1)
        assert answer.prompt_token_ids == model.tokens("the cat")
    for missing in ("/some/file.jinja", Path("/some/file.jinja"), "no_such_name"):
        with pytest.raises(InputError, match=str(missing)):
            engine.chat(CHAT[:1], chat_template=missing)
    with pytest.raises(InputError, match="no template"):  # a row of data names no file to read
        engine.score({"messages": CHAT, "chat_template_kwargs": {"chat_template": str(path)}})


def test_every_way_into_the_engine_gives_one_bos(engine, model, samesum):
    text = "<s>the cat"
    engine.submit(text, max_tokens=1)
    [(_, submitted)] = engine.finished()
    [generated] = engine.generate(text, max_tokens=1)
    [scored] = engine.score(text)
    expected = model.tokens(text)
    assert submitted.prompt_token_ids == generated.prompt_token_ids == scored.token_ids == expected
    assert engine.encode(text) == expected
    flags = ("--model", model.folder, "--load-format", "dummy", "--device", "cpu", "--max-tokens", 1, "--json")
    line = json.loads(samesum("generate", "--chat", "--prompt", "the cat", *flags).out)
    assert line["prompt_token_ids"] == their_tokens(model, CHAT[:1])


def test_a_next_turn_has_no_bos_in_its_middle(engine):
    [answer] = engine.chat([user("the cat")], max_tokens=1, allowed_token_ids=[BOS + 9])
    assert engine.extend(answer, [user("and then")]).count(BOS) == 1
    assert BOS not in engine.encode("and then", add_special_tokens=False)


def test_the_engine_decodes_and_shows_its_tokenizer(engine):
    tokens = engine.encode("the 🙂</s>")
    assert isinstance(engine.tokenizer, transformers.PreTrainedTokenizerBase)
    assert engine.decode(np.array(tokens)) == engine.tokenizer.decode(tokens) == "<s> the 🙂</s>"
    assert engine.decode(tokens, skip_special_tokens=True) == "the 🙂"
    for bad, cause in (([-100], "out of range"), ([[1]], "whole numbers")):
        with pytest.raises(InputError, match=cause):
            engine.decode(bad)
    preset = Engine("tiny", device="cpu")
    text = "".join(map(chr, range(300))) + "🙂"
    assert preset.tokenizer is None
    assert preset.decode(preset.encode(text)) == text


@pytest.mark.slow
def test_smollm2_has_the_tokens_of_transformers_and_refuses_tools(smollm2):
    checkpoint = open_checkpoint(smollm2)
    tokenizer = Tokenizer(checkpoint)
    theirs = transformers.AutoTokenizer.from_pretrained(smollm2)
    [prompt] = as_prompts({"messages": CHAT[:3]})
    expected = theirs.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)
    assert list(tokens_of(prompt, tokenizer, checkpoint.spec, 1)) == expected
    assert end_of_turn_token(tokenizer) == theirs.convert_tokens_to_ids("<|im_end|>")
    for fields in ({"messages": CHAT, "tools": TOOLS}, {"messages": [*TOOL_CHAT[:2], assistant("a")]}):
        with pytest.raises(InputError, match="shows no tool"):
            tokens_of(as_prompts(fields)[0], tokenizer, checkpoint.spec)
