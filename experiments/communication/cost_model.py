"""Predicts with the cost model what `thresholds` and `overlap` measure, for a node with a GPU for each rank."""

from dataclasses import replace
from typing import Any

from samesum.core.cost.constants import built_in
from samesum.core.cost.plan import CONTEXT
from samesum.core.cost.steps import predict
from samesum.core.model.kernels import Step
from samesum.core.model.presets import PRESETS
from samesum.core.settings.settings import Settings
from samesum.core.settings.thresholds import SCHEDULES, schedule_of
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.harness.runner import Case

MODELS = ("llama-3.3-70b", "llama-3.1-8b")
TOKENS = (8, 32, 128, 512, 1024, 2048, 4096, 8192)
MOST_IN_DECODE = 128
SPEEDS = {name: f"{name}_speed" for name in (*SCHEDULES, "dbo") if name != "plain"}


def cases(_: Context) -> list[Case]:
    return [{"model": model, "ranks": ranks, "tokens": n} for model in MODELS for ranks in (2, 4, 8) for n in TOKENS]


def row(_: Context, case: Case) -> dict[str, Any]:
    """Predict one step's time with no passes, and its speed under each schedule and under dual-batch overlap."""
    spec = PRESETS[case["model"]]
    settings = Settings(tp=case["ranks"])
    constants = built_in()
    tokens = case["tokens"]
    is_decode = tokens <= MOST_IN_DECODE
    if is_decode:
        step = Step(tokens, 1, CONTEXT)
    else:
        prompt_length = min(tokens, CONTEXT)
        step = Step(tokens // prompt_length, prompt_length, prompt_length)

    predictions = {name: predict(spec, settings, step, constants, passes=passes) for name, passes in SCHEDULES.items()}
    with_dbo = replace(settings, enable_dbo=True, dbo_decode_token_threshold=1, dbo_prefill_token_threshold=1)
    predictions["dbo"] = predict(spec, with_dbo, step, constants, passes=())
    plain = predictions["plain"]
    return {
        "phase": "decode" if is_decode else "prefill",
        "kind": "modelled",
        "plain_ms": round(plain.us / 1000, 2),
        "collectives_percent": round(100 * plain.link_us / plain.us, 1),
        **{column: round(plain.us / predictions[name].us, 3) for name, column in SPEEDS.items()},
        "default": schedule_of(predict(spec, settings, step, constants).passes),
    }


EXPERIMENT = Experiment(
    name="cost_model",
    question="By the cost model, what do the passes and dual-batch overlap gain in a whole step on NVLink?",
    cases=cases,
    row=row,
    plot=Plot(x="tokens", y=list(SPEEDS.values()), y_label="speed over plain", panels=["model", "ranks"], log_x=True),
)

if __name__ == "__main__":
    main(EXPERIMENT)
