"""Small models for the server's tests, and servers on loopback: in a thread, or as the command."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple

import numpy as np

from samesum.loaded import LoadedModel
from samesum.options import Options
from tests.checkpoints import FIELDS, save_small
from tests.commands import ENVIRONMENT

NAME = "small"
END = "<|im_end|>"
CALL = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
# What the scripted model says after each token. It thinks and calls a tool, and answers once that has replied.
SCRIPT = {
    "<|turn|>": "<think>",
    "<think>": "Let me add.",
    "Let me add.": "</think>",
    "</think>": "<tool_call>",
    "<tool_call>": CALL,
    CALL: "</tool_call>",
    "<|answer|>": "The sum",
    "The sum": " is 5.",
}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    'Call them as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call><|im_end|>\n{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<|answer|>' if messages[-1].role == 'tool' else '<|turn|>' }}{% endif %}"
)


def _save_tokenizer(folder):
    """Save a tokenizer that has a token for each byte and for each part of the script, and return it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|im_start|>", "<|turn|>", "<|answer|>"])
    tokenizer.add_tokens(list(dict.fromkeys(SCRIPT.values())))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE).save_pretrained(folder)
    return tokenizer


def save_chat_model(folder, *, scripted=False, **fields):
    """Save a small model that can chat. Its weights are dummy ones, or make it follow `SCRIPT` and otherwise end."""
    tokenizer = _save_tokenizer(folder)
    vocabulary = tokenizer.get_vocab_size()
    end = tokenizer.token_to_id(END)
    fields = {"vocab_size": vocabulary, "max_position_embeddings": 1024, "eos_token_id": end} | fields
    if not scripted:
        return save_small(folder, **fields)
    width = FIELDS["hidden_size"]
    embedding = np.zeros((vocabulary, width), "f4")
    head = np.zeros((vocabulary, width), "f4")
    embedding[:, 0] = 1
    head[end, 0] = 4
    for column, (token, following) in enumerate(SCRIPT.items(), 1):
        embedding[tokenizer.token_to_id(token)] = np.eye(width)[column]
        head[tokenizer.token_to_id(following), column] = 4
    weights = {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": head,
        "model.norm.weight": np.ones(width, "f4"),
        "model.layers.0.self_attn.o_proj.weight": np.zeros((width, 9 * FIELDS["head_dim"]), "f4"),
        "model.layers.0.mlp.down_proj.weight": np.zeros((width, FIELDS["intermediate_size"]), "f4"),
    }
    return save_small(folder, weights, num_hidden_layers=1, **fields)


def wait_until(condition, seconds=60):
    """Return once `condition()` is true, and fail if that takes too long."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Reply(NamedTuple):
    """A response, whose body is parsed if it is JSON."""

    status: int
    body: Any


class Client:
    """Sends plain HTTP to a server on loopback."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def begin(self, path, body=None, *, method="POST", headers=None):
        """Send a request, and return its connection without waiting for the response."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    @staticmethod
    def finish(connection):
        """Read a connection's response, and close it."""
        with closing(connection):
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return Reply(response.status, json.loads(text) if is_json else text)

    def post(self, path, body=None, **options):
        return self.finish(self.begin(path, body, **options))

    def get(self, path, **options):
        return self.post(path, method="GET", **options)

    def complete(self, **body):
        """Return the body of a completion that must succeed."""
        reply = self.post("/v1/completions", body)
        assert reply.status == 200, reply.body
        return reply.body

    def metric(self, name):
        """Return the sum of a metric's samples."""
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics").body, re.M)
        assert values, name
        return sum(map(float, values))

    def openai(self, key="none"):
        """Return OpenAI's own client, aimed at this server."""
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)


def events(text):
    """Return the JSON of each event of a stream, which must have its proper end."""
    *bodies, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert last == "[DONE]"
    return list(map(json.loads, bodies))


@contextmanager
def server_in_thread(folder, options=None, **settings):
    """Serve a model from this process, and give a client whose `state` is the server's."""
    from samesum.server import running
    from samesum.server.protocol.served import ServedModel
    from samesum.server.settings import ServerSettings
    from samesum.server.state import ServerState
    from samesum.serving_loop import ServingLoop

    server_settings = ServerSettings(port=0, shutdown_timeout=0, **settings)
    model = LoadedModel(Options(model=str(folder), device="cpu", **options or {}))
    with closing(model), running.bound_socket(server_settings) as bound:
        served = ServedModel(model, [NAME])
        running.load_for_serving(model)
        with ServingLoop(model) as loop:
            client = Client(bound.getsockname()[1])
            client.state = ServerState(served, loop, server_settings)
            server = running.HttpServer(client.state)
            thread = threading.Thread(target=server.run, args=([bound],))
            thread.start()
            try:
                wait_until(lambda: server.started)
                yield client
            finally:
                server.should_exit = True
                thread.join()


@contextmanager
def server_as_command(log, *arguments):
    """Run `samesum serve` with its output in the file `log`, and give a client whose `process` is the server's."""
    command = [sys.executable, "-m", "samesum", "serve", *map(str, arguments), "--device", "cpu", "--port", "0"]
    with log.open("w") as output, subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: "serving" in log.read_text() or process.poll() is not None, seconds=300)
            address = re.search(r"on http://127.0.0.1:(\d+)", log.read_text())
            assert address, log.read_text()
            client = Client(int(address[1]))
            client.process = process
            yield client
        finally:
            process.kill()
