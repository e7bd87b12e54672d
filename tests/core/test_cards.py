"""Which described cards are refused, and why."""

import pytest

from samesum import InputError
from samesum.core.cards import Card, require_fp8, require_room_for_latents, require_supported

V100, T4 = Card("Tesla V100", 70), Card("Tesla T4", 75)
A100, A10, L40S = Card("A100", 80), Card("A10", 86), Card("L40S", 89)
H100, B200, RTX_5090 = Card("H100", 90), Card("B200", 100), Card("RTX 5090", 120)


def refused(require, cards, *arguments):
    """Return the cards that are refused. Each error must name its card."""
    refused_cards = []
    for card in cards:
        try:
            require(card, *arguments)
        except InputError as error:
            assert f"{card.name} (sm_{card.architecture})" in str(error)
            refused_cards.append(card)
    return refused_cards


def test_cards_before_ampere_are_refused():
    assert refused(require_supported, [V100, T4, A100, A10, L40S, H100, B200, RTX_5090]) == [V100, T4]


def test_blackwell_is_refused_with_an_assembler_that_fuses():
    cards = [card._replace(ptxas=release) for release in ((12, 9), (13, 1), (13, 10)) for card in (B200, RTX_5090)]
    assert refused(require_supported, cards) == cards[:2]


def test_fp8_is_refused_before_ada():
    assert refused(require_fp8, [A100, A10, L40S, H100, B200, RTX_5090]) == [A100, A10]


@pytest.mark.parametrize(
    ("rank", "rope_size", "itemsize", "expected"),
    [(512, 64, 2, []), (144, 16, 4, []), (256, 64, 4, [L40S, RTX_5090]), (512, 64, 4, [A100, L40S, RTX_5090])],
)
def test_latents_are_refused_where_a_page_does_not_fit(rank, rope_size, itemsize, expected):
    cards = [A100, L40S, H100, B200, RTX_5090]
    assert refused(require_room_for_latents, cards, rank, rope_size, itemsize) == expected


def test_an_unknown_card_is_given_no_more_shared_memory_than_any_known_one():
    assert Card("a later card", 130).shared_memory == RTX_5090.shared_memory == 99 * 1024
