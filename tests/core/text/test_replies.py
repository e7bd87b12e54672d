"""Replies are parsed, and conversations extended, as the published chat templates that TRL ships write them."""

import json
import random
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from samesum import Engine, Generation, InputError
from samesum.core.text.decoding import text_after
from samesum.core.text.replies import reply_parser
from samesum.core.text.stops import SettledText
from samesum.engine import loaded_model
from tests.core.text import grid
from tests.core.text.grid import Model, assistant, user

PARAMETERS = {"count": {"type": "integer"}, "code": {"type": "string"}, "exact": {"type": "boolean"}}
for schema in PARAMETERS.values():
    schema["description"] = "any"
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"count": 3, "code": "12", "exact": True}
CALL = {"type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}
RESULT = {"role": "tool", "content": "six 🙂", "tool_call_id": "abcdefghi"}
HERMES_CALL = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"

CHATML = ("<|im_end|>", "<|im_start|>")
DEEPSEEK = [
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
]
MISTRAL = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "[TOOL_RESULTS]"]
# For each template, how many of its special tokens end a generation, and those tokens.
SPECIAL_TOKENS = {
    "qwen2_5": (1, CHATML),
    "qwen3": (1, CHATML),
    "qwen3_5_think": (1, CHATML),
    "llama3_1": (2, ("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>")),
    "mistral_nemo": (1, MISTRAL),
    "mistral_medium_3_5": (1, MISTRAL),
    "deepseekv3_v4": (1, DEEPSEEK),
    "deepseekv3_v5": (1, DEEPSEEK),
    "glm4moe": (2, ("<|user|>", "<|observation|>", "<|assistant|>", "<|system|>")),
    "gptoss": (2, ("<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")),
}


class Chat:
    """An engine that never runs, with a chat template and transformers' tokenizer for the same files."""

    def __init__(self, folder, template, end_count, special_tokens, style="byte-level", **attributes):
        self.theirs = Model(folder, f"{style} none", template, context=4096).theirs
        self.theirs.add_tokens(list(special_tokens), special_tokens=True)
        vars(self.theirs).update(attributes)
        self.theirs.save_pretrained(folder)
        self.end_tokens = self.theirs.convert_tokens_to_ids(list(special_tokens[:end_count]))
        config = json.loads((folder / "config.json").read_text())
        config |= {"vocab_size": 512, "eos_token_id": self.end_tokens}
        (folder / "config.json").write_text(json.dumps(config))
        self.engine = Engine(folder, load_format="dummy", device="cpu")
        self.tokenizer = loaded_model(self.engine).tokenizer

    def tokens(self, messages, *, asks=True, **options):
        return self.theirs.apply_chat_template(messages, add_generation_prompt=asks, return_dict=False, **options)

    def generation(self, prompt, written):
        """Return the generation of a model that writes these tokens or this text, as far as an end token."""
        tokens = self.theirs.encode(written, add_special_tokens=False) if isinstance(written, str) else written
        length = next((n for n, token in enumerate(tokens, 1) if token in self.end_tokens), len(tokens))
        text = text_after(prompt, tokens[:length], self.tokenizer.detokenizer)
        return Generation(prompt, tokens[:length], [0.0] * length, text, "stop")

    def parse(self, generation, **options):
        """Parse a generation whole, and check that token by token gives the same."""
        message = self.engine.parse(generation, **options)
        prompt, tokens = generation.prompt_token_ids, generation.token_ids
        parser = reply_parser(self.tokenizer, prompt, **options)
        maker = SettledText((), prompt, self.tokenizer.detokenizer)
        texts = [maker.add([token]) for token in tokens[:-1]]
        texts.append(generation.text[sum(map(len, texts)) :])
        deltas = [*map(parser.add, ([token] for token in tokens), texts), parser.finish()]
        assert "".join(delta.content for delta in deltas) == message["content"]
        assert "".join(delta.reasoning for delta in deltas) == message.get("reasoning_content", "")
        assert [call.as_field() for delta in deltas for call in delta.tool_calls] == message.get("tool_calls", [])
        return message

    def parse_text(self, text, question="hi", **options):
        return self.parse(self.generation(self.tokens([user(question)]), text), **options)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    if not (trl := find_spec("trl")):
        pytest.skip("TRL has the templates")

    @cache
    def chat_for(name):
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
        template = template.replace("eos_token", "'</s>'")
        return Chat(tmp_path_factory.mktemp(name), template, *SPECIAL_TOKENS[name])

    return chat_for


