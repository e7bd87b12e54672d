import json

import pytest

from samesum import Engine, InputError
from samesum.core.settings.thresholds import RECORD, SCHEDULES, Thresholds, best_thresholds
from samesum.options import Options
from tests.costs import write_record

ROW = {"ranks": 2, "width": 160, "dtype": "bfloat16", "kind": "measured"} | vars(Thresholds(16, True, 4))


def ranges(path, **options):
    _, settings = Options(**{"tp": 2, "device": "cpu", "thresholds": path} | options).resolve()
    return [(last, "+".join(passes)) for _, last, passes in settings.token_ranges(160)]


@pytest.fixture
def path(tmp_path):
    return write_record(tmp_path / f"{RECORD}.json", RECORD, [ROW])


@pytest.mark.parametrize(
    ("winners", "expected"),
    [
        (("fusion", "plain", "async_tp"), Thresholds(512, True, 8)),
        (("fusion", "sp_fusion", "sp"), Thresholds(64, False, 64)),
        (("fusion", "fusion", "fusion"), Thresholds(None, False, 512)),
        ((None, None, None), Thresholds(None, False, None)),
    ],
)
def test_the_thresholds_give_each_token_count_its_fastest_schedule(winners, expected):
    pairs = zip((8, 64, 512), winners, strict=True)
    assert best_thresholds({n: {name: n * (2 - (name == best)) for name in SCHEDULES} for n, best in pairs}) == expected


def test_the_file_counts_only_when_asked_for_and_a_flag_wins(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert ranges(None) == [(8192, "fusion")]
    assert ranges(path) == [(4, "fusion"), (15, ""), (8192, "sp+async-tp")]
    assert ranges(path, sp_min_token_num=9, fuse_allreduce_rms=False) == [(8, ""), (8192, "sp+async-tp")]
    assert ranges(path, enable_sp=False) == [(4, "fusion"), (8192, "")]
    assert ranges(path, max_num_batched_tokens=8) == [(4, "fusion"), (8, "")]


def test_the_file_may_hold_protocol_limits(path):
    write_record(path, RECORD, [ROW | {"one_round_bytes": 8, "two_round_bytes": 64}])
    with pytest.warns(UserWarning, match="no effect without several ranks on symmetric memory"):
        tuning = Options(tp=2, device="cpu", thresholds=path, two_round_bytes=0).resolve()[1].tuning
    assert (tuning.one_round_bytes, tuning.two_round_bytes) == (8, 0)


def test_the_engine_and_the_commands_read_it(path, samesum):
    assert Engine(tp=2, device="cpu", thresholds=str(path))._model.settings.passes.sp_min_token_num == 16
    plan = json.loads(samesum("plan", "--tp", 2, "--thresholds", path, "--json").out)
    assert [row["last"] for row in plan["token_ranges"]] == [4, 15, 8192]


def test_only_shared_timings_bring_a_warning(path, caplog):
    ranges(path)
    assert not caplog.text
    ranges(write_record(path, RECORD, [ROW | {"kind": "shared"}]))
    assert "say nothing of NVLink" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "upgrade samesum"),
        ("]\n}", "", "not valid JSON"),
        (f'"name": "{RECORD}"', '"name": "orders"', "holds no thresholds"),
        ('"sp_min_token_num": 16', '"sp_min_token_num": 0', "damaged: sp_min_token_num is 0"),
        ('"fuse_gemm_comms": true', '"fuse_gemm_comms": "no"', "damaged: fuse_gemm_comms"),
        ('"kind": "measured", ', "", "damaged: .*kind"),
    ],
)
def test_a_damaged_or_later_file_is_refused(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        ranges(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4}, "no thresholds for TP 4 x width 160; it has TP 2 x 160"),
        ({"quantization": "fp8-token"}, "timed in bfloat16, not fp8-token"),
        ({"order": "nccl-ring"}, "--thresholds would change the bits"),
        ({"thresholds": "missing.json"}, "cannot read missing.json"),
        ({"thresholds": 16}, "give a file's path"),
    ],
)
def test_a_file_that_does_not_fit_the_run_is_refused(path, options, message):
    with pytest.raises(InputError, match=message):
        ranges(path, **options)
