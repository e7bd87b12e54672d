import json
import re
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


def test_latency_has_vllms_format_and_more(samesum):
    sizes = ("--input-len", 5, "--output-len", 3, "--batch-size", 3, "--num-iters-warmup", 1, "--num-iters", 4)
    status, out, _ = samesum("bench", "latency", "--device", "cpu", "--layers", 1, *sizes, "--output-json", "a.json")
    saved = json.loads(Path("a.json").read_text())
    assert status == 0
    assert out.startswith(f"Avg latency: {np.mean(saved['latencies'])} seconds\n")
    assert dict(re.findall(r"(\d+)% percentile latency: (\S+) seconds", out)) == {
        str(p): str(np.percentile(saved["latencies"], p)) for p in (10, 25, 50, 75, 90, 99)
    }
    assert (saved["model_id"], len(saved["latencies"]), saved["kind"]) == ("tiny", 4, "measured")
    assert saved["output_tokens_per_second"] == 9 / saved["avg_latency"]
    assert 0 < saved["time_to_first_token"] + 2 * saved["time_per_output_token"] < saved["avg_latency"]


def test_the_profile_is_a_trace_for_each_rank(samesum, device):
    sizes = ("--input-len", 3, "--output-len", 2, "--batch-size", 1, "--num-iters-warmup", 0, "--num-iters", 1)
    flags = ("--device", device, "--layers", 1, "--tp", 2, "--enforce-eager")
    status, out, _ = samesum("bench", "latency", *flags, *sizes, "--profile")
    assert status == 0 and out.count("Trace: ") == 2
    for rank in (0, 1):
        events = json.loads(Path(f"profile/rank-{rank}.json").read_text())["traceEvents"]
        assert "samesum::linear" in {event.get("name") for event in events}
        assert ("kernel" in {event.get("cat") for event in events}) == (device == "cuda")


def test_throughput_has_vllms_format_and_counts_a_prompt_once(samesum):
    flags = ("--layers", 1, "--device", "cpu", "--prefix-len", 64, "--input-len", 3, "--output-len", 2, "--n", 2)
    status, out, _ = samesum("bench", "throughput", *flags, "--num-prompts", 3, "--output-json", "out.json")
    results = json.loads(Path("out.json").read_text())
    assert status == 0 and re.match(
        r"Throughput: [\d.]+ requests/s, [\d.]+ total tokens/s, [\d.]+ output tokens/s", out
    )
    assert "Total num prompt tokens:  201\nTotal num output tokens:  12\n" in out
    assert (results["num_requests"], results["total_num_tokens"], results["cached_tokens"]) == (3, 213, 5 * 64)
    assert results["tokens_per_second"] == 213 / results["elapsed_time"]
    assert "exceed the context length" in samesum("bench", "throughput", "--input-len", 10**9).err