def answer_in(chat, prompt, later_tokens):
    """Return the generation that a later rendering holds after its prompt."""
    prompt_text, later_text = chat.theirs.decode(prompt), chat.theirs.decode(later_tokens)
    assert later_text.startswith(prompt_text)
    return chat.generation(prompt, later_text.removeprefix(prompt_text))


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
def test_a_templates_own_calls_are_parsed_and_its_own_tokens_follow_them(published, name):
    chat = published(name)
    count = 1 if name in ("llama3_1", "gptoss") else 2
    thinks = name in ("qwen3", "qwen3_5_think", "mistral_medium_3_5", "glm4moe", "gptoss")
    arguments = json.dumps(ARGUMENTS) if name.startswith("deepseek") else ARGUMENTS
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": arguments}}
    thoughts = dict.fromkeys(("reasoning_content", "thinking") if thinks else (), "let me 🙂 see")
    results = [RESULT] * count
    whole = chat.tokens([user("add up"), assistant("", tool_calls=[call] * count, **thoughts), *results], tools=TOOLS)
    generation = answer_in(chat, chat.tokens([user("add up")], tools=TOOLS), whole)

    message = chat.parse(generation, tools=TOOLS)
    assert [call["function"] for call in message["tool_calls"]] == [CALL["function"]] * count
    assert (message["content"], message.get("reasoning_content")) == ("", thoughts.get("thinking"))
    history = generation.prompt_token_ids + generation.token_ids
    extended = chat.engine.extend(generation, results)
    assert extended[: len(history)] == history
    assert chat.theirs.decode(extended) == chat.theirs.decode(whole)
    assert extended[len(history) :] == whole[len(history) - len(extended) :]


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
def test_an_answer_gets_the_templates_next_turn_and_a_cut_one_its_end_too(published, name):
    chat = published(name)
    whole = chat.tokens([user("hi"), assistant("the cat"), user("and then")])
    answer = chat.theirs.encode("the cat")
    after = chat.theirs.encode(chat.theirs.decode(whole).partition("the cat")[2])
    prompt = chat.tokens([user("hi")])
    for written in (answer, answer + chat.end_tokens[:1]):
        following = chat.engine.extend(chat.generation(prompt, written), [user("and then")])[len(prompt + written) :]
        assert following == (after if written == answer else after[1:])


@pytest.mark.parametrize("style", grid.STYLES)
@pytest.mark.parametrize("name", ["plain", "opens thoughts", "keeps last thoughts", "brackets"])
def test_sampled_tokens_stay_though_a_template_cuts_thoughts_or_a_tokenizer_would_join_them(tmp_path, style, name):
    chat = Chat(tmp_path, grid.TEMPLATES[name], 1, ["</s>" if name == "brackets" else "<|end|>"], style)
    prompt = chat.tokens([user("hi")])
    text = "so</think>the cat"
    by_character = [chat.theirs.encode(f"<|turn|>{character}")[-1] for character in text]
    assert by_character != chat.theirs.encode(f"<|turn|>{text}")[1:]
    whole = chat.tokens([user("hi"), assistant(text), user("and then 🙂")])
    ends = [index for index, token in enumerate(whole) if token in chat.end_tokens]
    expected = prompt + by_character + whole[ends[0 if name == "brackets" else 1] :]
    for written in (by_character, by_character + chat.end_tokens):
        assert chat.engine.extend(chat.generation(prompt, written), [user("and then 🙂")]) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", " an answer on <think> and <tool "),
        ("qwen3", 'see <tool_call>\n{"name": "add", "arguments": {"count": '),
        ("qwen3", '<tool_call>{"name": "add", "arguments": {"count": NaN}}</tool_call> so'),
        ("qwen3", "<tool_call>" + "[" * 2000),
        ("glm4moe", "<tool_call>ad"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("llama3_1", '{"name": "other", "parameters": {}}'),
        ("gptoss", '{"no": "header"}'),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_call_stays_in_the_content(published, name, text):
    assert published(name).parse_text(text, "what is <think>", tools=TOOLS) == assistant(text)


def test_forms_that_models_write_and_templates_do_not(published):
    arguments = json.dumps(ARGUMENTS)
    harmony = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary<|message|>On it<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{arguments}<|call|>"
    )
    expected = assistant("On it", reasoning_content="hm", tool_calls=[CALL])
    assert published("gptoss").parse_text(harmony) == expected
    assert published("qwen3").parse_text(f"<think>\nhm\n</think>\n\nOn it\n{HERMES_CALL}\n") == expected
    llama = f'{{"type": "function", "name": "add", "parameters": {arguments}}}'
    both = published("llama3_1").parse_text(f"<|python_tag|>{llama}; {llama}<|eom_id|>")
    assert both == assistant("", tool_calls=[CALL] * 2)
    granite = published("qwen3").parse_text(f"<|tool_call|>[{json.dumps(CALL['function'])}]", format="granite")
    assert granite == assistant("", tool_calls=[CALL])
    assert published("qwen3_5_think").parse_text("cut sho") == assistant("", reasoning_content="cut sho")


