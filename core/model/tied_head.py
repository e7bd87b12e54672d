"""Settles what a tied head means for named tensors: such a model has only the embedding, which the head reads too.

Tensors that come in, from a checkpoint or as an update, go through `merge_head`. Those that go out get the head back
from `with_head`.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import Stored, require_tensor, same_values
from samesum.core.model.tensors import EMBEDDING, HEAD, tensor_shape

Values = TypeVar("Values")


def stored_name(spec: ModelSpec, name: str) -> str:
    """Return the name under which a model holds a tensor. That is `name`, except for a tied head."""
    return EMBEDDING if name == HEAD and spec.tied_head else name


def merge_head(
    tensors: dict[str, Stored], spec: ModelSpec, same: Callable[[Stored, Stored], bool] = same_values
) -> bool:
    """Leave a tied head in `tensors` only as the embedding, and say whether the tensors fit the spec's tie.

    As in transformers, either of the two serves as both. If they differ, as `same` judges, both stay and this returns
    False. It raises `InputError` if one of them has the wrong dtype or shape.
    """
    if not (spec.tied_head and HEAD in tensors):
        return True
    tensors.setdefault(EMBEDDING, tensors[HEAD])
    shape = tensor_shape(spec, EMBEDDING)
    embedding = require_tensor(tensors, EMBEDDING, shape)
    head = require_tensor(tensors, HEAD, shape)
    if head is not embedding and not same(embedding, head):
        return False
    del tensors[HEAD]
    return True


def with_head(tensors: Mapping[str, Values], spec: ModelSpec) -> dict[str, Values]:
    """Return all of a model's tensors as a state dict has them, with the head under its own name even if it is tied."""
    return {**tensors, HEAD: tensors[stored_name(spec, HEAD)]}


def with_settled_tie(fields: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of a config.json, changed so that transformers does not tie a head that the spec leaves untied.

    A missing field is written out too, because some families tie by default.
    """
    if fields.get("tie_word_embeddings", True) and not spec.tied_head:
        return {**fields, "tie_word_embeddings": False}
    return dict(fields)
