"""Where a model's files are: in a folder, or in one commit of a repository on the Hugging Face hub."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, warn
from samesum.core.files import read_json
from samesum.core.progress import progress

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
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
_DOWNLOADS_AT_ONCE = 8


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@dataclass(frozen=True)
class Source:
    """Files are asked for one by one, by name, so a cache that transformers has filled is complete for us too."""

    folder: Path
    repository: str | None = None  # given while the hub answers. The folder is then named for the commit.

    def find_all(self, names: Sequence[str]) -> list[Path | None]:
        """None for a file that the model does not have."""
        if self.repository and (missing := [name for name in names if not (self.folder / name).exists()]):
            _download(self.repository, missing, self.folder.name)
        return [path if (path := self.folder / name).exists() else None for name in names]

    def find(self, name: str) -> Path | None:
        return self.find_all([name])[0]

    def json(self, name: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.find(name)) else None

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


def _download(repository: str, names: Sequence[str], revision: str) -> list[Path]:
    """Those of the files that exist."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from tqdm import tqdm

    with progress(f"downloading {repository}", None, "bytes") as advance:

        class Silent(tqdm):
            def __init__(self, *_: object, **__: object) -> None:
                super().__init__(disable=True)

            def update(self, n: float | None = 1) -> None:
                advance(int(n or 0))

        def fetch(name: str) -> Path | None:
            try:
                return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=Silent))
            except EntryNotFoundError:
                return None
            except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
                raise InputError(f"cannot download {name} of {repository}: {_reason(error)}") from None

        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            return list(filter(None, pool.map(fetch, names)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def on_hub(repository: str, revision: str) -> Source:
    """The commit that `revision` names now, or if the hub does not answer, what the cache holds."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    try:
        get_hf_file_metadata(hf_hub_url(repository, CONFIG, revision=revision))
    except HFValidationError as error:
        raise InputError(f"no model {repository!r}: {_reason(error)}") from None
    except EntryNotFoundError:
        pass
    except Exception as error:
        if isinstance(cached := try_to_load_from_cache(repository, CONFIG, revision=revision), str):
            return Source(Path(cached).parent)
        raise InputError(
            f"no model {repository!r}: it is no folder, and the Hugging Face hub said: {_reason(error)}"
        ) from None
    for name in (CONFIG, ADAPTER_CONFIG):  # an adapter is found too, so that it is refused by name
        for path in _download(repository, [name], revision):
            return Source(path.parent, repository)
    raise InputError(f"{repository} has no {CONFIG} at {revision}")
