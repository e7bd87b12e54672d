"""The routes give the engine's own bits, in the forms that OpenAI's and vLLM's clients read."""

import json
import re
from dataclasses import replace

import pytest

from samesum.verify import verify_results
from tests.servers import NAME, events, save_chat_model, server_in_thread

PROMPT = "the cat sat"
MESSAGES = [{"role": "user", "content": "What is 2 + 3?"}]
SMALL_NUMBER = {"enum": [1, 2, 3]}
PARAMETERS = {
    "type": "object",
    "properties": {"a": SMALL_NUMBER, "b": SMALL_NUMBER},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
WITH_IDS = {"return_token_ids": True}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what OpenAI's client says of completions


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="module")
def scripted(scripted_folder, borrowed_ranks):
    with server_in_thread(scripted_folder) as server, server.openai() as client:
        yield client


def test_completions_are_the_engines_with_vllms_defaults(client, engine):
    answer = client.completions.create(model=NAME, prompt=[PROMPT, "é"], n=2, seed=7, logprobs=2, extra_body=WITH_IDS)
    expected = engine.generate([PROMPT, "é"], n=2, seed=7, temperature=1.0, max_tokens=16)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in answer.choices}) == 4
    for choice, generation in zip(answer.choices, expected, strict=True):
        assert (choice.prompt_token_ids, choice.token_ids) == (generation.prompt_token_ids, generation.token_ids)
        assert (choice.text, choice.finish_reason) == (generation.text, generation.finish_reason)
        assert choice.logprobs.token_logprobs == generation.logprobs
    assert answer.usage.prompt_tokens == len(PROMPT) + 2
    assert answer.usage.completion_tokens == sum(len(generation.token_ids) for generation in expected)


def test_every_sampling_field_reaches_the_engine(server, engine):
    settings = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.001, "repetition_penalty": 1.2, "seed": 3}
    settings |= {"presence_penalty": 1, "frequency_penalty": 0.5, "min_tokens": 3, "max_tokens": 6}
    settings |= {"logit_bias": {"70": 4, "71": 100}, "allowed_token_ids": list(range(64, 90)), "stop_token_ids": [71]}
    [choice] = server.complete(prompt=PROMPT, **settings, **WITH_IDS)["choices"]
    [generation] = engine.generate(PROMPT, **settings)
    assert choice["token_ids"] == generation.token_ids
    assert (len(generation.token_ids), choice["stop_reason"]) == (4, 71)


def test_a_request_with_no_seed_gets_a_new_one_that_repeats_it(server):
    first, second = (server.complete(prompt=PROMPT, max_tokens=8) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert server.complete(prompt=PROMPT, max_tokens=8, seed=first["seed"])["choices"] == first["choices"]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompts_scores_whole_or_streamed(client, engine, max_tokens):
    request = {"model": NAME, "prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1}
    [choice] = client.completions.create(**request).choices
    [score] = engine.score(PROMPT)
    assert choice.logprobs.token_logprobs[: len(PROMPT)] == [None, *score.logprobs]
    assert choice.logprobs.tokens[: len(PROMPT)] == list(PROMPT)
    assert choice.logprobs.text_offset[: len(PROMPT)] == list(range(len(PROMPT)))
    assert len(choice.logprobs.tokens) == len(PROMPT) + max_tokens
    assert choice.text.startswith(PROMPT)
    parts = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    for name, values in choice.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_a_prompt_of_one_token_can_be_echoed(server):
    [choice] = server.complete(prompt="a", echo=True, logprobs=0, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("a", [None])


def test_a_streamed_chat_is_the_whole_one_and_never_shows_its_stop_text(client, engine):
    letters = engine.encode("abc")
    request = {"model": NAME, "messages": MESSAGES, "n": 2, "seed": 5, "temperature": 50, "max_completion_tokens": 30}
    request |= {"logprobs": True, "top_logprobs": 2, "stop": "ab", "extra_body": {"allowed_token_ids": letters}}
    whole = client.chat.completions.create(**request)
    expected = engine.chat(MESSAGES, n=2, seed=5, temperature=50, max_tokens=30, stop="ab", allowed_token_ids=letters)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage, last.system_fingerprint) == ([], whole.usage, whole.system_fingerprint)
    assert "ab" in [generation.stop_reason for generation in expected]
    for choice, generation in zip(whole.choices, expected, strict=True):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content == generation.text
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [entry.logprob for entry in choice.logprobs.content] == generation.logprobs
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [generation.finish_reason]
        assert parts[0].delta.role == "assistant"


def test_a_tool_is_called_and_its_reply_is_answered(scripted):
    [choice] = scripted.chat.completions.create(model=NAME, messages=MESSAGES, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == (
        "tool_calls",
        None,
        "Let me add.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2, "b": 3})

    with scripted.chat.completions.stream(model=NAME, messages=MESSAGES, tools=TOOLS) as stream:
        [streamed] = stream.until_done().current_completion_snapshot.choices
    [streamed_call] = streamed.message.tool_calls
    assert (streamed_call.id, streamed_call.function.arguments) == (call.id, call.function.arguments)
    assert (streamed.finish_reason, streamed.message.reasoning) == ("tool_calls", "Let me add.")

    history = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
    [answer] = scripted.chat.completions.create(model=NAME, messages=history, tools=TOOLS).choices
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == ("The sum is 5.", None, "stop")


def test_with_tool_choice_none_no_call_is_parsed(scripted):
    [choice] = scripted.chat.completions.create(model=NAME, messages=MESSAGES, tools=TOOLS, tool_choice="none").choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert "<tool_call>" in choice.message.content


@pytest.mark.slow
@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_follows_its_tools_schema(client, tool_choice):
    tools = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS, "strict": True}}]
    request = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False, "seed": 1}
    [choice] = client.chat.completions.create(model=NAME, messages=MESSAGES, **request).choices
    [call] = choice.message.tool_calls
    assert call.function.name == "add"
    assert json.loads(call.function.arguments).keys() == {"a", "b"}
    assert choice.finish_reason == ("tool_calls" if tool_choice == "required" else "stop")


