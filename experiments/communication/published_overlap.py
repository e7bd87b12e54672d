"""Compares the cost model with published gains from overlap. None of its constants is fitted to them."""

from dataclasses import replace
from typing import Any

from samesum.core.cost.constants import Constants, built_in
from samesum.core.cost.curves import error_percent
from samesum.core.cost.links import Links, Overlapped
from samesum.core.cost.steps import ONE_NODE, predict
from samesum.core.model.kernels import Projection, Step, matmul
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.fp8 import TENSOR
from samesum.core.settings.pass_ranges import Passes
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case

RECIPES = "symm-mem-recipes"
PALLAS = "JAX's Pallas collective matmul guide"
VLLM = "vLLM PR 28672"
# Each line is an all-gather and a matmul on H100s. It gives the source, the ranks, M, N and K, and then the
# microseconds for the matmul alone, for both without overlap, and for both with overlap.
MATMULS = (
    (RECIPES, 8, 4096, 3584, 8192, 403, 652, 543),
    (RECIPES, 8, 8192, 3584, 8192, 828, 1291, 948),
    (RECIPES, 8, 16384, 3584, 8192, 1672, 2541, 1846),
    (PALLAS, 2, 2048, 4096, 4096, None, 147, 102),
    (PALLAS, 4, 4096, 4096, 4096, None, 290, 212),
    (PALLAS, 8, 8192, 4096, 4096, None, 565, 436),
)
# vLLM timed Llama-3.3-70B in FP8, on GPUs that it does not name. `REQUESTS` has its seconds with SP and async TP.
RANKS = 4
BATCH = 64
LENGTH = 1024
SECONDS_WITHOUT = 19.72
VLLM_PASSES = Passes(enable_sp=True, fused_ops="pytorch")
REQUESTS = {"SP thresholded": (VLLM_PASSES, 18.91), "SP always": (replace(VLLM_PASSES, sp_min_token_num=1), 50.32)}


def cases(_: Context) -> list[Case]:
    matmuls: list[Case] = [
        {"source": source, "work": f"M={m} N={n} K={k}", "ranks": ranks, "unit": "us"}
        | {"matmul": {"m": m, "n": n, "k": k, "us": alone}, "published_without": without, "published_with": overlapped}
        for source, ranks, m, n, k, alone, without, overlapped in MATMULS
    ]
    return matmuls + [
        {
            "source": VLLM,
            "work": name,
            "ranks": RANKS,
            "unit": "s",
            "published_without": SECONDS_WITHOUT,
            "published_with": seconds,
        }
        for name, (_, seconds) in REQUESTS.items()
    ]


def _matmul_us(constants: Constants, ranks: int, m: int, n: int, k: int, us: float | None) -> tuple[float, float]:
    """Predict the microseconds of an all-gather and a matmul, without overlap and with it.

    `us` is the source's time for the matmul alone. It is taken where there is one, because the source's GPUs had a
    lower power limit than ours.
    """
    if us is None:
        us = constants.us(matmul(m, Projection(n, k), fp8=False))
    links = Links(constants, ranks, ranks, ONE_NODE)
    gathered_bytes = 2 * m * k
    without = us + links.us("all_gather", gathered_bytes)
    overlapped = us + links.exposed_us("all_gather", gathered_bytes, Overlapped(us, m * n))
    return without, overlapped


def _requests_s(constants: Constants, passes: Passes) -> float:
    """Predict the seconds for vLLM's batch: full steps of prefill, and then decode at the mean length."""
    spec = replace(PRESETS["llama-3.3-70b"], quantization=TENSOR)
    settings = Settings(device="cuda", tp=RANKS, invariance="off", passes=passes)
    prompts_per_step = settings.max_num_batched_tokens // LENGTH
    step_counts = {
        Step(prompts_per_step, LENGTH, LENGTH): BATCH // prompts_per_step,
        Step(BATCH, 1, LENGTH * 3 // 2): LENGTH - 1,
    }
    return sum(count * predict(spec, settings, step, constants).us for step, count in step_counts.items()) / 1e6


def row(_: Context, case: Case) -> dict[str, Any]:
    if "matmul" in case:
        without, overlapped = _matmul_us(built_in(), case["ranks"], **case["matmul"])
    else:
        passes, _seconds = REQUESTS[case["work"]]
        without = _requests_s(built_in(), Passes(enable_sp=False))
        overlapped = _requests_s(built_in(), passes)
    return {
        "kind": "modelled",
        "modelled_without": round(without, 2),
        "modelled_with": round(overlapped, 2),
        "error_without_percent": error_percent(without, case["published_without"]),
        "error_with_percent": error_percent(overlapped, case["published_with"]),
        "published_speed": round(case["published_without"] / case["published_with"], 2),
        "modelled_speed": round(without / overlapped, 2),
    }


EXPERIMENT = Experiment(
    name="published_overlap",
    question="Does the cost model predict the published gains from overlap, to which it is not fitted?",
    cases=cases,
    row=row,
)

if __name__ == "__main__":
    main(EXPERIMENT)
