"""`diff` on what the servers of vLLM and SGLang return."""

import json
from pathlib import Path

import pytest

from samesum import Engine
from samesum.core.diff.logprob_files import Sequence, read_sequences
from samesum.core.diff.logprobs import diff_logprobs
from tests.adapter_files import save_random_adapter
from tests.checkpoints import save_small, save_tokenizer

PROMPT, NEW, GIVEN, DRAWN = [30, 31, 32], [40, 41], [-1.0, -2.0], [-3.0, -4.0]
GENERATED = {"prompt_token_ids": PROMPT, "token_ids": NEW, "logprobs": DRAWN}
SCORED, SCORED_WHOLE = ({"token_ids": PROMPT + NEW[:n], "logprobs": GIVEN + DRAWN[:n]} for n in (0, 2))


def ids(tokens):
    return [f"token_id:{token}" for token in tokens]


def completion(tokens, logprobs, **fields):
    choice = {"index": 0, "text": "", "logprobs": {"tokens": tokens, "token_logprobs": logprobs}} | fields
    return {"object": "text_completion", "choices": [choice], "usage": {"prompt_tokens": 3}}


def chat(tokens, logprobs):
    content = [{"token": token, "logprob": x} for token, x in zip(tokens, logprobs, strict=True)]
    return {"choices": [{"index": 0, "message": {}, "logprobs": {"content": content}}]}


def native(given, drawn):
    sides = {"input": zip(given, PROMPT, strict=False), "output": zip(drawn, NEW, strict=True)}
    about = {f"{side}_token_logprobs": [[x, token, None] for x, token in pairs] for side, pairs in sides.items()}
    return {"text": "", "meta_info": about | {"prompt_tokens": 3}}


def prompt_logprobs(given):
    places = [{str(token): {"logprob": x}, "9": {"logprob": -0.1}} for token, x in zip(PROMPT[1:], given, strict=True)]
    return completion(["a"], [-3.0], prompt_logprobs=[None, *places])


# Our line, and theirs as a function of the logprobs that are compared.
FORMS = {
    "tokens as ids": (GENERATED, lambda x: completion(ids(NEW), x)),
    "ids beside the texts": (GENERATED, lambda x: completion(["a", "b"], x, token_ids=NEW, prompt_token_ids=PROMPT)),
    "chat": (GENERATED, lambda x: chat(ids(NEW), x)),
    "a batch's output": (GENERATED, lambda x: {"response": {"body": completion(ids(NEW), x)}, "error": None}),
    "echo, against a generation": (GENERATED, lambda x: completion(ids(PROMPT + NEW), [None, *GIVEN, *x])),
    "echo, against a score": (SCORED, lambda x: completion(ids(PROMPT + NEW[:1]), [None, *x, -3.0])),
    "echo with no new token": (SCORED, lambda x: completion(ids(PROMPT), [None, *x])),
    "prompt_logprobs": (SCORED, prompt_logprobs),
    "sglang's own": (GENERATED, lambda x: native([], x)),
    "sglang's own, with the prompt": (SCORED, lambda x: native([None, *x], DRAWN)),
    "a score of the whole sequence": (GENERATED, lambda x: SCORED_WHOLE | {"logprobs": GIVEN + x}),
}


@pytest.fixture
def compared(samesum):
    def run(ours, theirs, *flags):
        Path("ours").write_text(json.dumps(ours))
        Path("theirs").write_text(json.dumps(theirs, indent=1))
        status, out, err = samesum("diff", "ours", "theirs", "--json", *flags)
        return status, json.loads(out or "{}"), err

    return run


@pytest.mark.parametrize("form", FORMS)
def test_equal_runs_agree_and_a_gap_is_found(compared, form):
    ours, theirs = FORMS[form]
    status, gap, err = compared(ours, theirs(logprobs := ours["logprobs"]))
    assert (status, gap["compared"], gap["equal_prompts"], err) == (0, 2, 1, "")
    other = [theirs([logprobs[0], -9.0])]
    for pair in ((ours, other), (other, ours)):
        status, gap, _ = compared(*pair)
        assert (status, gap["largest_gap"]) == (1, 9 + logprobs[1])
        assert gap["first_difference"] == [0, len(ours["token_ids"]) - 1]


def test_texts_are_compared_through_the_models_tokenizer_or_with_a_warning(compared):
    model = save_tokenizer(save_small(Path("model")))
    [the], [same], [other] = map(Engine(model, device="cpu").encode, (" the", " and", " b"))
    ours, theirs = GENERATED | {"token_ids": [the, same]}, completion([" the", " and"], DRAWN)
    assert compared(ours, theirs, "--model", model)[::2] == (0, "")
    for folder in (model, save_random_adapter(Path("adapter"), model, seed=0)):
        assert compared(ours | {"token_ids": [the, other]}, theirs, "--model", folder)[1]["first_difference"] == [0, 1]
    status, _, err = compared(ours, theirs)
    assert status == 0 and "give --model" in err
    assert compared(completion([" the", " b"], DRAWN), theirs)[1]["equal_token_share"] == 0.5


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ({"choices": [{"text": "a", "logprobs": None}]}, "no logprobs; ask the server"),
        ({"error": {"message": "too long"}}, "too long"),
        (completion(ids(NEW), [-1.0]), "expected token_ids"),
        (completion(ids(NEW), DRAWN, prompt_token_ids=[30, 31]), "different prompts"),
        (SCORED, "logprobs for other tokens"),
    ],
)
def test_what_cannot_be_compared_is_named(compared, theirs, cause):
    status, _, err = compared(GENERATED, theirs)
    assert status == 2 and cause in err


