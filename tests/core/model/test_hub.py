"""Models by hub name, from a small server of our own, and then from the cache alone."""

import hashlib
import json
import logging
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub.hf_api
import pytest
import transformers
from huggingface_hub import constants

from samesum import Engine, InputError
from samesum.core.model import source
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.base_model import base_fields
from samesum.engine import loaded_model
from samesum.verify import downloads, verify_results
from tests.adapter_files import save_random_adapter
from tests.checkpoints import random_model, save_tokenizer

NAME, COMMIT = "someone/model", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the repository's folder, and the names of the files that were downloaded."""
    folder, downloaded = tmp_path / "repository", []
    random_model(vocab_size=100).save_pretrained(folder, max_shard_size="300KB")
    (save_tokenizer(folder) / "trainer_state.json").write_text("{}")

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.split("/", 5)[-1]
            found = self.path.startswith(tuple(f"/{NAME}/resolve/{x}/" for x in ("main", COMMIT))) and path.is_file()
            self.contents = path.read_bytes() if found else b""
            if self.path.startswith(f"/api/models/{NAME}"):
                url = urlparse(self.path)
                listed = folder.joinpath(*unquote(url.path).split("/")[7:]) if "/tree/" in url.path else folder
                sizes = {str(x.relative_to(folder)): x.stat().st_size for x in listed.rglob("*") if x.is_file()}
                files = [{"type": "file", "path": x, "rfilename": x, "size": n, "oid": ""} for x, n in sizes.items()]
                about = files if "/tree/" in url.path else {"id": NAME, "sha": COMMIT, "siblings": files}
                found = listed.is_dir() and not (folder / "UNLISTED").exists()
                self.contents = json.dumps(about).encode() if found else b""
            self.send_response(200 if found else 404)
            headers = {"ETag": hashlib.sha1(self.contents).hexdigest()} if found else {"X-Error-Code": "EntryNotFound"}
            for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(self.contents)}).items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            downloaded.append(self.path.split("/", 5)[-1])
            self.wfile.write(self.contents)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield folder, downloaded
        server.shutdown()


def weights_of(model):
    checkpoint = open_checkpoint(model)
    return {name: checkpoint.read(name, "float32").tobytes() for name in checkpoint.files}


def test_what_we_fetched_in_silence_serves_offline(hub, monkeypatch, capfd):
    folder, downloaded = hub
    capfd.readouterr()
    assert weights_of(NAME) == weights_of(folder) and "trainer_state.json" not in downloaded
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights_of(NAME) == weights_of(folder)
    assert Engine(NAME, device="cpu").encode("the cat") == Engine(folder, device="cpu").encode("the cat")


def test_optional_files_that_a_repository_lacks_bring_no_warning(hub, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    assert source._download(NAME, ["tokenizer.model", "added_tokens.json"], "main") == []
    assert "No files matched" not in caplog.text


def test_named_templates_are_fetched_and_serve_offline(hub, monkeypatch):
    save_tokenizer(hub[0], chat_template={"default": "{{ 'the' }}", "tool_use": "{{ tools[0].name }}"})
    open_checkpoint(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tokenizer = Tokenizer(open_checkpoint(NAME))
    assert tokenizer.apply_template([{"role": "user", "content": ""}], tools=[{"name": "cat"}]) == "cat"


def test_what_transformers_fetched_serves_offline(hub, monkeypatch):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights_of(NAME) == weights_of(hub[0])


def test_the_files_that_change_a_model_are_looked_for_on_the_hub_too(hub):
    folder, downloaded = hub
    fields = json.loads((folder / "config.json").read_text())
    (folder / "model.safetensors.index.json").rename(folder / (index := "mine.safetensors.index.json"))
    (folder / "config.json").write_text(json.dumps(fields | {"transformers_weights": index}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert open_checkpoint(NAME, load_format="dummy").generation.end_tokens == (5, 6)
    assert not any("safetensors" in name for name in downloaded)
    assert weights_of(NAME) == weights_of(folder)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_refused_before_any_weights_are_fetched(hub, alone):
    folder, downloaded = hub
    (folder / "adapter_config.json").write_text("{}")
    if alone:
        (folder / "config.json").unlink()
    with pytest.raises(InputError, match="adapter"):
        open_checkpoint(NAME)
    assert not any("safetensors" in name for name in downloaded)


def test_an_adapter_loads_by_its_name_and_then_offline(hub, tmp_path, monkeypatch):
    folder, _ = hub
    base = folder.rename(tmp_path / "base")
    save_random_adapter(folder, base, seed=0, r=2)
    expected = loaded_model(Engine(folder, device="cpu")).adapters.default
    assert loaded_model(Engine(NAME, device="cpu")).adapters.default == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert loaded_model(Engine(base, device="cpu", lora_modules={"a": NAME})).adapters.chosen("a") == expected


def test_a_new_adapter_names_the_commit_of_its_base_model(hub):
    assert base_fields(open_checkpoint(NAME)) == {"base_model_name_or_path": NAME, "revision": COMMIT}


def test_a_revision_is_asked_for_by_name(hub):
    assert open_checkpoint(NAME, revision=COMMIT).folder.name == COMMIT
    with pytest.raises(InputError, match="has no config"):
        Engine(NAME, revision="step-100")
    with pytest.raises(InputError, match="--revision is for a model on the hub"):
        Engine(hub[0], revision="step-100")


@pytest.mark.parametrize("lists_files", [True, False])
def test_each_file_is_fetched_and_counted_once_even_from_a_mirror_that_lists_none(hub, monkeypatch, lists_files):
    folder, downloaded = hub
    if not lists_files:
        (folder / "UNLISTED").touch()
    amounts = []
    monkeypatch.setattr(source, "progress", lambda *_: nullcontext(amounts.append))
    assert weights_of(NAME) == weights_of(folder)
    files = [folder / name for name in downloaded if (folder / name).is_file()]
    assert len(files) == len(set(files)) and folder / "tokenizer.json" in files
    assert sum(amounts) == sum(path.stat().st_size for path in files)


def test_verify_downloads_a_large_model_only_if_the_user_names_it(hub, monkeypatch):
    _, downloaded = hub
    monkeypatch.setattr(downloads, "MOST_UNASKED_BYTES", 100_000)
    origin = {"model": NAME, "layers": 1, "config": "", "weights": "", "dtype": "bfloat16"}
    score = {"token_ids": [1, 2], "logprobs": [-1.0], "origin": origin | {"invariance": "full", "arithmetic": "exact"}}
    with pytest.raises(InputError, match=f"to allow it, give --model {NAME}$"):
        verify_results([score])
    assert not any(name.endswith(".safetensors") for name in downloaded)
    assert verify_results([score], model=NAME).unchecked
    assert any(name.endswith(".safetensors") for name in downloaded)
