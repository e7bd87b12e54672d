import json
import re
from pathlib import Path

import numpy as np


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
