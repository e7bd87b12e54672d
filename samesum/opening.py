"""Opens what the `model` option names: a model, or a PEFT adapter together with its base model."""

from dataclasses import replace
from typing import NamedTuple

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.peft_config import PeftConfig
from samesum.core.adapters.peft_sources import base_model, in_folder
from samesum.core.adapters.peft_tensors import largest_rank, read_adapter
from samesum.core.errors import placed, warn
from samesum.core.model.checkpoint import Checkpoint, IsAdapterError
from samesum.core.model.context import takes_long_angles, with_context
from samesum.core.model.generation import GenerationDefaults
from samesum.core.model.source import ADAPTER_CONFIG, VOCABULARIES, Source
from samesum.core.settings.settings import Settings
from samesum.core.text.tokenizer import Tokenizer
from samesum.core.training.base_model import base_digest
from samesum.core.training.contents import GENERATION_CONFIG
from samesum.core.training.saved import base_digest_in, options_in
from samesum.core.training.trained_context import saved_context, warn_of_other_angles
from samesum.options import Options


class DefaultAdapter(NamedTuple):
    """The adapter that the `model` option named, with the values that it has in its file."""

    source: Source
    config: PeftConfig
    terms: Adapter


class OpenedModel(NamedTuple):
    """A checked model with the settings to run it with. No weight of the model has been loaded."""

    checkpoint: Checkpoint
    settings: Settings
    layers: int | None  # those that the model is cut to, if it is
    adapter: DefaultAdapter | None = None
    base_digest: str | None = None  # if opening has computed it, to check an adapter's base model

    def tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer. One that was saved with the adapter goes first, and so does a chat template."""
        if self.adapter is None:
            return Tokenizer(self.checkpoint)
        if any(self.adapter.source.find_all(VOCABULARIES)):
            return Tokenizer(replace(self.checkpoint, source=self.adapter.source))
        if template := self.adapter.source.chat_template():
            return Tokenizer(self.checkpoint, chat_template=template)
        return Tokenizer(self.checkpoint)


def with_room_for_rank(settings: Settings, options: Options, rank: int) -> Settings:
    """Return the settings with slots that hold an adapter of this rank, unless the user has set `max_lora_rank`."""
    if options.max_lora_rank is not None:
        return settings
    return replace(settings, max_lora_rank=max(settings.max_lora_rank, rank))


def _as_trained(options: Options, adapter: Source) -> Options:
    """Fill in the dtype, FP8 scheme and layers that a saved run had, as the config of a whole saved model would."""
    trained = options_in(adapter.folder)
    if options.dtype == "auto":
        options = replace(options, dtype=trained.get("dtype", "auto"))
    if options.quantization is None:
        options = replace(options, quantization=trained.get("quantization"))
    if options.layers is None:
        options = replace(options, layers=trained.get("layers"))
    return options


def _resolved_as_trained(options: Options) -> tuple[Checkpoint, Settings]:
    """Open a whole model. A run that was trained in FP8 gets its scheme, also if it was saved unquantised."""
    checkpoint, settings = options.resolve()
    trained_scheme = options_in(checkpoint.folder).get("quantization") if checkpoint.folder else None
    if trained_scheme and not checkpoint.spec.quantization:
        return replace(options, quantization=trained_scheme).resolve()
    return checkpoint, settings


def _with_trained_angles(checkpoint: Checkpoint, options: Options, adapter: Source) -> Checkpoint:
    """Give a base model the long context that its adapter had. Warn if `max_model_len` gives it other angles."""
    spec = checkpoint.spec
    trained_context = saved_context(adapter, spec)
    if takes_long_angles(spec, trained_context) and options.max_model_len is None:
        return replace(checkpoint, spec=with_context(spec, trained_context))
    warn_of_other_angles(str(options.model), trained_context, spec)
    return checkpoint


def open_model(options: Options, *, checks_base: bool = True) -> OpenedModel:
    """Check the options and open their model. For a PEFT adapter, that is the base model that its config names.

    With `checks_base`, it warns if a trainer saved the adapter, and had another base model.
    """
    try:
        return OpenedModel(*_resolved_as_trained(options), options.layers)
    except IsAdapterError as error:
        source = error.source
    with placed(str(options.model)):
        config, tensors = in_folder(source)
        name, revision = base_model(source)
    options = _as_trained(options, source)
    with placed(f"the base_model_name_or_path in the {ADAPTER_CONFIG} of {options.model}"):
        checkpoint, settings = replace(options, model=name, revision=revision).resolve()
    with placed(str(options.model)):
        checkpoint = _with_trained_angles(checkpoint, options, source)
        terms = read_adapter(tensors, config, checkpoint.spec, is_cut=options.layers is not None)
        if source.find(GENERATION_CONFIG):  # a trainer lists there the end tokens that it has taught
            checkpoint = replace(checkpoint, generation=GenerationDefaults.read(source, checkpoint.fields))
    saved_digest = base_digest_in(source.folder) if checks_base else None
    digest = base_digest(checkpoint) if saved_digest else None
    if digest != saved_digest:
        warn(f"{options.model} was trained on other weights than {name} has now, or with other --layers or --seed")
    settings = with_room_for_rank(settings, options, largest_rank(terms))
    return OpenedModel(checkpoint, settings, options.layers, DefaultAdapter(source, config, terms), digest)
