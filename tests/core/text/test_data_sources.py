"""Every kind of file, folder and data set gives the examples that the same rows give as JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import pickle
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from samesum import InputError
from tests.core.text import grid
from tests.core.text.grid import CHAT, TOOL_CHAT, Model, call

# Each column holds only values that a guess at its type would change.
LOOKALIKES = [
    [{"prompt": "007", "completion": "1.50"}, {"prompt": "010", "completion": "1e3"}],
    [{"prompt": "None", "completion": "true"}, {"prompt": "NA", "completion": "False"}],
    [{"prompt": "2024-01-02", "completion": "2024-01-02T03:04:05"}],
    [{"prompt": 'a, "b";\tc', "completion": " é\n\nd "}, {"prompt": "null", "completion": ""}],
]
ROWS = LOOKALIKES[0]
CHATS = [{"messages": TOOL_CHAT}, {"messages": CHAT}, {"messages": [CHAT[0], call({"b": "x"})]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), template=grid.WITH_TOOLS)


@pytest.fixture(autouse=True)
def _the_library_stays_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        writer.writerow({name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()})
    return text.getvalue().encode("utf-8-sig")


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


WRITERS = {
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "jsonl": json_lines,
    "jsonl.gz": lambda rows: gzip.compress(json_lines(rows)),
    "jsonl.zst": lambda rows: pyarrow.compress(json_lines(rows), "zstd", asbytes=True),
    "csv": table,
    "de.csv": lambda rows: table(rows, ";"),
    "csv.bz2": lambda rows: bz2.compress(table(rows)),
    "tsv": lambda rows: table(rows, "\t"),
    "parquet": parquet,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_keeps_text_as_text_and_chats_as_they_were(model, tmp_path, suffix):
    path = tmp_path / f"data [1].{suffix}"
    for rows in (*LOOKALIKES, CHATS, [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]):
        path.write_bytes(WRITERS[suffix](rows))
        assert model.read(path) == model.examples(*rows)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "csv", "parquet"])
def test_a_folder_gives_its_splits_and_keeps_text_as_text(model, tmp_path, suffix):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, rows in zip(("train-0", "train-1", "test"), LOOKALIKES, strict=False):
        (folder / f"{name}.{suffix}").write_bytes(WRITERS[suffix](rows))
    assert model.read(folder) == model.examples(*LOOKALIKES[0], *LOOKALIKES[1])
    assert model.read(folder, split="test") == model.examples(*LOOKALIKES[2])
    with pytest.raises(InputError, match="no split 'dev'; it has train, test"):
        model.read(folder, split="dev")


def test_what_the_library_saved_is_read(model, tmp_path):
    dataset = datasets.Dataset.from_list(CHATS)
    dataset.to_parquet(tmp_path / "chats.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    [arrow] = tmp_path.glob("saved/train/*.arrow")
    for source in (tmp_path / "chats.parquet", tmp_path / "saved", tmp_path / "saved/train", arrow):
        assert model.read(source) == model.examples(*CHATS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve a folder as the data set `someone/data`, from a small server of our own, and give that folder."""
    folder = tmp_path / "repository"
    folder.mkdir()
    commit = "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def contents(self):
            path = urlparse(self.path).path
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            files = [{"type": "file", "path": name, "size": size, "oid": ""} for name, size in sizes.items()]
            if path.startswith("/datasets/someone/data/resolve/") and Path(path).name in sizes:
                return (folder / Path(path).name).read_bytes()
            if path.startswith("/api/datasets/someone/data/") and Path(path).name in ("main", commit):
                return json.dumps({"id": "someone/data", "sha": commit} if "/revision/" in path else files).encode()
            return json.dumps({"id": "someone/data", "sha": commit}).encode() if path.endswith("one/data") else b""

        def do_HEAD(self):
            contents = self.contents()
            self.send_response(200 if contents else 404)
            self.send_header(*(("ETag", zlib.crc32(contents)) if contents else ("X-Error-Code", "EntryNotFound")))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", len(contents))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.contents())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for module, name, value in (
            (constants, "ENDPOINT", address),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache")),
            (constants, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_ENDPOINT", address),
            (datasets.config, "HF_HUB_OFFLINE", False),
            # These two would ask other hosts.
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
            (datasets.config, "USE_PARQUET_EXPORT", False),
        ):
            monkeypatch.setattr(module, name, value)
        yield folder
        server.shutdown()


