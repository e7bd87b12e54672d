"""Answers do not depend on the load, and a server survives its clients, a rank's death and a signal."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.servers import events, server_as_command, server_in_thread, wait_until

COMPLETIONS = "/v1/completions"
SEEDED = {"prompt": "the cat sat", "seed": 11, "max_tokens": 6, "logprobs": 2, "return_token_ids": True}


def joined(reply):
    """Return the tokens, logprobs and text of a completion, whole or streamed."""
    assert reply.status == 200
    chunks = events(reply.body) if isinstance(reply.body, str) else [reply.body]
    parts = [chunk["choices"][0] for chunk in chunks]
    return (
        [token for part in parts for token in part["token_ids"]],
        [top for part in parts for top in part["logprobs"]["top_logprobs"]],
        "".join(part["text"] for part in parts),
    )


@pytest.mark.parametrize("tp", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_seeded_request_is_the_same_alone_and_among_256_others_streamed_or_not(folder, engine, tp):
    [expected] = engine.generate(SEEDED["prompt"], seed=11, max_tokens=6, temperature=1.0)
    others = [
        {"prompt": list(range(index % 7, 8)), "max_tokens": 1 + index % 3, "stream": index % 2 == 0, "top_k": index}
        for index in range(256)
    ]
    probes = [SEEDED, SEEDED | {"stream": True}]
    with server_in_thread(folder, {"tp": tp}) as server:
        alone = [joined(server.post(COMPLETIONS, body)) for body in probes]
        server.state.loop.pause()  # so that all of them are open at once
        connections = [server.begin(COMPLETIONS, body) for body in (*others[:100], *probes, *others[100:])]
        wait_until(lambda: server.state.served.model.backend.backlog.unfinished_count == 258)
        server.state.loop.resume()
        replies = list(map(server.finish, connections))
    assert {reply.status for reply in replies} == {200}
    assert alone[0] == alone[1] == joined(replies[100]) == joined(replies[101])
    tokens, tops, text = alone[0]
    assert (tokens, text) == (expected.token_ids, expected.text)
    assert len(tops) == len(tokens)


def ranks_of(server):
    """Return the processes of a server's ranks, which are the children of its helper."""
    return [rank for helper in psutil.Process(server.process.pid).children() for rank in helper.children()]


@pytest.mark.large
def test_a_dead_rank_shows_in_health_sigterm_finishes_what_runs_and_the_log_has_no_prompt(tmp_path):
    log = tmp_path / "log"
    secret = "a-private-prompt"
    body = {"prompt": secret, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server_as_command(log, "tiny", "--layers", "1") as server:
        assert server.get("/health").status == 200
        assert server.post(f"{COMPLETIONS}?{secret}", body | {"top_k": secret}).status == 400
        whole, streamed = server.begin(COMPLETIONS, body | {"stream": False}), server.begin(COMPLETIONS, body)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        [rank] = ranks_of(server)
        rank.kill()
        assert server.finish(whole).status == 503
        assert "rank 0 died" in events(server.finish(streamed).body)[-1]["error"]["message"]
        assert server.get("/health").status == 503

        last = server.begin(COMPLETIONS, body | {"max_tokens": 200})  # which starts the ranks again
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1, seconds=200)
        [rank] = ranks_of(server)
        server.process.send_signal(signal.SIGTERM)
        parts = [chunk["choices"][0] for chunk in events(server.finish(last).body)]
        assert sum(len(part["token_ids"]) for part in parts) == 200
        assert server.process.wait(60) == 0
        assert not rank.is_running()
    assert "rank 0 died" in log.read_text()
    assert secret not in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.large
def test_the_commands_flags_give_the_name_the_template_and_the_key(folder, tmp_path):
    (tmp_path / "template").write_text("{% for message in messages %}[{{ message.content }}]{% endfor %}")
    flags = ("--served-model-name", "other", "--chat-template", tmp_path / "template", "--api-key", "secret")
    chat = {"model": "other", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with server_as_command(tmp_path / "log", folder, *flags) as server, server.openai("secret") as client:
        assert client.chat.completions.create(**chat).usage.prompt_tokens == len("[a]")
        assert server.post("/v1/chat/completions", chat).status == 401


def visit(server, number):
    """Be one client of the soak: a good one, one with a bad body, or one that leaves at some point."""
    choose = random.Random(number)
    body = {"prompt": [choose.randrange(256) for _ in range(choose.choice([3, 9, 70]))], "logprobs": 1}
    body |= {"max_tokens": choose.randint(1, 4), "n": choose.randint(1, 2), "stream": choose.random() < 0.5}
    kind = choose.choice(["good", "good", "chat", "bad", "bad", "leaves", "leaves later", "half a body"])
    if kind == "good":
        assert server.post(COMPLETIONS, body | {"stop": str(number)}).status == 200
    elif kind == "chat":
        chat = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": 2, "stream": body["stream"]}
        assert server.post("/v1/chat/completions", chat | {"structured_outputs": {"regex": f"{number}+"}}).status == 200
    elif kind == "bad":
        bad_body = choose.choice([b"{", body | {f"field{number}": 1}, body | {"prompt": [-number - 1]}])
        assert server.post(COMPLETIONS, bad_body).status == 400
    elif kind == "half a body":
        server.begin(COMPLETIONS, b'{"prompt"', headers={"content-length": "100"}).close()
    else:
        long_body = body | {"max_tokens": 900, "ignore_eos": True, "stream": body["stream"] or kind == "leaves later"}
        connection = server.begin(COMPLETIONS, long_body)
        if kind == "leaves later":
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        connection.close()


@pytest.mark.large
def test_a_soak_of_10000_requests_leaks_no_page_and_no_memory(folder, tmp_path):
    with server_as_command(tmp_path / "log", folder, "--kv-cache-tokens", 4096) as server:
        before = joined(server.post(COMPLETIONS, SEEDED))
        host = psutil.Process(server.process.pid)

        def use_after(numbers):
            with ThreadPoolExecutor(32) as clients:
                list(clients.map(lambda number: visit(server, number), numbers))
            for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
                wait_until(lambda gauge=gauge: server.metric(f"vllm:{gauge}") == 0)
            return host.memory_info().rss, sum(rank.memory_info().rss for rank in ranks_of(server)), host.num_fds()

        warm_host, warm_ranks, warm_files = use_after(range(3000))
        late_host, late_ranks, late_files = use_after(range(3000, 10_000))
        print(f"host {warm_host:,} to {late_host:,} bytes, ranks {warm_ranks:,} to {late_ranks:,}")
        assert late_host - warm_host < 7000 * 1000  # a request that stayed would hold several kilobytes
        assert late_ranks - warm_ranks < 32 << 20  # the allocator keeps what the largest step so far has needed
        assert late_files <= warm_files + 2
        assert server.metric("samesum:disconnects_total") > 1000
        assert joined(server.post(COMPLETIONS, SEEDED)) == before
    assert "Traceback" not in (tmp_path / "log").read_text()