def test_response_format_and_structured_outputs_constrain_the_text(client, server):
    response_format = {"type": "json_schema", "json_schema": {"name": "pair", "schema": PARAMETERS, "strict": True}}
    answer = client.chat.completions.create(model=NAME, messages=MESSAGES, response_format=response_format, seed=1)
    assert json.loads(answer.choices[0].message.content).keys() == {"a", "b"}
    [choice] = server.complete(prompt=PROMPT, structured_outputs={"regex": "[0-9]{3}"})["choices"]
    assert re.fullmatch("[0-9]{3}", choice["text"])


def test_the_route_for_tokens_gives_tokens_and_ranked_logprobs(server, engine):
    settings = {"max_tokens": 4, "seed": 2, "logprobs": 2}
    body = {"token_ids": [5, 6, 7], "sampling_params": settings | {"skip_special_tokens": False}}
    [generation] = engine.generate([[5, 6, 7]], temperature=1.0, **settings)
    chunks = events(server.post("/inference/v1/generate", body | {"stream": True}).body)
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == generation.token_ids

    body["sampling_params"]["prompt_logprobs"] = 0
    answer = server.post("/inference/v1/generate", body).body
    assert answer["choices"][0]["weight_versions"] == [{"version": "0", "start": 0, "end": 4}]
    content = answer["choices"][0]["logprobs"]["content"]
    assert [entry["token_id"] for entry in content] == generation.token_ids
    assert [entry["logprob"] for entry in content] == generation.logprobs
    likeliest = [(entry["rank"], entry["token_id"]) for entry in content[0]["top_logprobs"]]
    assert likeliest == list(zip((1, 2), generation.top_logprobs[0], strict=False))
    first, second, third = answer["prompt_logprobs"]
    assert [first, second["6"]["logprob"], third["7"]["logprob"]] == [None, *engine.score([[5, 6, 7]])[0].logprobs]


def test_tokenize_gives_what_a_chat_runs_and_detokenize_undoes_it(server, engine):
    tokens = server.post("/tokenize", {"messages": MESSAGES, "tools": TOOLS}).body["tokens"]
    assert tokens == engine.chat(MESSAGES, tools=TOOLS, max_tokens=1)[0].prompt_token_ids
    text = server.post("/detokenize", {"tokens": tokens}).body["prompt"]
    assert server.post("/tokenize", {"model": NAME, "prompt": text}).body["tokens"] == tokens


def test_an_adapter_is_a_model_with_its_own_fingerprint(client, server, engine):
    assert [(model.id, model.parent) for model in client.models.list()] == [(NAME, None), ("tuned", NAME)]
    base, tuned = (server.complete(model=name, prompt=PROMPT, temperature=0, logprobs=0) for name in (NAME, "tuned"))
    assert tuned["choices"][0]["logprobs"]["token_logprobs"] == engine.generate(PROMPT, adapter="tuned")[0].logprobs
    assert tuned["model"] == "tuned"
    assert tuned["system_fingerprint"] != base["system_fingerprint"]
    assert server.post("/v1/completions", {"model": "other", "prompt": PROMPT}).status == 404


