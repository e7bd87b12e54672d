"""Hands new weights from this process's GPU tensors to an engine's ranks, as a trainer does, and compares the bits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from samesum.core.errors import InputError, RankError
from samesum.core.launchers import existing_ranks
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.tensors import tensor_shapes
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.constants import LEAVES
from samesum.engine import Engine
from samesum.torch_backend.arrays import to_torch

MODEL = "tiny"
DTYPE = "bfloat16"
PROMPT = list(range(3, 1000, 61))
STEP_TOKENS = 16  # an engine builds its kernels for each power of two up to this
NOTHING_COMPARED = Difference(0, 0, "")


class HandoverResult(NamedTuple):
    """How the logprobs compare, and why the handover failed, or "" if it did not."""

    difference: Difference
    failure: str


def why_no_handover(device: str, launcher: str | None) -> str:
    """Return why the handover cannot be tried here, or "" if it can."""
    if device != "cuda":
        return "needs a GPU"
    if existing_ranks(launcher):
        return "a launcher's processes are the ranks themselves; run once without it"
    return ""


def handover_ranks(most: int) -> int:
    """Return how many ranks to try it on: one for each GPU, or two that share the only one."""
    return min(max(torch.cuda.device_count(), 2), most, LEAVES)


def _dummy_weights(seed: int) -> dict[str, np.ndarray]:
    checkpoint = open_checkpoint(MODEL, layers=1, seed=seed)
    return {name: checkpoint.read(name, DTYPE) for name, _ in tensor_shapes(checkpoint.spec)}


def _logprobs_with(engine: Engine, weights: Mapping[str, Any]) -> np.ndarray:
    engine.load_weights(weights)
    return np.array(engine.score([PROMPT])[0].logprobs, np.float32)


def _compare(engine: Engine, device: str) -> HandoverResult:
    weights = _dummy_weights(seed=1)
    expected = _logprobs_with(engine, weights)
    with_other_weights = _logprobs_with(engine, _dummy_weights(seed=2))
    if not compare_bits(with_other_weights, expected).differing:
        return HandoverResult(NOTHING_COMPARED, "other weights did not change the logprobs")

    tensors = {name: to_torch(values, torch.device(device)) for name, values in weights.items()}
    difference = compare_bits(_logprobs_with(engine, tensors), expected)
    failure = f"against the same weights from a file: {difference}" if difference.differing else ""
    return HandoverResult(difference, failure)


def try_handover(
    ranks: int, *, device: str, timeout: float, launcher: str | None, transport: str | None = None
) -> HandoverResult:
    """Start an engine, and give it one set of weights twice: through a file, and as tensors on `device`.

    Other weights come in between, so that a tensor that does not arrive shows. Any error is returned as a failure.
    """
    try:
        with Engine(
            MODEL,
            layers=1,
            dtype=DTYPE,
            device=device,
            tp=ranks,
            transport=transport,
            timeout=timeout,
            launcher=launcher,
            enforce_eager=True,
            enable_sp=False,
            fuse_gemm_comms=False,
            fuse_allreduce_rms=False,
            max_num_batched_tokens=STEP_TOKENS,
            kv_cache_tokens=192,
        ) as engine:
            return _compare(engine, device)
    except (InputError, RankError) as error:
        return HandoverResult(NOTHING_COMPARED, str(error))
    except Exception as error:  # such as a library whose interface has changed
        return HandoverResult(NOTHING_COMPARED, repr(error))
