"""The adapters that an engine has loaded, by name."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.peft_config import PeftConfig
from samesum.core.adapters.peft_sources import PeftAdapter, find_adapter, in_folder, in_memory
from samesum.core.adapters.peft_tensors import largest_rank, read_adapter, rounded
from samesum.core.adapters.versions import LEARNED, AdapterVersion
from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.model.source import Source
from samesum.core.model.spec import ModelSpec
from samesum.core.settings.sampling_params import AdapterChoice
from samesum.core.settings.settings import Settings
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.trained_context import CONTEXT_ATTRIBUTE, saved_context, warn_of_other_angles


class _NamedAdapter(NamedTuple):
    version: AdapterVersion
    config: PeftConfig  # for a state dict that later replaces it


def named_sources(modules: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """Return the adapters of --lora-modules by name. They are given as NAME=PATH, or in Python also as a mapping."""
    if isinstance(modules, Mapping):
        return dict(modules)
    sources: dict[str, Any] = {}
    for module in modules if isinstance(modules, list | tuple) else [modules] if modules else []:
        name, _, path = str(module).partition("=")
        if not (name and path):
            raise InputError(f"--lora-modules is {module!r:.80}; give NAME=FOLDER, or NAME=org/name for the hub")
        if name in sources:
            raise InputError(f"--lora-modules names {name} twice; give each adapter its own name")
        sources[name] = path
    return sources


def require_room_for_rank(rank: int, settings: Settings) -> None:
    """Refuse an adapter whose rank the slots have no room for."""
    if rank > settings.max_lora_rank:
        raise InputError(f"the adapter's rank is {rank}, and max_lora_rank is {settings.max_lora_rank}; raise that")


class NamedAdapters:
    """Checks adapters against a model, keeps them on the host, and says which one a request runs with.

    `default` is the adapter of a request that names none. With `is_cut`, the model has only its first layers.
    `next_weight_version` numbers an adapter that replaces another.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        tokenizer: Tokenizer,
        *,
        is_cut: bool,
        next_weight_version: Callable[[], int],
    ) -> None:
        self._next_weight_version = next_weight_version
        self._spec = spec
        self._tokenizer = tokenizer
        self._settings = settings
        self._is_cut = is_cut
        self._by_name: dict[str, _NamedAdapter] = {}
        self.default: AdapterVersion | None = None

    @property
    def names(self) -> list[str]:
        """Return the names of the loaded adapters."""
        return list(self._by_name)

    def version_of(self, adapter: Adapter) -> AdapterVersion:
        """Return a copy of an adapter in the model's dtype, as a version for requests, or refuse it."""
        require_room_for_rank(largest_rank(adapter), self._settings)
        return AdapterVersion.of(rounded(adapter, self._settings.dtype))

    def _warn_of_template(self, name: str, folder: Source) -> None:
        """Warn if an adapter was saved with a chat template that its requests will not get."""
        if (template := folder.chat_template()) and template != self._tokenizer.saved_template():
            warn(
                f"adapter {name} has a chat template of its own, and chats get the model's; "
                "give it as chat_template, or open the adapter as the model"
            )

    def _open(self, name: str, source: Any, lora: object, revision: str | None) -> PeftAdapter:
        if isinstance(source, str | os.PathLike):
            if lora is not None:
                raise InputError("a folder has its own settings; drop lora")
            folder = find_adapter(source, revision)
            adapter = in_folder(folder)
            self._warn_of_template(name, folder)
            warn_of_other_angles(f"adapter {name}", saved_context(folder, self._spec), self._spec)
            return adapter
        if revision is not None:
            raise InputError("only an adapter on the hub has a revision; drop it")
        warn_of_other_angles(f"adapter {name}", getattr(source, CONTEXT_ATTRIBUTE, None), self._spec)
        replaced = self._by_name.get(name)
        return in_memory(source, lora, fallback=replaced.config if replaced else None)

    def load(self, name: str, source: Any, *, lora: object = None, revision: str | None = None) -> AdapterVersion:
        """Load an adapter under a name, in place of any that had it, and return it. A refusal changes nothing."""
        if not (name and isinstance(name, str)):
            raise InputError(f"the adapter's name is {name!r:.40}; give a name first, and then its folder or tensors")
        if self.default == LEARNED and self._settings.max_loras == 1:
            raise InputError("the adapter that is being learned has the only slot; give max_loras=2 to load others")
        with placed(f"adapter {name}"):
            config, tensors = self._open(name, source, lora, revision)
            adapter = read_adapter(tensors, config, self._spec, is_cut=self._is_cut)
            version = self.version_of(adapter)
        weight_version = self._next_weight_version() if name in self._by_name else 0
        place = str(source) if isinstance(source, str | os.PathLike) else None
        version = replace(version, name=name, weight_version=weight_version, source=place)
        self._by_name[name] = _NamedAdapter(version, config)
        return version

    def _unknown(self, name: object) -> InputError:
        names = self.names
        remedy = f"use {some_of(names, 8)}" if names else "load it with load_adapter or --lora-modules"
        return InputError(f"there is no adapter {name!r:.80}; {remedy}")

    def unload(self, name: str) -> None:
        """Forget a name. Requests that already have its adapter keep it until they end."""
        if not isinstance(name, str) or self._by_name.pop(name, None) is None:
            raise self._unknown(name)

    def chosen(self, choice: AdapterChoice) -> AdapterVersion | None:
        """Return the version that a name stands for now. None gives the default, and False the base model."""
        if choice is None:
            return self.default
        if choice is False:
            return None
        if (named := self._by_name.get(choice)) is None:
            raise self._unknown(choice)
        return named.version
