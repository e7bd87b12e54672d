"""Times two crossings between programs: a torch call inside a jitted one, and new weights for an engine."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from samesum import Engine, torch_backend
from samesum.core.model.presets import preset
from samesum.core.model.tensors import tensor_shapes
from samesum.experiments import Context, Experiment, main
from samesum.experiments.harness.runner import Case

CHAINED = 100  # calls, each on the result of the one before
# Each case gives who makes the call, and the op.
CALLS = {
    "negation in JAX": ("jax", "negation"),
    "negation through from_torch": ("from_torch", "negation"),
    "our linear in torch": ("torch", "linear"),
    "our linear through from_torch": ("from_torch", "linear"),
}
WEIGHTS = "load_weights"


def _timed(run: Callable[[], object], repeats: int, calls: int = 1) -> dict[str, Any]:
    """Time `run` `repeats` times, and return a row in microseconds for each of the `calls` that it makes."""
    samples = []
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        samples.append(1e6 * (time.perf_counter() - started) / calls)
    return {"kind": "measured", "median_us": statistics.median(samples), "most_us": max(samples), "samples": samples}


def _call(context: Context, caller: str, op: str) -> dict[str, Any]:
    """Time a chain of calls on [64, 64] in bf16, which is so small that the time is that of the call."""
    import jax

    from samesum import interop

    count = 2 if context.quick else CHAINED
    x = torch.eye(64, dtype=torch.bfloat16, device=context.device)
    step: Callable[[Any, Any], Any] = torch_backend.linear if op == "linear" else lambda x, _: -x
    step = interop.from_torch(step) if caller == "from_torch" else step

    def chain(x: Any, weight: Any) -> Any:
        for _ in range(count):
            x = step(x, weight) if caller == "torch" else jax.lax.optimization_barrier(step(x, weight))
        return x

    operand = x if caller == "torch" else interop.to_jax(x)
    program = chain if caller == "torch" else jax.jit(chain)
    assert torch.equal(interop.to_torch(program(operand, operand)), x)
    return _timed(lambda: float(program(operand, operand)[0, 0]), 3 if context.quick else 21, count)


def _weights(context: Context) -> dict[str, Any]:
    """Time `load_weights` on every tensor of the 8B shape, in bf16 on the engine's device, from the first call on."""
    model = "tiny" if context.quick or context.device == "cpu" else "llama-3.1-8b"
    like = torch.empty(0, dtype=torch.bfloat16, device=context.device)
    prompts = [[1, 2, 3]]
    weights = {name: like.new_empty(shape).normal_(0, 0.02) for name, shape in tensor_shapes(preset(model))}
    with Engine(model, device=context.device) as engine:
        before = engine.score(prompts)
        times = _timed(lambda: engine.load_weights(weights), 5)
        assert engine.score(prompts) != before
    return {"model": model, "bytes": sum(weight.nbytes for weight in weights.values()), **times}


def _calls_on_the_gpu(context: Context) -> dict[str, Any]:
    """Time all of `CALLS` in a process of their own, because our commands keep JAX off the GPU."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    program = (
        "import json; from samesum.experiments import Context; "
        "from samesum.experiments.performance import crossings; "
        f"print(json.dumps({{name: crossings._call({context!r}, *call) for name, call in crossings.CALLS.items()}}))"
    )
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment).splitlines()[-1])


def row(context: Context, case: Case) -> dict[str, Any]:
    if case["case"] == WEIGHTS:
        return _weights(context)
    if context.device == "cpu":
        return _call(context, *CALLS[case["case"]])
    return context.once("calls", partial(_calls_on_the_gpu, context))[case["case"]]


EXPERIMENT = Experiment(
    name="crossings",
    question="What does it cost to call torch from a jitted program, and to give a running engine new weights?",
    cases=lambda _: [{"case": name} for name in (WEIGHTS, *CALLS)],
    row=row,
)

if __name__ == "__main__":
    main(EXPERIMENT)
