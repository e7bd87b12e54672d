"""The latency of a collective by size and rank count: ours, PyTorch's and NCCL's. It refits the cost model's links."""

from collections.abc import Callable
from functools import partial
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

KIBS, SMALL_KIBS = (2, 8, 24, 128, 512, 2048, 8192, 16384, 32768), (2, 8, 24)  # of the whole tensor
CHUNK_KIB, SMALL_CHUNK_KIB = 1024, 8
OURS, CHUNKED, ONE_SHOT, TWO_SHOT = "ours", "ours, chunked", "PyTorch one-shot", "PyTorch two-shot"
NCCL, ONE_CHANNEL = "NCCL", "NCCL, one channel"
BY_PROTOCOL = {f"ours, {name}": rounds for rounds, name in enumerate(PROTOCOLS)}
LINES = {  # with the curve of the cost model that each refits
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
PYTORCH_BLOCKS, PYTORCH_BLOCK_BYTES = 24, 512 * 16  # the most blocks, and the least that a full one takes


def could_stall(implementation: str, size: int, ranks: int, sharing: int, sms: int) -> bool:
    """PyTorch's blocks wait for their peers with no deadline, so all ranks' on a GPU must fit with room left."""
    blocks = ceil_div(size // ranks if implementation == TWO_SHOT else size, PYTORCH_BLOCK_BYTES)
    return sharing > 1 and min(blocks, PYTORCH_BLOCKS) * sharing > sms * 3 // 4


def _why_not(group: Group, implementation: str, size: int) -> str:
    if group.device.type == "cpu":
        return "" if implementation in (OURS, CHUNKED) else "needs a GPU"
    if group.transport != "symmetric":
        return NO_SYMMETRIC_MEMORY
    if implementation in (NCCL, ONE_CHANNEL) and kind_of(group) == "shared":
        return "needs a GPU for each rank"
    sms, theirs = count_sms(), implementation in (ONE_SHOT, TWO_SHOT)
    if theirs and could_stall(implementation, size, group.size, group.channel.placement.sharing, sms):
        return "could stall on a shared GPU"
    return ""


def _one_channel(group: Group) -> Any:
    """NCCL runs a block for each channel. Its environment variables would pin the default communicator too."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = 1
    return dist.ProcessGroupNCCL(dist.PrefixStore(ONE_CHANNEL, group.channel.store), group.rank, group.size, options)


def _nccl(group: Group, case: Case, x: Tensor) -> Callable[[], Tensor]:
    """Its all-reduce is in place, so only the first call gives the sum of the terms."""
    out, pinned = x.clone(), case["implementation"] == ONE_CHANNEL
    communicator = kept(ONE_CHANNEL, partial(_one_channel, group)) if pinned else group.process_group

    def call() -> Tensor:
        if case["op"] == "all_to_all":
            dist.all_to_all_single(out, x, group=communicator)
        else:
            communicator.allreduce([out]).wait()
        return out

    return call


def _call(group: Group, case: Case, x: Tensor) -> Callable[[], Tensor]:
    """`x` is an ordinary tensor, which PyTorch's kernels must first copy."""
    implementation = case["implementation"]
    if implementation in (NCCL, ONE_CHANNEL):
        return _nccl(group, case, x)
    if implementation in (ONE_SHOT, TWO_SHOT):
        return partial(pytorch_all_reduces(group, x, copying=True)[implementation.removeprefix("PyTorch ")], x)
    if implementation == CHUNKED:
        return partial(kept(CHUNKED, partial(group.fork, workspace_bytes=case["chunk_kib"] * KIB)).all_reduce, x)
    tuning = Tuning.only(BY_PROTOCOL[implementation]) if implementation in BY_PROTOCOL else Tuning()

    def call() -> Tensor:
        with group.channel.tuned(tuning):
            return getattr(group, case["op"])(x)

    return call


def _input_and_result(group: Group, op: str, count: int, seed: int) -> tuple[Tensor, Tensor]:
    generator, shape = torch.Generator(group.device).manual_seed(seed), (group.size, group.size, count // group.size)
    terms = torch.randint(  # [source, owner, n]
        -LARGEST_TERM, LARGEST_TERM + 1, shape, generator=generator, device=group.device, dtype=torch.bfloat16
    )
    own, total = terms[group.rank], terms.sum(0)
    x, result = {
        "all_reduce": (own, total),
        "reduce_scatter": (own, total[group.rank]),
        "all_gather": (total[group.rank], total),
        "all_to_all": (own, terms[:, group.rank]),
    }[op]
    return x.flatten().clone(), result.flatten()


def timed(group: Group, context: Context, case: Case) -> dict[str, Any]:
    if reason := _why_not(group, case["implementation"], size := case["kib"] * KIB):
        return {"skipped": reason}
    x, expected = _input_and_result(group, case["op"], size // 2, context.seed)
    call = _call(group, case, x)
    group.synchronize()
    group.channel.peers.agree("the inputs")  # the peers' kernels have no deadline, so no rank may be left behind
    assert torch.equal(call(), expected), f"a wrong result in {case}"
    samples = time_in_graphs(group, {"latency": lambda _: call()}, calls=20 if case["kib"] <= 2048 else 2, turns=11)
    return {"kind": kind_of(group), "latency_us": medians(samples)["latency"], "samples": samples}


def cases(context: Context) -> list[Case]:
    counts, kibs, chunk = ((2,), SMALL_KIBS, SMALL_CHUNK_KIB) if is_small(context) else ((8, 4, 2), KIBS, CHUNK_KIB)
    return [
        {"ranks": ranks, "op": op, "implementation": implementation, "kib": kib}
        | ({"chunk_kib": chunk} if implementation == CHUNKED else {})
        for ranks in counts
        for op, implementation in LINES
        for kib in kibs
        if (kib > chunk if implementation == CHUNKED else kib <= PUSHED_KIB or implementation not in BY_PROTOCOL)
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    return context.on_ranks(partial(timed, context=context, case=case), case["ranks"])[0]


def link_fit(rows: Rows) -> Rows:
    times: dict[tuple[str, int, str], list[tuple[int, float]]] = {}
    for each in rows:
        if (curve := LINES[each["op"], each["implementation"]]) and "skipped" not in each:
            times.setdefault((curve, each["ranks"], each["kind"]), []).append((each["kib"] * KIB, each["latency_us"]))
    return fit_links(times)


def protocol_limits(rows: Rows) -> dict[str, int]:
    """From the rows of one rank count. It is empty if the protocols were skipped."""
    times: dict[int, dict[int, float]] = {}
    for each in rows:
        if each["implementation"] in BY_PROTOCOL and "skipped" not in each:
            times.setdefault(each["kib"] * KIB, {})[BY_PROTOCOL[each["implementation"]]] = each["latency_us"]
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
