from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samesum import InputError, Order, Passes, token_ranges
from samesum.core.settings.settings import Settings

SP, FUSION = ("sp", "async-tp"), ("fusion",)


def ranges(ranks=4, width=8192, max_tokens=8192, **passes):
    return token_ranges(Passes(**passes), width=width, itemsize=2, ranks=ranks, max_tokens=max_tokens)


def test_the_defaults_are_vllms_for_the_h100():
    assert ranges(2) == [(1, 1023, FUSION), (1024, 4096, SP + FUSION), (4097, 8192, SP)]
    assert ranges(4) == [(1, 128, FUSION), (129, 2047, ()), (2048, 8192, SP)]
    assert ranges(8) == [(1, 32, FUSION), (33, 4095, ()), (4096, 8192, SP)]
    assert ranges(1) == [(1, 8192, ())]


def test_a_narrow_model_gets_sp_only_if_it_is_asked_for():
    assert ranges(width=4096) == [(1, 256, FUSION), (257, 8192, ())]
    assert ranges(width=4096, enable_sp=True)[-1] == (4096, 8192, SP)
    assert ranges(width=576, enable_sp=True, fuse_allreduce_rms=False) == [(1, 8192, SP)]
    assert ranges(width=16, sp_min_token_num=8192, fuse_gemm_comms=False)[-1] == (8192, 8192, ("sp", "fusion"))


def test_the_fusion_can_win():
    assert ranges(2, prefer="fusion") == [(1, 4096, FUSION), (4097, 8192, SP)]


@pytest.mark.parametrize("options", [{"invariance": "off"}, {"order": Order("by-size")}])
def test_the_baseline_and_orders_that_follow_the_place_get_no_pass_by_default(options):
    assert Settings(tp=4, **options).token_ranges(8192) == [(1, 8192, ())]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 30))
def test_ranges_cover_all_counts_and_follow_the_thresholds(sp_from, fusion_to, most):
    parts = ranges(max_tokens=most, sp_min_token_num=sp_from, fusion_max_token_num=fusion_to)
    by_count = [part.passes for part in parts for _ in range(part.first, part.last + 1)]
    assert by_count == [SP * (n >= sp_from) + FUSION * (n <= fusion_to) for n in range(1, most + 1)]
    assert all(a.passes != b.passes for a, b in pairwise(parts))


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ({"enable_sp": False, "sp_min_token_num": 4}, "--sp-min-token-num conflicts with --no-enable-sp"),
        ({"fuse_allreduce_rms": False, "fusion_max_token_num": 4}, "--no-fuse-allreduce-rms"),
        ({"fuse_gemm_comms": False, "fused_ops": "pytorch"}, "--no-fuse-gemm-comms"),
        ({"fusion_max_token_num": -1}, "at least 1"),
        ({"prefer": "both"}, "use one of sp, fusion"),
    ],
)
def test_conflicts_are_refused(passes, cause):
    with pytest.raises(InputError, match=cause):
        Passes(**passes)
