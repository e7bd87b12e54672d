"""Opens what the `model` option names: a model, or a PEFT adapter together with its base model."""

from dataclasses import replace
from typing import NamedTuple

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.peft_config import PeftConfig
from samesum.core.adapters.peft_sources import base_model, in_folder
from samesum.core.adapters.peft_tensors import largest_rank, read_adapter
from samesum.core.errors import placed
from samesum.core.model.checkpoint import Checkpoint, IsAdapterError
from samesum.core.model.source import VOCABULARIES, Source
from samesum.core.settings.settings import Settings
from samesum.core.text.tokenizer import Tokenizer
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


def open_model(options: Options) -> OpenedModel:
    """Check the options and open their model. For a PEFT adapter, that is the base model that its config names."""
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
    settings = with_room_for_rank(settings, options, largest_rank(terms))
    return OpenedModel(checkpoint, settings, DefaultAdapter(source, config, terms))
