"""The cost model against published gains from overlap. None of its constants is fitted to them."""

from dataclasses import replace
from typing import Any

from samesum.core.cost.constants import Constants, built_in
from samesum.core.cost.curves import error_percent
from samesum.core.cost.links import Links, Overlapped
from samesum.core.cost.steps import ONE_NODE, predict
from samesum.core.cost.work import Projection, Step, matmul
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.fp8 import TENSOR
from samesum.core.settings.pass_ranges import Passes
from samesum.core.settings.settings import Settings
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case

RECIPES, PALLAS, VLLM = "symm-mem-recipes", "JAX's Pallas collective matmul guide", "vLLM PR 28672"
# An all-gather and a matmul on H100s: ranks, M, N and K; microseconds for the matmul alone, without overlap and with.
MATMULS = (
    (RECIPES, 8, 4096, 3584, 8192, 403, 652, 543),
    (RECIPES, 8, 8192, 3584, 8192, 828, 1291, 948),
    (RECIPES, 8, 16384, 3584, 8192, 1672, 2541, 1846),
    (PALLAS, 2, 2048, 4096, 4096, None, 147, 102),
    (PALLAS, 4, 4096, 4096, 4096, None, 290, 212),
    (PALLAS, 8, 8192, 4096, 4096, None, 565, 436),
)
# Llama-3.3-70B in FP8, on GPUs that it does not name: seconds without SP and async TP, and with them.
RANKS, BATCH, LENGTH, WITHOUT = 4, 64, 1024, 19.72
THEIRS = Passes(enable_sp=True, fused_ops="pytorch")
REQUESTS = {"SP thresholded": (THEIRS, 18.91), "SP always": (replace(THEIRS, sp_min_token_num=1), 50.32)}


def cases(_: Context) -> list[Case]:
    matmuls: list[Case] = [
        {"source": source, "work": f"M={m} N={n} K={k}", "ranks": ranks, "unit": "us"}
        | {"matmul": {"m": m, "n": n, "k": k, "us": alone}, "published_without": without, "published_with": overlapped}
        for source, ranks, m, n, k, alone, without, overlapped in MATMULS
    ]
    return matmuls + [
        {"source": VLLM, "work": name, "ranks": RANKS, "unit": "s", "published_without": WITHOUT, "published_with": s}
        for name, (_, s) in REQUESTS.items()
    ]


def _matmul_us(constants: Constants, ranks: int, m: int, n: int, k: int, us: float | None) -> tuple[float, float]:
    """Where the source times the matmul alone, that is taken: its GPUs had a lower power limit than ours."""
    if us is None:
        us = constants.us(matmul(m, Projection(n, k), fp8=False))
    links, size = Links(constants, ranks, ranks, ONE_NODE), 2 * m * k
    return us + links.us("all_gather", size), us + links.exposed_us("all_gather", size, Overlapped(us, m * n))


def _requests_s(constants: Constants, passes: Passes) -> float:
    """Full steps of prefill, and then decode at the mean length."""
    spec = replace(PRESETS["llama-3.3-70b"], quantization=TENSOR)
    settings = Settings(device="cuda", tp=RANKS, invariance="off", passes=passes)
    prompts = settings.max_num_batched_tokens // LENGTH
    steps = {Step(prompts, LENGTH, LENGTH): BATCH // prompts, Step(BATCH, 1, LENGTH * 3 // 2): LENGTH - 1}
    return sum(count * predict(spec, settings, step, constants).us for step, count in steps.items()) / 1e6


def row(_: Context, case: Case) -> dict[str, Any]:
    if "matmul" in case:
        without, overlapped = _matmul_us(built_in(), case["ranks"], **case["matmul"])
    else:
        without, overlapped = (_requests_s(built_in(), p) for p in (Passes(enable_sp=False), REQUESTS[case["work"]][0]))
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
