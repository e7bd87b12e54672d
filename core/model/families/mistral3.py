"""Mistral 3, which is multimodal. Its text part is a Mistral, as in Mistral Small 3.1, or a Ministral 3."""

from samesum.core.errors import InputError
from samesum.core.model import multimodal
from samesum.core.model.config import Config
from samesum.core.model.families import mistral
from samesum.core.model.family import Family, PeftNames, read_spec
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    """Return the spec of the text part, as the family that `text_config` names reads it."""
    if not config.flag("text_config"):
        raise InputError("text_config is missing")
    fields = {"model_type": mistral.FAMILY.model_type, "tie_word_embeddings": True}
    fields |= multimodal.text_fields(config.fields)
    layers = config.fields.get("num_hidden_layers")  # the outer config has this only if `--layers` is given
    return multimodal.as_text_part(read_spec(fields, layers))


FAMILY = Family(
    model_type="mistral3",
    architecture="Mistral3ForConditionalGeneration",
    read=read,
    handles=("vision_config",),
    peft_names=PeftNames(in_model=multimodal.IN_MODEL),
)