def test_a_stop_text_stays_cut_off_and_may_end_a_call(published):
    chat = published("qwen3")
    generation = chat.generation(chat.tokens([user("hi")]), HERMES_CALL)
    stopped = replace(generation, text=generation.text.removesuffix("</tool_call>"))
    assert chat.engine.parse(stopped) == assistant("", tool_calls=[CALL])
    assert chat.engine.parse(replace(generation, text="<to")) == assistant("<to")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_nemo", "deepseekv3_v4", "gptoss"])
def test_any_jumble_of_markers_parses_alike_whole_and_in_pieces(published, name):
    chat = published(name)
    end_count, special_tokens = SPECIAL_TOKENS[name]
    words = [*special_tokens[end_count:], "<think>", "</think>", HERMES_CALL, "<tool_call>", "{", "\n", " to=a", "é"]
    generator = random.Random(0)
    prompt = chat.tokens([user("hi")])
    for _ in range(30):
        chat.parse(chat.generation(prompt, "".join(generator.choices(words, k=7))))


def test_a_tokenizers_response_template_goes_to_transformers_parser(tmp_path):
    call_field = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    call_field["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "<so>", "close": "</so>"}, "tool_calls": call_field, "content": {"close": "<|end|>"}}
    template = {"start_anchor": "<|turn|>assistant\n", "fields": fields}
    chat = Chat(tmp_path, grid.PLAIN, 1, ["<|end|>"], response_template=template)
    text = f"<so> hm </so>On it <call>{json.dumps(CALL['function'])}</call><|end|>"
    theirs = chat.theirs.parse_response(text, prefix="")
    expected = assistant(theirs["content"], reasoning_content=theirs["thinking"], tool_calls=theirs["tool_calls"])
    assert chat.parse_text(text) == expected == assistant("On it", reasoning_content="hm", tool_calls=[CALL])
    assert chat.parse_text("see\n<call>{no</call> then") == assistant("see\n<call>{no</call> then")


def test_unknown_formats_and_bad_input_are_refused_by_name(tmp_path):
    chat = Chat(tmp_path, grid.BRACKETS.replace("{% else %}", "{% elif m.role == 'assistant' %}"), 1, ["</s>"])
    generation = chat.generation(chat.tokens([user("hi")]), HERMES_CALL)
    assert chat.parse(generation) == assistant(HERMES_CALL)
    assert chat.parse(generation, format="hermes") == assistant("", tool_calls=[CALL])
    refusals = {
        "'kimi_k2' is not supported; use one of hermes": lambda: chat.engine.parse(generation, format="kimi_k2"),
        "no format that is known": lambda: chat.engine.parse(generation, tools=TOOLS),
        "no response_template": lambda: chat.engine.parse(generation, format="transformers"),
        "the generation is a list": lambda: chat.engine.extend([generation], [user("and")]),
        "give the messages as a list": lambda: chat.engine.extend(generation, "and"),
        "shows no replies of tools": lambda: chat.engine.extend(generation, [RESULT]),
    }
    for cause, call in refusals.items():
        with pytest.raises(InputError, match=cause):
            call()