def test_the_fingerprint_changes_with_the_bits_and_not_with_the_layout(folder, tmp_path):
    from samesum.loaded import LoadedModel
    from samesum.options import Options
    from samesum.server.protocol.served import ServedModel

    def fingerprint(**options):
        model = LoadedModel(replace(Options(model=str(folder), device="cpu"), **options))
        return ServedModel(model, [NAME]).fingerprints.of(None, [])

    copy = save_chat_model(tmp_path / "copy")
    same_bits = [{"tp": 3, "dp": 2}, {"backend": "jax"}, {"max_model_len": 99, "date": "2020-01-01"}, {"model": copy}]
    assert {fingerprint(**options) for options in same_bits} == {fingerprint()}
    contents = bytearray((copy / "model.safetensors").read_bytes())
    contents[-2] ^= 1
    (copy / "model.safetensors").write_bytes(contents)
    other_bits = [{}, {"model": copy}, {"dtype": "float16"}, {"bits_version": 1}, {"invariance": "batch", "tp": 2}]
    other_bits += [{"invariance": "batch", "tp": 3}, {"backend": "jax", "arithmetic": "hopper"}]
    assert len({fingerprint(**options) for options in other_bits}) == len(other_bits)


def test_a_batch_file_gets_the_servers_answers_in_order(samesum, server, folder, tmp_path):
    chat = {"messages": MESSAGES, "max_tokens": 4, "n": 2, "logprobs": True}
    completion = {"prompt": PROMPT, "max_tokens": 3, "echo": True, "logprobs": 1, "seed": 4}
    bodies = {"/v1/chat/completions": chat, "/v1/completions": completion}
    lines = [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ("generate", "--model", folder, "--device", "cpu", "--prompts", "batch.jsonl")
    assert samesum(*command, "--out", "answers.jsonl").status == 0
    outputs = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    assert [output["custom_id"] for output in outputs] == list(bodies)
    for output, (url, body) in zip(outputs, bodies.items(), strict=True):
        answer = output["response"]["body"]
        expected = server.post(url, body | {"seed": answer["seed"]}).body
        assert all(answer[name] == expected[name] for name in ("choices", "usage", "system_fingerprint"))

    status, _, err = samesum(*command, "--temperature", "0.5")
    assert status == 2 and "--temperature" in err
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, [*lines, lines[0]])))
    status, out, err = samesum(*command)
    assert (status, out) == (2, "") and "line 3" in err and "custom_id" in err


def test_answers_verify_from_their_origins(server):
    sampled = {"max_tokens": 4, "n": 2} | WITH_IDS
    chat = server.post("/v1/chat/completions", sampled | {"messages": MESSAGES, "logprobs": True}).body
    completion = server.post("/v1/completions", sampled | {"prompt": PROMPT, "model": "tuned", "logprobs": 1}).body
    assert verify_results([chat, completion]).holds
    completion["choices"][1]["logprobs"]["token_logprobs"][0] += 1
    [mismatch] = verify_results([chat, completion], cause_seconds=0).mismatches
    assert (mismatch.where, mismatch.token) == ("results[1], choice 1", 0)


def test_a_checkpoints_generation_config_gives_the_defaults(tmp_path):
    from samesum.loaded import LoadedModel
    from samesum.options import Options
    from samesum.server.protocol.chats import ChatCall
    from samesum.server.protocol.served import ServedModel

    folder = save_chat_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7, "max_new_tokens": 9}))
    model = LoadedModel(Options(model=str(folder), device="cpu"))

    def limits(generation_config, **body):
        served = ServedModel(model, [NAME], generation_config=generation_config)
        [request] = ChatCall(served, {"messages": MESSAGES} | body).generating
        return request.sampling.shared.top_k, request.max_tokens, 1024 - len(request.prompt)

    assert limits("auto")[:2] == (7, 9)
    assert limits("auto", top_k=2, max_tokens=20)[:2] == (2, 20)
    top_k, max_tokens, room = limits("vllm")
    assert (top_k, max_tokens) == (0, room)


@pytest.mark.slow
def test_what_an_answer_shows_must_follow_from_its_tokens(server, scripted):
    chat = {"messages": MESSAGES, "max_tokens": 40} | WITH_IDS
    kept = {"skip_special_tokens": False, "include_stop_str_in_output": True, "stop": "e"}
    completion = {"prompt": PROMPT, "max_tokens": 4, "logprobs": 1, "prompt_logprobs": 1} | WITH_IDS
    forced = server.post("/v1/chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"}).body
    plain = server.post("/v1/chat/completions", chat | kept | {"max_tokens": 4}).body
    completed = server.post("/v1/completions", completion | kept).body
    parsed = scripted.chat.completions.create(model=NAME, messages=MESSAGES, tools=TOOLS, extra_body=WITH_IDS).to_dict()
    answers = [forced, plain, completed, parsed]
    verdict = verify_results(answers)
    assert verdict.holds and verdict.not_compared == ["prompt_logprobs", "top_logprobs"]

    forced["choices"][0]["message"]["tool_calls"] = [{"function": {"name": "remove", "arguments": "{}"}}]
    plain["choices"][0]["message"] |= {"content": "edited", "reasoning": "so that it looks parsed"}
    completed["choices"][0]["text"] = "edited " + completed["choices"][0]["text"]
    parsed["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"a": 9}'
    assert len(verify_results(answers).unchecked) == 4
