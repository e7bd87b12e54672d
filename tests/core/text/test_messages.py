"""No part of a message is lost in silence, and each way to write one gives the same tokens."""

import numpy as np
import pytest

from samesum import InputError
from samesum.core.text.conversations import checked_conversation
from samesum.core.text.examples import marked
from samesum.core.text.templates import end_of_turn_token, render
from samesum.core.training.packs import packs_of
from tests.core.text import grid
from tests.core.text.grid import CHAT, KINDS, TOOL_CHAT, TOOLS, Model, assistant, call, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TWO_ROLES = grid.PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
NO_THINKING = grid.OPENS_THOUGHTS.replace("<think>", "<think></think>")
SHOWS_REASONING = grid.PLAIN.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), template=grid.WITH_TOOLS)


def row(messages, template):
    return {"messages": messages, "chat_template_kwargs": {"chat_template": template}}


def rendered(model, messages, template):
    return render(checked_conversation(messages, {"chat_template": template}), model.ours)


@pytest.mark.parametrize("role", ["developer", "system", "narrator"])
def test_a_message_that_the_template_does_not_show_is_refused(model, role):
    messages = [*CHAT[:2], {"role": role, "content": "the cat"}, *CHAT[2:]]
    cause = f"does not show message 3, whose role is '{role}'"
    with pytest.raises(InputError, match=cause):
        model.examples(row(messages, TWO_ROLES))
    with pytest.raises(InputError, match=cause):
        rendered(model, messages, TWO_ROLES)
    assert role in rendered(model, messages, grid.PLAIN)


def test_a_lone_message_of_an_unknown_role_is_refused(model):
    with pytest.raises(InputError, match="does not show message 1"):
        rendered(model, [{"role": "human", "content": "a"}], TWO_ROLES)


def test_a_prompt_is_refused_if_only_an_earlier_prompt_showed_its_system_message(model):
    template = "{{ messages[0].content if messages | length == 2 }}" + TWO_ROLES
    messages = [{"role": "system", "content": "be"}, *CHAT[:3]]
    conversation = checked_conversation(messages, {"chat_template": template, "add_generation_prompt": True})
    with pytest.raises(InputError, match="does not show message 1"):
        render(conversation, model.ours)


def test_a_template_may_rewrite_a_content_and_is_warned_of_if_it_reads_none(model):
    assert "THE CAT" in rendered(model, CHAT, grid.PLAIN.replace("m.content", "m.content | upper"))
    with pytest.warns(UserWarning, match="no message at all"):
        assert rendered(model, CHAT, "{{ 'the' }}") == "the"


@pytest.mark.parametrize("roles", [("human", "gpt"), ("User", "Assistant"), ("USER", "model")])
def test_other_names_for_the_user_and_the_assistant_are_mapped(model, roles):
    renamed = [message | {"role": role} for message, role in zip(CHAT[:2], roles, strict=True)]
    assert model.examples({"messages": renamed + CHAT[2:]}) == model.examples({"messages": CHAT})


@pytest.mark.parametrize("content", ["", None])
def test_openais_older_functions_are_tools(model, content):
    asks = assistant(content, function_call={"name": "add", "arguments": '{"a": 1}'})
    messages = [TOOL_CHAT[0], asks, {"role": "function", "name": "add", "content": "six"}, TOOL_CHAT[3]]
    older = {"messages": messages, "functions": [TOOLS[0]["function"]]}
    assert model.examples(older) == model.examples({"messages": TOOL_CHAT, "tools": TOOLS})
    with pytest.raises(InputError, match="shows no tool calls"):
        model.examples(row(messages, grid.PLAIN))


@pytest.mark.parametrize("flag", ["train", "training", "loss"])
def test_each_flag_skips_a_turn_as_a_weight_of_0_does(model, flag):
    def examples(**fields):
        return model.examples({"messages": [CHAT[0] | {flag: False}, CHAT[1] | fields, *CHAT[2:]]})

    assert examples(**{flag: False}) == examples(weight=0) != examples(**{flag: True}) == examples()
    with pytest.raises(InputError, match=f"\"{flag}\" 'false'"):
        examples(**{flag: "false"})


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_thoughts_that_would_vanish_are_refused_only_in_a_learned_answer(model, field):
    messages = [CHAT[0], CHAT[1] | {field: "sat"}, *CHAT[2:]]
    with pytest.raises(InputError, match=f'"{field}" of message 2; drop the field, or move'):
        model.examples({"messages": messages})
    assert model.examples({"prompt": messages[:3], "completion": "the end"})


def test_thoughts_in_two_fields_need_to_be_shown_once(model):
    assert model.examples(row([CHAT[0], assistant("a", reasoning="why", reasoning_content="why")], SHOWS_REASONING))


@pytest.mark.parametrize("answer", [assistant("<think>why</think>sat"), assistant("sat", reasoning_content="why")])
def test_thoughts_after_a_prompt_that_turns_thinking_off_are_refused(model, answer):
    with pytest.raises(InputError, match="turns thinking off"):
        model.examples(row([CHAT[0], answer], NO_THINKING))
    assert model.examples(row(CHAT, NO_THINKING))


def test_lost_text_beside_tool_calls_gets_one_warning(model):
    messages = [CHAT[0], call({"a": 1}) | {"content": "the"}]
    only_calls = grid.WITH_TOOLS.replace("m.content", "m.content if not m.tool_calls")
    with pytest.warns(UserWarning, match="no text beside a tool call") as caught:
        model.examples(*[row(messages, only_calls)] * 2)
    assert len(caught) == 1
    model.examples({"messages": messages})


def test_a_field_of_a_message_gets_a_warning_unless_the_template_reads_it(model):
    messages = [CHAT[0] | {"train": True}, CHAT[1] | {"mood": "glad", "score": 3}]
    with pytest.warns(UserWarning, match="fields of the messages in .* no effect: score, train$"):
        model.examples(row(messages, grid.PLAIN.replace("{{ m.content }}", "{{ m.mood }}{{ m.content }}")))


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_continues_the_answer_that_ends_its_prompt(tmp_path, kind):
    model = Model(tmp_path, kind)
    [example] = model.examples({"prompt": [*CHAT[:3], assistant("the", weight=0)], "completion": " end"})
    assert list(example.tokens) == model.theirs.apply_chat_template(CHAT, return_dict=False)
    assert marked(example, model.ours).partition("[[")[2] == " end<|end|>\n]]"


def test_a_turn_end_before_a_line_break_and_the_eos_is_taught(tmp_path):
    model = Model(tmp_path, "byte-level none", grid.PLAIN + "{{ '' if add_generation_prompt else eos_token }}")
    end = end_of_turn_token(model.ours)
    assert [end] == model.tokens("<|end|>")
    [example] = model.examples({"messages": CHAT[:2]})
    [pack] = packs_of([example.tokens], [np.array(example.learned[1:], np.float32)], 512)
    assert pack.teaches_to_end_with(end)
    assert not pack.teaches_to_end_with(example.tokens[-4])


def test_a_model_with_no_template_says_how_to_give_one(tmp_path):
    with pytest.raises(InputError, match=r"no chat template; .*--chat-template.*chat_template="):
        Model(tmp_path, template=None).examples({"messages": [user("a"), assistant("b")]})
