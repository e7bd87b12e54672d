"""Where a model's files are: in a folder, or in one commit of a repository on the Hugging Face hub."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, some_of, warn
from samesum.core.files import read_json, read_text
from samesum.core.progress import progress

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# What to fetch from the hub, so that a tokenizer loads offline. Saving one is left to transformers.
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates"  # a folder

DownloadCheck = Callable[[str, int], object]  # takes a repository and a count of bytes, and may raise InputError
_download_check: ContextVar[DownloadCheck | None] = ContextVar("download_check", default=None)


def _reason(error: Exception) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


@dataclass(frozen=True)
class Source:
    """A model's folder, into which missing files are downloaded if the model is on the hub.

    Files are looked up by name, so a cache that transformers has filled is complete for us too.
    """

    folder: Path
    repository: str | None = None  # set only if the hub answers. The folder's name is then the commit.

    def find_all(self, names: Sequence[str]) -> list[Path | None]:
        """Return the path of each file, downloaded if need be, or None for one that the model does not have."""
        paths = [self.folder / name for name in names]
        if self.repository and (missing := [name for name in names if not (self.folder / name).exists()]):
            _download(self.repository, missing, self.folder.name)
        return [path if path.exists() else None for path in paths]

    def find(self, name: str) -> Path | None:
        """Return the path of one file, as `find_all` does."""
        return self.find_all([name])[0]

    def json(self, name: str) -> dict[str, Any] | None:
        """Return the contents of a JSON file, or None if the model does not have it."""
        return read_json(path) if (path := self.find(name)) else None

    def chat_template(self) -> Any:
        """Return the chat template as the files hold it, without loading a tokenizer, or None if they hold none."""
        if path := self.find("chat_template.jinja"):
            return read_text(path)
        return (self.json("tokenizer_config.json") or {}).get("chat_template")

    def fetch_tokenizer(self) -> None:
        """Download the tokenizer's files that the folder lacks, its named chat templates included."""
        if self.repository:
            self.find_all([*TOKENIZER_FILES, *_named_templates(self.repository, self.folder.name)])


def _named_templates(repository: str, revision: str) -> list[str]:
    """List the paths of a repository's named chat templates. Most repositories have none."""
    from huggingface_hub import list_repo_tree
    from huggingface_hub.errors import EntryNotFoundError

    try:
        paths = [entry.path for entry in list_repo_tree(repository, NAMED_TEMPLATES, revision=revision)]
    except EntryNotFoundError:
        return []
    except Exception as error:  # a mirror may serve files and no lists, and transformers goes on there too
        warn(f"cannot look for named chat templates of {repository}: {_reason(error)}")
        return []
    return [path for path in paths if path.endswith(".jinja")]


def _silent_bar_class(advance: Callable[[int], object]) -> Any:
    """Return a progress bar class for the hub client that prints nothing, and reports bytes to `advance`."""
    from tqdm import tqdm

    class SilentBar(tqdm):
        # The client also makes a bar for files, and some releases make two for the same bytes. Only the newest bar of
        # bytes is counted.
        counted: "SilentBar | None" = None

        def __init__(self, iterable: Any = None, *_: object, unit: str = "", **__: object) -> None:
            super().__init__(iterable, disable=True)
            if unit == "B":
                SilentBar.counted = self

        def update(self, n: float | None = 1) -> None:
            if self is SilentBar.counted:
                advance(int(n or 0))

    return SilentBar


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the hub client's warning that a repository has none of the named files, many of which are optional."""
    return not record.getMessage().startswith("No files matched")


@contextmanager
def checking_downloads(check: DownloadCheck) -> Iterator[None]:
    """Call `check` before each download that this thread makes in the block."""
    token = _download_check.set(check)
    try:
        yield
    finally:
        _download_check.reset(token)


def _size_on_hub(repository: str, names: Sequence[str], revision: str) -> int:
    """Return the bytes of those of the named files that the repository has."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    size = 0
    for name in names:
        # Mirrors report a missing file in their own ways. The download makes the same request, and judges its failure.
        with suppress(Exception):
            size += get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).size or 0
    return size


def _download(repository: str, names: Sequence[str], revision: str) -> list[Path]:
    """Download those of the named files that the repository has, and return their paths."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    logging.getLogger(snapshot_download.__module__).addFilter(_is_worth_logging)
    if check := _download_check.get():
        check(repository, _size_on_hub(repository, names, revision))
    paths = []
    with progress(f"downloading {repository}", None, "bytes") as advance:
        bar_class = _silent_bar_class(advance)
        if len(names) > 1:
            patterns = [glob.escape(name) for name in names]
            with _reporting_failure(repository, some_of(names)):
                snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=bar_class)
        # `snapshot_download` fetches files in parallel. But where the hub does not list them, as on some mirrors, it
        # fetches none and raises no error. So each file is also asked for by name, which is free if it has arrived.
        for name in names:
            with _reporting_failure(repository, name), suppress(EntryNotFoundError):
                paths.append(Path(hf_hub_download(repository, name, revision=revision, tqdm_class=bar_class)))
    return paths


@contextmanager
def _reporting_failure(repository: str, files: str) -> Iterator[None]:
    """Turn a failed download of `files` into an `InputError`."""
    try:
        yield
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise InputError(f"cannot download {files} of {repository}: {_reason(error)}") from None


def is_hub_name(name: str) -> bool:
    """Say whether a name has the form org/model, and cannot be meant as a path."""
    path = Path(name).expanduser()
    return name.count("/") == 1 and not (name.startswith((".", "/", "~")) or path.exists() or path.suffix == ".json")


def on_hub(repository: str, revision: str) -> Source:
    """Return the source for the commit that `revision` names now, or for the cached one if the hub does not answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    try:
        get_hf_file_metadata(hf_hub_url(repository, CONFIG, revision=revision))
    except HFValidationError as error:
        raise InputError(f"no model {repository!r}: {_reason(error)}") from None
    except EntryNotFoundError:  # the hub answers, and the repository may hold an adapter
        pass
    except Exception as error:
        for name in (CONFIG, ADAPTER_CONFIG):
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
                return Source(Path(cached).parent)
        raise InputError(
            f"no model {repository!r}: it is no folder, and the Hugging Face hub said: {_reason(error)}"
        ) from None
    for name in (CONFIG, ADAPTER_CONFIG):
        if paths := _download(repository, [name], revision):
            return Source(paths[0].parent, repository)
    raise InputError(f"{repository} has no {CONFIG} at {revision}")
