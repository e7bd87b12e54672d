import pytest

from samesum import InputError
from samesum.core.numerics.orders import KIB
from samesum.core.settings.protocols import Tuning, best_limits, bytes_sent, push_rounds


@pytest.mark.parametrize(
    ("ranks", "rounds"), [(2, [1, 1, 1, 1, 0]), (3, [1, 1, 2, 2, 0]), (4, [1, 1, 2, 2, 0]), (8, [1, 2, 2, 0, 0])]
)
def test_larger_messages_and_more_ranks_take_more_rounds(ranks, rounds):
    assert [push_rounds(size * KIB, Tuning.default(ranks, shared=True)) for size in (24, 64, 256, 512, 1024)] == rounds


@pytest.mark.parametrize("ranks", range(2, 9))
def test_on_links_each_size_takes_the_protocol_with_the_fewest_bytes_and_hops(ranks):
    for size in range(KIB, 2000 * KIB, 7 * KIB + 1):
        costs = {
            n: bytes_sent(size, ranks, Tuning.only(n)) + hops * 400 * KIB for n, hops in {1: 1, 2: 2, 0: 4}.items()
        }
        assert costs[push_rounds(size, Tuning.default(ranks))] == min(costs.values())


def test_words_with_epochs_double_the_bytes():
    sent = [bytes_sent(size * KIB, 4, Tuning()) // KIB for size in (8, 256, 1024)]
    assert sent == [3 * 8 * 2, 2 * 3 * 64 * 2, 2 * 3 * 256]


def test_a_given_limit_wins_even_if_it_is_zero_and_bad_ones_are_refused():
    tuning = Tuning(one_round_bytes=0).over(Tuning.default(8))
    assert (push_rounds(8, tuning), tuning.comm_sms) == (2, 20)
    for bad in ({"comm_sms": 0}, {"one_round_bytes": -1}, {"two_round_bytes": "1M"}):
        with pytest.raises(InputError, match=next(iter(bad)).replace("_", "-")):
            Tuning(**bad)


def test_timings_give_limits_and_one_odd_size_does_not_move_them():
    times = {10: [9, 2, 4], 20: [9, 4.1, 4], 30: [9, 3, 5], 40: [9, 12, 6], 50: [9, 20, 12]}
    limits = best_limits({size: dict(enumerate(own)) for size, own in times.items()})
    assert limits == {"one_round_bytes": 30, "two_round_bytes": 40}
