"""Times our collectives, PyTorch's and NCCL's, by size and rank count, and refits the cost model's links."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samesum.core.cost.constants import LINK_RECORD
from samesum.core.cost.links import NCCL_ALL_REDUCE, fit_links
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import KIB
from samesum.core.settings.protocols import PROTOCOLS, Tuning, best_limits
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.collectives import pytorch_all_reduces
from samesum.experiments.harness.model_steps import is_small
from samesum.experiments.harness.ranks import NO_SYMMETRIC_MEMORY, kept
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.tables import Rows
from samesum.experiments.harness.timing import kind_of, medians, time_in_graphs
from samesum.torch_backend import Group
from samesum.torch_backend.kernels.tiles import count_sms

KIBS = (2, 8, 24, 128, 512, 2048, 8192, 16384, 32768)  # sizes of the whole tensor
SMALL_KIBS = (2, 8, 24)
CHUNK_KIB = 1024
SMALL_CHUNK_KIB = 8
OURS = "ours"
CHUNKED = "ours, chunked"
ONE_SHOT = "PyTorch one-shot"
TWO_SHOT = "PyTorch two-shot"
NCCL = "NCCL"
ONE_CHANNEL = "NCCL, one channel"
BY_PROTOCOL = {f"ours, {name}": rounds for rounds, name in enumerate(PROTOCOLS)}
# Each op and implementation that is timed, with the curve of the cost model that it refits, if any.
LINES = {
    ("all_reduce", OURS): "all_reduce",
    **{("all_reduce", name): None for name in BY_PROTOCOL},
    ("all_reduce", ONE_SHOT): None,
    ("all_reduce", TWO_SHOT): None,
    ("all_reduce", NCCL): NCCL_ALL_REDUCE,
    ("all_reduce", ONE_CHANNEL): None,
    ("reduce_scatter", OURS): "reduce_scatter",
    ("all_gather", OURS): "all_gather",
    ("all_to_all", NCCL): "all_to_all",
    ("all_reduce", CHUNKED): None,  # last, because its fork halves the group's grids
}
PUSHED_KIB = 2048  # the largest message for which the protocols are timed apart
LARGEST_TERM = 15  # 8 whole numbers up to here add exactly in bf16, so every order has one right result
PYTORCH_BLOCKS = 24  # the most that PyTorch launches
PYTORCH_BLOCK_BYTES = 512 * 16  # the least that a full block takes


def could_stall(implementation: str, size: int, ranks: int, sharing: int, sms: int) -> bool:
    """Return whether one of PyTorch's all-reduces could stall when `sharing` ranks share a GPU of `sms` SMs.

    Its blocks wait for their peers with no deadline, so those of all ranks on a GPU must fit with room left.
    """
    blocks = ceil_div(size // ranks if implementation == TWO_SHOT else size, PYTORCH_BLOCK_BYTES)
    return sharing > 1 and min(blocks, PYTORCH_BLOCKS) * sharing > sms * 3 // 4


def _why_not(group: Group, implementation: str, size: int) -> str:
    """Return why this implementation cannot be timed here, or "" if it can."""
    if group.device.type == "cpu":
        return "" if implementation in (OURS, CHUNKED) else "needs a GPU"
    if group.transport != "symmetric":
        return NO_SYMMETRIC_MEMORY
    if implementation in (NCCL, ONE_CHANNEL) and kind_of(group) == "shared":
        return "needs a GPU for each rank"
    sms = count_sms()
    is_pytorch = implementation in (ONE_SHOT, TWO_SHOT)
    if is_pytorch and could_stall(implementation, size, group.size, group.channel.placement.sharing, sms):
        return "could stall on a shared GPU"
    return ""


def _one_channel(group: Group) -> Any:
    """Make an NCCL communicator with one block, and so one channel.

    NCCL's environment variables would pin the default communicator too.
    """
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = 1
    return dist.ProcessGroupNCCL(dist.PrefixStore(ONE_CHANNEL, group.channel.store), group.rank, group.size, options)


def _nccl(group: Group, case: Case, x: Tensor) -> Callable[[], Tensor]:
    """Return a call of NCCL's collective. Its all-reduce is in place, so only the first call sums the terms."""
    out = x.clone()
    pinned = case["implementation"] == ONE_CHANNEL
    communicator = kept(ONE_CHANNEL, partial(_one_channel, group)) if pinned else group.process_group

    def call() -> Tensor:
        if case["op"] == "all_to_all":
            dist.all_to_all_single(out, x, group=communicator)
        else:
            communicator.allreduce([out]).wait()
        return out

    return call