def test_a_data_set_on_the_hub_is_read_by_name_and_subset(model, hub):
    (hub / "a.jsonl").write_bytes(json_lines(LOOKALIKES[2]))
    (hub / "b.jsonl.gz").write_bytes(WRITERS["jsonl.gz"](ROWS))
    subsets = "- {config_name: a, data_files: a.jsonl, default: true}\n- {config_name: b, data_files: b.jsonl.gz}"
    (hub / "README.md").write_text(f"---\nconfigs:\n{subsets}\n---\n")
    assert model.read("someone/data") == model.examples(*LOOKALIKES[2])
    assert model.read("someone/data:b") == model.examples(*ROWS)
    with pytest.raises(InputError, match="cannot read someone/data:c"):
        model.read("someone/data:c")


def test_a_space_after_each_comma_is_no_part_of_a_cell_if_the_header_has_it_too(model, tmp_path):
    for header, completion in (("prompt, completion", "b"), ("prompt,completion", " b")):
        (tmp_path / "data.csv").write_text(f"{header}\na, b\n")
        assert model.read(tmp_path / "data.csv") == model.examples({"prompt": "a", "completion": completion})


def test_standard_input_and_lines_of_text_are_read(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json_lines(ROWS))))
    assert model.read("-") == model.examples(*ROWS)
    (tmp_path / "lines.txt").write_text("the cat\n\n007\n")
    assert model.read(tmp_path / "lines.txt") == model.examples({"text": "the cat"}, {"text": "007"})


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("data.pkl", pickle.dumps(ROWS), "pkl is not supported"),
        ("data.parquet", b"PAR1", "cannot read .*data.parquet"),
        ("data.jsonl.gz", gzip.compress(json_lines(ROWS))[:-12], "cannot read .*data.jsonl.gz"),
        ("data.csv", b"prompt,completion\na,b\nc\n", "line 3: 1 cells under 2 columns"),
        ("data.csv", b"prompt,completion,prompt\na,b,c\n", "two columns"),
        ("data.jsonl", b"", "holds no examples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(model, tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        model.read(tmp_path / name)


def test_a_folders_script_is_not_run(model, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/data.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="cannot read"):
        model.read(tmp_path / "data")
    assert not (tmp_path / "ran").exists()


def test_json_needs_no_extra_and_the_rest_says_what_to_install(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert len(model.examples(*ROWS)) == 2
    (tmp_path / "data.parquet").write_bytes(parquet(ROWS))
    for source in (tmp_path / "data.parquet", "someone/data"):
        with pytest.raises(InputError, match="pip install datasets"):
            model.read(source)
    with pytest.raises(InputError, match="No such file"):
        model.read("missing/data.jsonl")


@pytest.mark.parametrize(
    ("read", "unread"), [(["chat_train.jsonl"], "more/math.jsonl"), (["a.jsonl", "c.jsonl"], "b.csv")]
)
def test_a_folders_files_in_no_split_are_named(model, tmp_path, read, unread):
    folder = tmp_path / "data"
    (folder / "more").mkdir(parents=True)
    for name in (*read, ".hidden.jsonl", "README.md"):
        (folder / name).write_bytes(json_lines(ROWS))
    (folder / unread).write_bytes(WRITERS[unread.partition(".")[2]](ROWS))
    with pytest.warns(UserWarning, match=f"belong to no split, and are not read: {unread};"):
        assert model.read(folder) == model.examples(*ROWS * len(read))


def test_a_cell_that_is_a_json_list_of_messages_is_read_as_messages(model, tmp_path):
    rows = [
        {"prompt": CHAT[:1], "completion": CHAT[1:2]},
        {"prompt": CHAT[:1], "completion": "[1, 2]"},
        {"prompt": "[]", "completion": '[{"role": "cook"}]'},
    ]
    path = tmp_path / "data.csv"
    path.write_bytes(table(rows))
    assert model.read(path) == model.examples(*rows)
    path.write_bytes(table([{"prompt": repr(CHAT[:1]), "completion": "a"}]))
    with pytest.raises(InputError, match="Python's notation"):
        model.read(path)


def test_a_badly_quoted_cell_is_refused_with_a_remedy_that_works(model, tmp_path):
    path = tmp_path / "data.tsv"
    path.write_text('prompt\tcompletion\n"Hi" he said\t"Hello"\n')
    with pytest.raises(InputError, match=r'line 2: .* as in """Hi"" he said"'):
        model.read(path)
    path.write_text('prompt\tcompletion\n"""Hi"" he said"\t"Hello"\n')
    assert model.read(path) == model.examples({"prompt": '"Hi" he said', "completion": "Hello"})
