"""Each form of row is learned with the tokens that transformers gives its whole text, and in the right places."""

import datetime
import json
import re

import pytest
import sentencepiece
import transformers

from samesum import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.examples import marked, read_examples
from samesum.core.text.tokenizer import Tokenizer
from tests.checkpoints import TEXT, save_small
from tests.core.text import grid
from tests.core.text.grid import CHAT, KINDS, TOOL_CHAT, TOOLS, Model, assistant, call, user

BOS, EOS, END_OF_TURN = 1, 2, 4
ASKED = "<s><|turn|>user\nthe cat<|end|>\n<|turn|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), template=grid.WITH_TOOLS)


def shown(model, row):
    return [marked(example, model.ours) for example in model.examples(row)]


def with_generation_tags(template):
    """Mark the assistant's turns in the way that TRL's assistant-only loss reads."""
    before, rest = template.split("{{ m.content }}")
    turn_end = "<|end|>{{ '\\n' }}"
    calls, after = rest.split(turn_end)
    body = "{{ m.content }}" + calls + turn_end
    tagged = "{% if m.role == 'assistant' %}{% generation %}" + body + "{% endgeneration %}"
    return before + tagged + "{% else %}" + body + "{% endif %}" + after


@pytest.mark.parametrize("name", ["plain", "tools", "dated", "named"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_answer_is_learned_and_nothing_else_as_under_transformers_masks(tmp_path, kind, name):
    model = Model(tmp_path, kind, grid.TEMPLATES[name])
    messages, tools = (TOOL_CHAT + CHAT, TOOLS) if name in ("tools", "named") else (CHAT, None)
    tagged = with_generation_tags(model.theirs.get_chat_template(tools=tools))
    expected = model.theirs.apply_chat_template(
        messages, tools=tools, chat_template=tagged, return_assistant_tokens_mask=True
    )
    for row in ({"messages": messages}, {"prompt": messages[:1], "completion": messages[1:]}):
        [example] = model.examples(row | {"tools": tools})
        assert list(example.tokens) == expected["input_ids"]
        assert list(example.learned) == expected["assistant_masks"]


def test_a_turn_of_weight_0_a_turn_of_the_prompt_and_a_last_question_are_not_learned(model):
    later = "<|turn|>user\nand then 🙂<|end|>\n<|turn|>assistant\n"
    only_second = [f"{ASKED}sat on<|end|>\n{later}[[the end<|end|>\n]]"]
    assert shown(model, {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}) == only_second
    assert shown(model, {"prompt": CHAT[:3], "completion": "the end"}) == only_second
    only_first = f"{ASKED}[[sat on<|end|>\n]]{later}the end<|end|>\n"
    assert shown(model, {"messages": [*CHAT[:3], CHAT[3] | {"weight": 0}]}) == [only_first]
    assert shown(model, {"messages": CHAT[:3]}) == [only_first.partition("<|turn|>assistant\nthe end")[0]]


def test_the_assistant_may_speak_first(model):
    assert shown(model, {"messages": [assistant("the")]}) == ["<s><|turn|>assistant\n[[the<|end|>\n]]"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_has_the_tokens_of_the_joined_text_with_one_bos_and_one_eos(tmp_path, kind):
    model = Model(tmp_path, kind)
    start = [BOS] * ("bos" in kind)
    prompt = start + model.tokens("2+2=")
    four = model.theirs.convert_tokens_to_ids("4")
    expected = (*prompt, four, EOS), (False,) * len(prompt) + (True, True)
    for row in (
        {"prompt": "2+2=", "completion": "4"},
        {"prompt": "2+2=", "completion": "4</s>"},
        {"prompt": prompt, "completion": "4"},
        {"prompt": "2+2=", "completion": [four, EOS]},
        {"prompt_token_ids": prompt, "token_ids": [four, EOS]},
        {"input_ids": [*prompt, four, EOS], "labels": [-100] * len(prompt) + [four, EOS]},
        {"input_ids": [*prompt, four, EOS], "completion_mask": [False] * len(prompt) + [True, True]},
        {"input_ids": [0, *prompt, four, EOS], "assistant_masks": [0, *expected[1]]}
        | {"attention_mask": [0] + [1] * (len(prompt) + 2)},
    ):
        assert model.examples(row) == [expected], row
    whole = expected[0], (False,) + (True,) * (len(prompt) + 1)
    assert model.examples({"text": "2+2=4"}, {"text": "2+2=4</s>"}, {"input_ids": expected[0]}) == [whole] * 3
    for example in model.examples({"text": "<s>2+2=4"}, {"prompt": "<s>2+2=", "completion": "4"}):
        assert list(example.tokens) == model.tokens("<s>2+2=4</s>")


def test_a_llama_2_tokenizer_from_a_sentencepiece_model_also_after_a_save(tmp_path):
    first, copy = save_small(tmp_path / "first", vocab_size=400), save_small(tmp_path / "copy", vocab_size=400)
    with (first / "tokenizer.model").open("wb") as file:
        sentences = iter([*TEXT.splitlines(), "2+2= 4 4 4"])
        settings = {"vocab_size": 350, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **settings)
    (first / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    for name, contents in Tokenizer(open_checkpoint(first)).files().items():
        (copy / name).write_bytes(contents)
    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps([{"prompt": "2+2=", "completion": "4"}, {"text": "<s>🙂"}]))
    theirs = transformers.AutoTokenizer.from_pretrained(first)
    for checkpoint in map(open_checkpoint, (first, copy)):
        tokenizer = Tokenizer(checkpoint)
        joined, text = read_examples(str(rows), checkpoint, tokenizer)
        assert list(joined.tokens) == theirs.encode("2+2=4</s>")
        assert marked(joined, tokenizer) == "<s> 2+2=[[4</s>]]"
        assert list(text.tokens) == theirs.encode("<s>🙂</s>", add_special_tokens=False)


def test_a_token_that_spans_prompt_and_completion_is_learned(model):
    assert shown(model, {"prompt": "on ", "completion": "the mat"}) == ["<s> on[[ the mat</s>]]"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_with_no_generation_prompt(tmp_path, kind):
    model = Model(tmp_path, kind, grid.BRACKETS)
    [example] = model.examples({"messages": CHAT})
    assert list(example.tokens) == model.theirs.apply_chat_template(CHAT, return_dict=False)
    assert marked(example, model.ours) == "<s>[I] the cat [/I][[ sat on</s>]]<s>[I] and then 🙂 [/I][[ the end</s>]]"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "opened"), [("opens thoughts", "<think>\n"), ("keeps last thoughts", "")])
def test_each_answer_is_learned_with_its_thoughts_after_the_samplers_prompt(tmp_path, kind, name, opened):
    model = Model(tmp_path, kind, grid.TEMPLATES[name])
    chat = [user("the cat"), assistant("<think>\nwhy</think>sat"), user("then"), assistant("<think>\nso</think>end")]
    for example, index in zip(model.examples({"messages": chat}), (1, 3), strict=True):
        prompt = model.theirs.apply_chat_template(chat[:index], add_generation_prompt=True, return_dict=False)
        answer = chat[index]["content"].removeprefix(opened) + "<|end|>\n"
        assert list(example.tokens[: len(prompt)]) == prompt
        assert marked(example, model.ours) == f"{model.theirs.decode(prompt)}[[{answer}]]"


@pytest.mark.parametrize(
    ("answer", "learned"),
    [
        (assistant("sat"), "sat"),
        (assistant("why</think>sat"), "why</think>sat"),
        (assistant("sat", reasoning_content="why"), "why\n</think>\n\nsat"),
        (call({"a": 1}), 'call add {"a": 1}'),
    ],
)
def test_each_form_of_answer_follows_a_prompt_that_opens_thoughts(tmp_path, answer, learned):
    model = Model(tmp_path, template=grid.OPENS_THOUGHTS)
    assert shown(model, {"messages": [CHAT[0], answer]}) == [f"{ASKED}<think>\n[[{learned}<|end|>\n]]"]


def test_tool_calls_that_come_before_the_content_are_learned_there_too(tmp_path):
    model = Model(tmp_path, template=grid.CALLS_FIRST)
    answer = call({"a": 1}) | {"content": "sat"}
    assert shown(model, {"messages": [CHAT[0], answer]}) == [f'{ASKED}<think>\n[[call add {{"a": 1}}sat<|end|>\n]]']


def test_thoughts_are_learned_under_a_template_that_cuts_them_and_opens_none(tmp_path):
    model = Model(tmp_path, template=grid.OPENS_THOUGHTS.replace("<think>{{ '\\n' }}", ""))
    answer = "<think>why</think>sat"
    assert shown(model, {"messages": [CHAT[0], assistant(answer)]}) == [f"{ASKED}[[{answer}<|end|>\n]]"]


def test_a_system_message_that_only_a_prompt_shows_is_kept(tmp_path):
    template = grid.BRACKETS.replace("in messages", "in messages[1:]")
    model = Model(tmp_path, template=template.replace("[I] ", "[I] {{ messages[0].content if loop.last }}"))
    messages = [{"role": "system", "content": "do: "}, *CHAT[:2]]
    assert shown(model, {"messages": messages}) == ["<s>[I] do: the cat [/I][[ sat on</s>]]"]


def test_a_template_that_closes_the_whole_conversation_gives_one_example(tmp_path):
    model = Model(tmp_path, template=grid.PLAIN + "{{ '' if add_generation_prompt else eos_token }}")
    [example] = model.examples({"messages": CHAT})
    assert "[[sat on<|end|>\n]]<|turn|>user" in marked(example, model.ours)


def test_the_header_that_a_template_always_appends_is_not_learned(tmp_path):
    model = Model(tmp_path, template=grid.PLAIN.replace("if add_generation_prompt", "if true"))
    [text] = shown(model, {"messages": CHAT})
    assert re.findall(r"(?s)\[\[(.*?)\]\]", text) == ["sat on<|end|>", "the end<|end|>"]


def test_the_examples_follow_the_tokenizers_date(tmp_path):
    model = Model(tmp_path, template=grid.DATED)
    model.ours.date = datetime.date(2024, 2, 29)
    assert shown(model, {"messages": CHAT[:2]}) == [f"29 Feb 2024{ASKED}[[sat on<|end|>\n]]"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_sharegpt_and_alpaca_rows_are_chats(model):
    turns = [("human", "add up"), ("function_call", '{"name": "add", "arguments": {"a": 1}}'), ("observation", "six")]
    turns = [{"from": speaker, "value": value} for speaker, value in [*turns, ("gpt", "the total")]]
    system = [{"role": "system", "content": "be"}]
    sharegpt = {"conversations": turns, "system": "be", "tools": json.dumps(TOOLS)}
    assert model.examples(sharegpt) == model.examples({"messages": system + TOOL_CHAT, "tools": TOOLS})
    alpaca = {"instruction": "add", "input": "up", "output": "six", "history": [["the cat", "sat on"]]}
    assert model.examples(alpaca) == model.examples({"messages": [*CHAT[:2], user("add\n\nup"), assistant("six")]})
    no_input = {"instruction": "the cat", "input": "", "output": "sat on"}
    assert model.examples(no_input) == model.examples({"messages": CHAT[:2]})


def test_alpaca_rows_get_headings_where_there_is_no_template(tmp_path):
    expected = "<s> ### Instruction:\nadd\n\n### Input:\nup\n\n### Response:\n[[six</s>]]"
    assert shown(Model(tmp_path, template=None), {"instruction": "add", "input": "up", "output": "six"}) == [expected]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "answer": "b"}, "expected an object with .* it has the fields 'question', 'answer'"),
        ({"prompt": "a", "text": "b"}, "rename the text"),
        ({"prompt": [], "completion": "a"}, "the prompt is empty"),
        ({"prompt": [1], "completion": []}, "the completion is empty"),
        ({"prompt": "2+2=", "completion": 4}, "completion, if no text"),
        ({"prompt": "a", "completion": CHAT[1:2]}, "give both as messages"),
        ({"prompt": [1], "completion": [1] * 512}, "513 tokens exceed the context"),
        ({"messages": CHAT * 400}, "tokens exceed the context"),
        ({"messages": CHAT[:1]}, "nothing to learn"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, '"weight" 0.5'),
        ({"messages": TOOL_CHAT, "chat_template_kwargs": {"chat_template": grid.PLAIN}}, "shows no tool calls"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "narrator"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "do not shift"),
        ({"input_ids": [5, 6, 7], "labels": [5]}, "1 labels for 3 input_ids"),
        ({"input_ids": [5, 400]}, "token 400 is out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_with_its_cause(model, row, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        model.examples({"text": "the"}, row)


def test_rows_with_nothing_to_learn_are_skipped_and_counted(model):
    idle = [{"input_ids": [5, 6], "labels": [5, -100]}, {"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, {"text": ""}]
    with pytest.warns(UserWarning, match="skipped: 3, of which the first is .*line 2"):
        assert len(model.examples({"text": "the"}, *idle)) == 1
    with pytest.raises(InputError, match="no examples with a token to learn"):
        model.examples(*idle)


@pytest.mark.parametrize("context", [512, 160_000])
def test_a_huge_text_is_refused_before_it_is_tokenized(tmp_path, monkeypatch, context):
    model = Model(tmp_path, context=context)
    encode = model.ours.loaded.encode
    lengths = []
    monkeypatch.setattr(model.ours.loaded, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw))
    huge = "1" * 39_000_000
    for row in ({"prompt": "a", "completion": huge}, {"messages": [CHAT[0], assistant(huge)]}):
        with pytest.raises(InputError, match="characters exceed the context"):
            model.examples(row)
    assert sum(lengths) < 5 * context


@pytest.mark.slow
def test_smollm2_learns_both_answers(smollm2, tmp_path):
    checkpoint = open_checkpoint(smollm2)
    tokenizer = Tokenizer(checkpoint)
    theirs = transformers.AutoTokenizer.from_pretrained(smollm2)
    (tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT}))
    [example] = read_examples(str(tmp_path / "chat.json"), checkpoint, tokenizer)
    assert list(example.tokens) == theirs.apply_chat_template(CHAT, return_dict=False)
    learned = [token for token, is_learned in zip(*example, strict=True) if is_learned]
    assert theirs.decode(learned) == "sat on<|im_end|>\nthe end<|im_end|>\n"
