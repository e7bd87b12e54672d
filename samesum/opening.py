"""Opens what the `model` option names: a model, or a PEFT adapter together with its base model."""

from dataclasses import replace
from typing import NamedTuple

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.peft_config import PeftConfig
from samesum.core.adapters.peft_sources import base_model, in_folder
from samesum.core.adapters.peft_tensors import largest_rank, read_adapter
from samesum.core.errors import placed, warn
from samesum.core.model.checkpoint import Checkpoint, IsAdapterError
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.source import VOCABULARIES, Source
from samesum.core.settings.settings import Settings
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.base_model import base_digest
from samesum.core.training.contents import GENERATION_CONFIG
from samesum.core.training.saved import base_digest_in
from samesum.options import Options


class DefaultAdapter(NamedTuple):
    """The adapter that the `model` option named, with the values that it has in its file."""

    source: Source
    config: PeftConfig
    terms: Adapter


class OpenedModel(NamedTuple):
    """A checked model with the settings to run it with. No weight of the model has been read."""

    checkpoint: Checkpoint
    settings: Settings
    adapter: DefaultAdapter | None = None

    def tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer, or the adapter's if it was saved with one, which may have another template."""
        if self.adapter and any(self.adapter.source.find_all(VOCABULARIES)):
            return Tokenizer(replace(self.checkpoint, source=self.adapter.source))
        return Tokenizer(self.checkpoint)


def with_room_for_rank(settings: Settings, options: Options, rank: int) -> Settings:
    """Return the settings with slots that hold an adapter of this rank, unless the user has set `max_lora_rank`."""
    if options.max_lora_rank is not None:
        return settings
    return replace(settings, max_lora_rank=max(settings.max_lora_rank, rank))


def open_model(options: Options, *, checks_base: bool = True) -> OpenedModel:
    """Check the options and open their model. For a PEFT adapter, that is the base model that its config names.

    With `checks_base`, it warns if a trainer saved the adapter, and had another base model.
    """
    try:
        return OpenedModel(*options.resolve())
    except IsAdapterError as error:
        source = error.source
    with placed(str(options.model)):
        config, tensors = in_folder(source)
        name, revision = base_model(source)
    with placed(f"the base model of {options.model}"):
        checkpoint, settings = replace(options, model=name, revision=revision).resolve()
    with placed(str(options.model)):
        terms = read_adapter(tensors, config, checkpoint.spec, is_cut=options.layers is not None)
        if source.find(GENERATION_CONFIG):  # a trainer lists there the end tokens that it has taught
            checkpoint = replace(checkpoint, generation=GenerationDefaults.read(source, checkpoint.fields))
    if checks_base and (digest := base_digest_in(source.folder)) and digest != base_digest(checkpoint):
        warn(f"{options.model} was trained on other weights than {name} has now, or with other --layers or --seed")
    settings = with_room_for_rank(settings, options, largest_rank(terms))
    return OpenedModel(checkpoint, settings, DefaultAdapter(source, config, terms))