def test_a_batchs_output_is_put_in_the_order_of_its_ids():
    lines = [{"custom_id": f"request-{n}", "response": {"body": completion(ids([n]), [-1.0])}} for n in (10, 2, 9)]
    found = read_sequences("\n".join(map(json.dumps, lines)), Path("batch.jsonl"))
    assert [sequence.tokens for sequence in found] == [[2], [9], [10]]


@pytest.mark.parametrize(("text", "same"), [("zz", False), ("é", True), ("\ufffd", True), ("bytes:\\xc3", True)])
def test_a_part_of_a_character_is_no_plain_text(text, same):
    runs = ([Sequence("here", [token], [-1.0], 0)] for token in (7, text))
    assert diff_logprobs(*runs, lambda _: "\ufffd").equal_prompts == same


ENDED = GENERATED | {"text": "ab", "finish_reason": "stop", "stop_reason": "."}


@pytest.mark.parametrize(
    "change",
    [{"text": "ab."}, {"text": ""}, {"finish_reason": "length"}, {"stop_reason": 41}, {"top_logprobs": [{"7": -1.5}]}],
    ids=str,
)
def test_generations_with_the_same_tokens_can_differ_in_another_field(compared, samesum, change):
    ours = ENDED | {"top_logprobs": [{"7": -1.0}]}
    [name] = change
    status, gap, _ = compared(ours, ours | change)
    assert (status, gap["equal_prompts"], gap["first_differing_field"]) == (1, 0, [0, name])
    assert f"differs in {name}" in samesum("diff", "ours", "theirs").out


@pytest.mark.parametrize("change", [{"entropies": [1.0, 2.5]}, {"top_logprobs": [{"7": -1.5}, {}]}], ids=str)
def test_scores_with_the_same_logprobs_can_differ_in_another_field(compared, change):
    ours = SCORED | {"entropies": [1.0, 2.0], "top_logprobs": [{"7": -1.0}, {}]}
    status, gap, _ = compared(ours, ours | change)
    assert (status, gap["first_differing_field"]) == (1, [0, *change])
    assert compared(ours, ours)[0] == compared(ours, SCORED)[0] == 0


def answer(message, finish_reason="stop"):
    [choice] = chat(ids(NEW), DRAWN)["choices"]
    return {"choices": [choice | {"message": message, "finish_reason": finish_reason}]}


def sglang_answer(text, finish_reason):
    return {"text": text, "meta_info": native([], DRAWN)["meta_info"] | {"finish_reason": {"type": finish_reason}}}


@pytest.mark.parametrize(
    ("theirs", "status"),
    [
        (GENERATED | {"text": None}, 0),
        (SCORED_WHOLE | {"text": "the prompt, and ab"}, 0),
        (completion(ids(NEW), DRAWN, text="ab", finish_reason="stop"), 0),
        (completion(ids(NEW), DRAWN, text="ab", finish_reason="length"), 1),
        (completion(ids(PROMPT + NEW), [None, *GIVEN, *DRAWN], text="the prompt, and ab"), 0),
        (answer({"content": "ab"}), 0),
        (answer({"content": "a"}), 1),
        (answer({"content": "a", "tool_calls": [{"id": "b"}]}, "tool_calls"), 0),
        (sglang_answer("ab", "stop"), 0),
        (sglang_answer("ab", "length"), 1),
        (sglang_answer("a", "stop"), 1),
    ],
)
def test_an_ending_is_compared_where_both_runs_state_it(compared, theirs, status):
    assert compared(ENDED, theirs)[0] == status


def test_asking_for_more_top_logprobs_is_no_difference(compared):
    one, two = (GENERATED | {"top_logprobs": [top] * 2} for top in ({"7": -1.0}, {"7": -1.0, "8": -2.0}))
    assert compared(one, two)[0] == compared(two, one)[0] == 0


@pytest.mark.usefixtures("borrowed_ranks")
def test_a_score_with_another_seeds_weights_gets_a_hint(samesum, compared):
    flags = ("--device", "cpu", "--layers", 1)
    generated = json.loads(samesum("generate", *flags, "--prompt", "ab", "--seed", 7, "--json").out)
    Path("whole.jsonl").write_text(json.dumps({"token_ids": generated["prompt_token_ids"] + generated["token_ids"]}))

    def scored(*more_flags):
        return json.loads(samesum("score", *flags, "--prompts", "whole.jsonl", *more_flags).out)

    status, _, err = compared(generated, scored())
    assert status == 1 and "--seed also draws the weights of a preset" in err
    assert compared(generated, scored("--seed", 7, "--dtype", "float32"))[::2] == (1, "")
