"""What a trainer notes of each step, so that a replay can be compared with it, and the file that holds those notes."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from samesum.core.errors import InputError, RankError
from samesum.core.files import json_values, read_text
from samesum.core.training.learner import Distribution
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Recipe

DIGESTS = "digests.jsonl"


@dataclass(frozen=True)
class StepDigests:
    """What went into a training step and what came out. In `full` mode, no layout or backend changes any of it.

    Attributes:
        step: The step's number, from 1.
        start: The digest of the master weights before the step, as 16 hex digits.
        inputs: The digest of its packs' tokens and weights, the temperatures and filters, and AdamW's settings.
        loss: The sum of its calls' losses.
        grad_norm: The gradient's norm before clipping.
        masters: The digest of the master weights after the step.
    """

    step: int
    start: str
    inputs: str
    loss: float
    grad_norm: float
    masters: str


def digest_of_call(packs: Sequence[Pack], distribution: Distribution) -> list[bytes]:
    """Return a hash for each pack of a call. So a step's digest depends on its packs, and not on their calls."""
    settings = [float(number) for number in (distribution.temperature, *distribution.filters)]
    hashes = []
    for pack in packs:
        arrays = [pack.tree.lengths, pack.tree.starts, pack.tokens, pack.targets]
        arrays.append(pack.sharing.fork_rows if pack.sharing else ())
        gradients = [pack.grad] if pack.grad_entropies is None else [pack.grad, pack.grad_entropies]
        hasher = hashlib.sha256(json.dumps([settings, list(map(len, arrays)), len(gradients)]).encode())
        for integers in arrays:
            hasher.update(np.asarray(integers, "<i4").tobytes())
        for gradient in gradients:
            hasher.update(np.asarray(gradient, "<f4").tobytes())
        hashes.append(hasher.digest())
    return hashes


def digest_of_inputs(pack_hashes: Iterable[bytes], recipe: Recipe) -> str:
    """Return the digest of a step's inputs, from the hashes of its packs and from AdamW's settings for it."""
    settings = [recipe.lr, *recipe.betas, recipe.eps, recipe.weight_decay, recipe.max_grad_norm]
    return hashlib.sha256(json.dumps(settings).encode() + b"".join(pack_hashes)).hexdigest()[:32]


def digests_text(steps: Iterable[StepDigests]) -> str:
    """Return the contents of the file, which has a line for each step."""
    return "".join(json.dumps(asdict(step)) + "\n" for step in steps)


def read_digests(folder: Path) -> list[StepDigests]:
    """Read the digests in a run's folder. There are none if it lacks the file, and a bad line raises `InputError`."""
    path = folder / DIGESTS
    steps = []
    for place, fields in json_values(read_text(path), path) if path.exists() else ():
        try:
            steps.append(StepDigests(**fields))
        except TypeError:
            raise InputError(f"{place} does not hold a step's digests; restore the file") from None
    return steps


def require_replicas_agree(digests_by_rank: Sequence[int | None], tp: int) -> None:
    """Raise `RankError` unless the ranks that hold the same shard have the same digest of it.

    The error names those that differ from a majority, or all of a shard's ranks if they have no majority.
    """
    findings = []
    for shard in range(min(tp, len(digests_by_rank))):
        digests = {rank: digests_by_rank[rank] for rank in range(shard, len(digests_by_rank), tp)}
        [(commonest, count)] = Counter(digests.values()).most_common(1)
        if 2 * count <= len(digests):
            findings.append(f"the weights differ between {_ranks(list(digests))}")
        elif count < len(digests):
            agreeing = [rank for rank, digest in digests.items() if digest == commonest]
            others = [rank for rank in digests if rank not in agreeing]
            findings.append(f"the weights of {_ranks(others)} differ from those of {_ranks(agreeing)}")
    if findings:
        raise RankError(
            f"{'; '.join(findings)}, so they were damaged in memory or in transit. The step was not made: "
            "save the run, and resume it to load the weights again"
        )


def _ranks(ranks: Sequence[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