def _call(group: Group, case: Case, x: Tensor) -> Callable[[], Tensor]:
    """Return a call of the case's collective. `x` is an ordinary tensor, which PyTorch's kernels must first copy."""
    implementation = case["implementation"]
    if implementation in (NCCL, ONE_CHANNEL):
        return _nccl(group, case, x)
    if implementation in (ONE_SHOT, TWO_SHOT):
        return partial(pytorch_all_reduces(group, x, copying=True)[implementation.removeprefix("PyTorch ")], x)
    if implementation == CHUNKED:
        fork = kept(CHUNKED, partial(group.fork, workspace_bytes=case["chunk_kib"] * KIB))
        return partial(fork.all_reduce, x)
    tuning = Tuning.only(BY_PROTOCOL[implementation]) if implementation in BY_PROTOCOL else Tuning()

    def call() -> Tensor:
        with group.channel.tuned(tuning):
            return getattr(group, case["op"])(x)

    return call


def _input_and_result(group: Group, op: str, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return this rank's input to a collective on `count` elements in all, and the right result."""
    generator = torch.Generator(group.device).manual_seed(seed)
    shape = (group.size, group.size, count // group.size)  # [source, owner, n]
    terms = torch.randint(
        -LARGEST_TERM, LARGEST_TERM + 1, shape, generator=generator, device=group.device, dtype=torch.bfloat16
    )
    local_terms = terms[group.rank]
    total = terms.sum(0)
    x, result = {
        "all_reduce": (local_terms, total),
        "reduce_scatter": (local_terms, total[group.rank]),
        "all_gather": (total[group.rank], total),
        "all_to_all": (local_terms, terms[:, group.rank]),
    }[op]
    return x.flatten().clone(), result.flatten()


def timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    """Check and time one case on this rank, and return its row."""
    size = case["kib"] * KIB
    if reason := _why_not(group, case["implementation"], size):
        return {"skipped": reason}
    x, expected = _input_and_result(group, case["op"], size // 2, context.seed)
    call = _call(group, case, x)
    group.synchronize()
    group.channel.peers.agree("the inputs")  # The baselines have no deadline, so no rank may be left behind.
    assert torch.equal(call(), expected), f"a wrong result in {case}"
    samples = time_in_graphs(group, {"latency": lambda _: call()}, calls=20 if case["kib"] <= 2048 else 2, turns=11)
    return {"kind": kind_of(group), "latency_us": medians(samples)["latency"], "samples": samples}


def _is_timed_at(implementation: str, kib: int, chunk_kib: int) -> bool:
    if implementation == CHUNKED:
        return kib > chunk_kib
    return kib <= PUSHED_KIB or implementation not in BY_PROTOCOL


def cases(context: Context) -> list[Case]:
    if is_small(context):
        rank_counts, kibs, chunk_kib = [2], list(SMALL_KIBS), SMALL_CHUNK_KIB
    else:
        rank_counts, kibs, chunk_kib = [8, 4, 2], list(KIBS), CHUNK_KIB
    return [
        {"ranks": ranks, "op": op, "implementation": implementation, "kib": kib}
        | ({"chunk_kib": chunk_kib} if implementation == CHUNKED else {})
        for ranks, (op, implementation), kib in product(rank_counts, LINES, kibs)
        if _is_timed_at(implementation, kib, chunk_kib)
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    return context.on_ranks(partial(timed, context=context, case=case), case["ranks"])[0]


def link_fit(rows: Rows) -> Rows:
    """Fit the cost model's link curves to the timed rows."""
    times: dict[tuple[str, int, str], list[tuple[int, float]]] = {}
    for timing in rows:
        curve = LINES[timing["op"], timing["implementation"]]
        if curve and "skipped" not in timing:
            points = times.setdefault((curve, timing["ranks"], timing["kind"]), [])
            points.append((timing["kib"] * KIB, timing["latency_us"]))
    return fit_links(times)


def protocol_limits(rows: Rows) -> dict[str, int]:
    """Return the protocols' best size limits for the rows of one rank count, or nothing if they were skipped."""
    times: dict[int, dict[int, float]] = {}
    for timing in rows:
        if timing["implementation"] in BY_PROTOCOL and "skipped" not in timing:
            by_protocol = times.setdefault(timing["kib"] * KIB, {})
            by_protocol[BY_PROTOCOL[timing["implementation"]]] = timing["latency_us"]
    return best_limits(times) if times else {}


EXPERIMENT = Experiment(
    name="collectives",
    question="How long does a collective on bf16 take in a CUDA graph, by size and rank count?",
    cases=cases,
    row=row,
    plot=Plot(x="kib", y="latency_us", lines=["implementation"], panels=["op", "ranks"], log_x=True, log_y=True),
    derived={LINK_RECORD: link_fit},
)

if __name__ == "__main__":
    main(EXPERIMENT)
