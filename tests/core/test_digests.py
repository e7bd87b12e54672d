"""A journal's digests outlive the fields that later versions add."""

from collections import namedtuple
from dataclasses import field, fields, make_dataclass, replace

import pytest

from samesum.core.digests import digest
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.orders import Order
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.sampling import Draw, Sampling
from samesum.core.settings.settings import Settings
from samesum.families import AttentionSpec, BlockSpec, LinearScaling, MlpSpec, ModelSpec, Rope

SAMPLING = Sampling(Draw(top_k=5, top_p=0.5), b"key")
INPUTS = {
    "latent attention and experts": (PRESETS["deepseek-r1"], [(10, 20)]),
    "llama 3": (PRESETS["llama-3.1-8b"], 0),
    "one block with linear RoPE": ModelSpec(
        blocks=(
            BlockSpec(
                attention=AttentionSpec(heads=2, kv_heads=1, head_size=8, rope=Rope(50, LinearScaling(2))),
                mixer=MlpSpec(width=8),
            ),
        ),
        width=8,
        vocabulary=9,
        context=10,
    ),
    "settings": (Settings(bits_version=2, tp=3, order=Order("nccl-ring")), "jax"),
    "requests": [Request(()), Request((), 2, (1,), SAMPLING, stop_texts=("end",))],
    "prompts": [((1, 2), {"id": "a", "stop": ["b"]}), ((3,), {})],
}
DIGESTS_IN_0_1_0 = {
    "latent attention and experts": "8da8dbbd73485f7a5ecddfdbb5dc2d80b543ac16e5b302eaefe5dc2ef32cae0a",
    "llama 3": "a697488b82091d15cb43fff8d6c8b3beafdb158b71b1bc66d63cfcac865fd031",
    "one block with linear RoPE": "496f1d6fa1d1a8edf14845575b3359450e62387876959fdb513388c572eaec3f",
    "settings": "53ed8659c50f319303032828277e9b0d70ce85a182871a5bea74cd8d5e035ad6",
    "requests": "264f7cb6a70f7dd440b1ee6231dbfa63b42f62f0db67de86603690a67f343ecb",
    "prompts": "1445aedbde2f4fe3dc3b20206e69b85dbea14364667a422a3415bc85e3b976ea",
}


def in_a_later_version(record, **new_values):
    """Return a copy of a dataclass whose class has two more fields."""
    new_fields = [("later_field", str | None, None), ("ranks_of_adapters", list, field(default_factory=list))]
    later_class = make_dataclass(type(record).__name__, new_fields, bases=(type(record),), frozen=True)
    return later_class(**{old.name: getattr(record, old.name) for old in fields(record)}, **new_values)


@pytest.mark.parametrize("name", INPUTS)
def test_the_digests_are_those_of_version_0_1_0(name):
    assert digest(INPUTS[name]) == DIGESTS_IN_0_1_0[name]


@pytest.mark.parametrize("record", [PRESETS["tiny"], Settings(), Request((1, 2))], ids=["spec", "settings", "request"])
def test_a_new_field_changes_the_digest_only_when_it_is_set(record):
    assert repr(in_a_later_version(record)) != repr(record)
    assert digest([in_a_later_version(record)]) == digest([record])
    assert digest([in_a_later_version(record, later_field="a")]) != digest([record])
    assert digest(in_a_later_version(record, later_field="a")) != digest(in_a_later_version(record, later_field="b"))


def test_so_does_a_new_field_of_a_nested_spec():
    spec = PRESETS["tiny"]

    def with_attention(**new_values):
        attention = in_a_later_version(spec.blocks[0].attention, **new_values)
        return replace(spec, blocks=[replace(block, attention=attention) for block in spec.blocks])

    assert digest(with_attention()) == digest(spec) != digest(with_attention(ranks_of_adapters=[8]))


def test_so_does_a_new_field_of_a_named_tuple():
    later_draw = namedtuple("Draw", [*Draw._fields, "added"], defaults=[*Draw(), 0])
    assert digest(Sampling(later_draw())) == digest(Sampling(Draw())) != digest(Sampling(later_draw(added=1)))


def test_a_new_kind_of_record_shows_the_fields_that_have_no_default():
    first = make_dataclass("Adapter", ["name"])
    later = make_dataclass("Adapter", ["name", ("scale", float, 1.0)])
    assert digest(first("a")) == digest(later("a")) != digest(later("b"))
