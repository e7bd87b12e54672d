"""Ministral: Mistral with a sliding window in the layers that `layer_types` names."""

from samesum.core.model.families import mistral
from samesum.core.model.family import Family

FAMILY = Family(model_type="ministral", architecture="Ministral", read=mistral.read, defaults=mistral.FAMILY.defaults)
