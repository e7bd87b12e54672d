"""The server refuses what it should, stays within its limits, and can be changed only through its admin routes."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.servers import events, server_in_thread, wait_until

COMPLETIONS = "/v1/completions"
CHATS = "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
PAGE = "http://localhost:3000"  # only ever a header's value


def wait_until_idle(server):
    wait_until(lambda: not server.state.admission.taken and not any(server.state.loop.occupancy[:3]))


def wait_until_running(server):
    wait_until(lambda: server.state.loop.occupancy.running)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (COMPLETIONS, SHORT | {"use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, SHORT | {"temprature": 1}, "temprature"),
        (COMPLETIONS, SHORT | {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, SHORT | {"n": 2000}, "n is 2000"),
        (COMPLETIONS, SHORT | {"n": 301}, "--max-queued"),
        (COMPLETIONS, SHORT | {"prompt": ["a"] * 600, "n": 2}, "choices"),
        (COMPLETIONS, SHORT | {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, SHORT | {"max_tokens": 1024}, "context length"),
        (COMPLETIONS, SHORT | {"prompt": [10**6]}, "out of range"),
        (COMPLETIONS, SHORT | {"prompt": []}, "empty"),
        (COMPLETIONS, SHORT | {"prompt": "\ud800"}, "Unicode"),
        (COMPLETIONS, SHORT | {"stop": ["a"] * 65}, "stop"),
        (COMPLETIONS, SHORT | {"stream_options": {"include_usage": True}}, "stream_options"),
        (COMPLETIONS, SHORT | {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        (COMPLETIONS, SHORT | {"structured_outputs": {"regex": "a" * 150_000}}, "limit"),
        (COMPLETIONS, SHORT | {"structured_outputs": {"json": "schema.json"}}, "no JSON object"),
        (COMPLETIONS, {}, "prompt is missing"),
        (COMPLETIONS, b"[1]", "JSON object"),
        (COMPLETIONS, b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        pytest.param(COMPLETIONS, b"[" * 100_000, "nested", id="nested"),
        (CHATS, CHAT | {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHATS, CHAT | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
        (CHATS, CHAT | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "give text"),
        (CHATS, CHAT | {"tool_choice": "required"}, "tool_choice"),
        (CHATS, CHAT | {"tools": [{"type": "function"}]}, "tools[0].function.name"),
        (CHATS, CHAT | {"tools": [{"function": {"name": "add", "strict": True}}]}, "tools[0].function.strict"),
        (CHATS, CHAT | {"reasoning_effort": "lots"}, "use one of none"),
        (CHATS, CHAT | {"reasoning_effort": "low"}, "reasoning_effort is not read"),
        ("/tokenize", {"messages": CHAT["messages"], "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/pause", {"mode": "keep"}, "reads no body"),
        ("/resume?mode=keep", {}, "mode is not supported"),
        ("/v1/unload_lora_adapter?all=1", {"lora_name": "tuned"}, "all is not supported"),
        ("/detokenize", {"tokens": [-1]}, "out of range"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"bad_words": ["a"]}}, "params.bad_words"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, path, body, named):
    status, answer = server.post(path, body)
    assert (status, answer["error"]["type"]) == (400, "BadRequestError")
    assert named in answer["error"]["message"]


def test_a_field_that_has_no_effect_at_its_value_is_accepted(server):
    assert server.complete(**SHORT, best_of=1, use_beam_search=False, suffix=None, user="someone")["choices"]
    assert server.complete(**SHORT, stream=True, stream_options={"include_obfuscation": False})


def test_a_large_body_is_refused_by_its_header_or_as_it_grows(server):
    assert server.post(COMPLETIONS, headers={"content-length": str(10**9)}).status == 413
    assert server.post(COMPLETIONS, iter([b" " * 200_001])).status == 413


def test_without_a_key_a_foreign_host_or_origin_is_refused(server):
    def status(**headers):
        return server.get("/v1/models", headers=headers).status

    assert status() == status(host="localhost:8000") == status(host="[::1]:8000") == status(origin=server.url) == 200
    assert status(host="name.invalid") == status(host="localhost.name.invalid") == status(host="[") == 403
    assert status(origin=PAGE) == status(origin="null") == 403


def test_a_key_guards_every_route_but_health_and_admin_routes_are_off(folder, borrowed_ranks):
    key = {"authorization": "Bearer secret"}
    with server_in_thread(folder, api_keys=("other", "secret"), allowed_origins=(PAGE,)) as server:
        assert server.get("/health").status == 200
        for path in ("/metrics", "/v1/models", "/version", "/health/", "/nowhere"):
            assert server.get(path).status == 401
        for path in (COMPLETIONS, CHATS, "/tokenize", "/inference/v1/generate", "/pause"):
            assert server.post(path, SHORT, headers={"authorization": "Bearer secreT"}).status == 401
        assert server.post(COMPLETIONS, SHORT, headers=key | {"host": "name.invalid", "origin": PAGE}).status == 200
        assert server.post(COMPLETIONS, SHORT, headers=key | {"origin": "http://name.invalid"}).status == 403
        preflight = {"origin": PAGE, "access-control-request-method": "POST"}
        assert server.post(COMPLETIONS, method="OPTIONS", headers=preflight).status == 200
        for path in ("/pause", "/reset_prefix_cache", "/v1/load_lora_adapter", "/update_weights_from_disk", "/docs"):
            assert server.post(path, headers=key).status == 404


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--host", "0.0.0.0"), "--api-key"),
        (("--api-key", ""), "--api-key"),
        (("--allowed-origins", "*"), "--api-key"),
        (("--admin-folder", "nowhere"), "--admin-folder"),
        (("tiny-moe", "--model", "tiny-hybrid"), "give it once"),
    ],
)
def test_unsafe_or_bad_flags_are_refused_before_a_socket_is_made(samesum, monkeypatch, flags, named):
    monkeypatch.setattr("samesum.server.running.bound_socket", lambda _: pytest.fail("it went on"))
    status, _, err = samesum("serve", *flags)
    assert status == 2 and named in err


def test_a_port_in_use_is_refused(samesum, server):
    status, _, err = samesum("serve", "--port", server.port)
    assert status == 2 and "--port" in err


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    tokens_before = server.metric("vllm:generation_tokens_total")
    departures_before = server.metric("samesum:disconnects_total")
    connection = server.begin(COMPLETIONS, LONG | {"stream": stream})
    wait_until_running(server)
    assert server.metric("vllm:kv_cache_usage_perc") > 0
    connection.close()
    wait_until_idle(server)
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("vllm:generation_tokens_total") == tokens_before  # so it did not run to its end
    assert server.metric("samesum:disconnects_total") == departures_before + 1


def test_a_full_queue_refuses_at_once_and_a_kept_request_goes_on(server):
    assert server.post("/pause?mode=keep").status == 200
    kept = server.begin(COMPLETIONS, SHORT | {"n": 300})
    wait_until(lambda: server.state.admission.taken == 300)
    assert server.post(COMPLETIONS, SHORT).status == 429
    assert server.get("/is_paused").body == {"is_paused": True}
    assert server.post("/resume").status == 200
    assert len(server.finish(kept).body["choices"]) == 300


@pytest.mark.parametrize(("mode", "max_tokens", "reason"), [("abort", 1000, "abort"), ("wait", 30, "length")])
def test_a_pause_ends_or_awaits_open_requests_and_refuses_new_ones(server, mode, max_tokens, reason):
    body = LONG | {"max_tokens": max_tokens, "seed": 1, "return_token_ids": True}
    assert server.post("/pause?mode=keep").status == 200
    whole, streamed = server.begin(COMPLETIONS, body), server.begin(COMPLETIONS, body | {"stream": True})
    wait_until(lambda: server.state.served.model.backend.backlog.unfinished_count == 2)
    server.post("/resume")
    response = streamed.getresponse()
    first_event = response.readline()
    assert server.post(f"/pause?mode={mode}").status == 200
    assert server.post(COMPLETIONS, SHORT).status == 503
    [choice] = server.finish(whole).body["choices"]
    parts = [chunk["choices"][0] for chunk in events((first_event + response.read()).decode())]
    streamed.close()
    assert choice["finish_reason"] == parts[-1]["finish_reason"] == reason
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"] != []
    server.post("/resume")
    assert server.complete(**SHORT)


def test_a_request_that_outlasts_a_shutdown_gets_what_it_has(folder, borrowed_ranks):
    with server_in_thread(folder) as server:
        connection = server.begin(COMPLETIONS, LONG)
        wait_until_running(server)
    assert server.finish(connection).body["choices"][0]["finish_reason"] == "abort"


def test_resetting_the_prefix_cache_makes_a_prompt_run_again(server):
    def spared_tokens():
        before = server.metric("vllm:prefix_cache_hits_total")
        server.complete(prompt=list(range(70)), max_tokens=1)
        server.post("/pause?mode=keep")  # the engine's counts come as a turn ends
        server.post("/resume")
        return server.metric("vllm:prefix_cache_hits_total") - before

    assert [spared_tokens(), spared_tokens()] == [0, 64]
    assert server.post("/reset_prefix_cache").body == {"success": True}
    assert spared_tokens() == 0


def test_adapters_load_only_from_the_admin_folder(server, adapter, admin_folder, tmp_path):
    def load(path, **fields):
        return server.post("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": str(path)} | fields).status

    (admin_folder / "link").symlink_to(tmp_path)
    (admin_folder / "holds-a-link").mkdir()
    (admin_folder / "holds-a-link/adapter_config.json").symlink_to(tmp_path / "config.json")
    assert [load(path) for path in (tmp_path, "..", "link", "holds-a-link")] == [403] * 4
    assert [load(path) for path in ("org/name", "a\0b")] == [404] * 2
    assert [load("adapter"), load(adapter), load(adapter, load_inplace=True)] == [200, 400, 200]
    new, tuned = (server.complete(**SHORT, model=name, seed=1, logprobs=0) for name in ("new", "tuned"))
    assert (new["choices"], new["system_fingerprint"]) == (tuned["choices"], tuned["system_fingerprint"])
    assert [server.post("/v1/unload_lora_adapter", {"lora_name": "new"}).status for _ in range(2)] == [200, 404]


def test_new_weights_change_the_answer_and_the_fingerprint_until_the_old_ones_return(server, admin_folder, tmp_path):
    def answer():
        body = server.complete(**SHORT, seed=1, logprobs=0)
        return body["choices"], body["system_fingerprint"]

    def update(path):
        return server.post("/update_weights_from_disk", {"model_path": path}).status

    first = answer()
    (admin_folder / "step").mkdir()
    save_file({"model.norm.weight": np.full(72, 0.5, "f4")}, admin_folder / "step/model.safetensors")
    assert update("step") == 200
    second = answer()
    assert first[0] != second[0] and first[1] != second[1]

    spanning = server.begin(COMPLETIONS, LONG | {"stream": True, "return_weight_versions": True}).getresponse()
    first_event = spanning.readline()
    assert update("model") == 200
    assert answer() == first
    server.post("/pause")
    server.post("/resume")
    last_chunk = events((first_event + spanning.read()).decode())[-1]
    old, new = last_chunk["choices"][0]["weight_versions"]
    version = server.state.served.model.weight_version
    assert (old["version"], new["version"]) == (str(version - 1), str(version))
    assert 0 == old["start"] < old["end"] == new["start"] < new["end"]
    assert last_chunk["system_fingerprint"] not in (first[1], second[1])

    save_file({"model.norm.weight": np.ones(72, "f4")}, tmp_path / "outside.safetensors")
    (admin_folder / "indexed").mkdir()
    index = {"weight_map": {"model.norm.weight": str(tmp_path / "outside.safetensors")}}
    (admin_folder / "indexed/model.safetensors.index.json").write_text(json.dumps(index))
    assert update("indexed") == 403
    assert answer() == first
