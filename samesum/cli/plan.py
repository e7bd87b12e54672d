"""`samesum plan`."""

import json
import math
from dataclasses import fields, replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from samesum.adapters import require_room_for_rank
from samesum.cli.flags import Json, with_options
from samesum.cli.tables import print_table
from samesum.cli.trained_flags import Frozen, LoraAlpha, LoraRank, LoraTargets, lora_from
from samesum.core.adapters.names import adaptable
from samesum.core.cost.constants import LINK_RECORD, Constants, built_in
from samesum.core.cost.links import Cluster
from samesum.core.cost.plan import CONTEXT, make_plan, predictions, training_memory
from samesum.core.errors import InputError, warn
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import ceil_div
from samesum.core.records import read_table
from samesum.core.settings.protocols import Tuning
from samesum.core.settings.settings import Settings
from samesum.core.training.recipe import Recipe
from samesum.opening import open_model, with_room_for_rank
from samesum.options import Options
from samesum.trainer.subjects import trainable_of

H100_GIB = 79.6
PARTS = {
    "heads": "heads",
    "kv_heads": "KV heads",
    "delta_heads": "delta heads",
    "delta_key_heads": "delta key heads",
    "mlp_columns": "MLP columns",
    "experts": "experts",
    "vocabulary": "vocabulary",
}


def _span(start: int, stop: int) -> str:
    """Format a half-open range as "-", "3" or "3-7"."""
    if start == stop:
        return "-"
    if stop == start + 1:
        return str(start)
    return f"{start}-{stop - 1}"


def _size(count: int) -> str:
    """Format a number of bytes in the largest binary unit that it reaches."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _print_ranks(plan: dict[str, Any]) -> None:
    """Print each rank's shard and memory. A part that no rank holds gets no column."""
    parts = {name: title for name, title in PARTS.items() if any(name in row and row[name][1] for row in plan["ranks"])}
    lines = []
    for row in plan["ranks"]:
        spans = [_span(*row[name]) for name in parts]
        sizes = [_size(row[name]) for name in ("weight_bytes", "kv_bytes_per_token", "kv_cache_bytes")]
        lines.append([row["rank"], row["replica"], *spans, *sizes])
    figures = ["weights", "KV a token", f"KV of {plan['kv_cache_tokens']} tokens"]
    print_table(["rank", "replica", *parts.values()], figures, lines)
    fullest = max(plan["ranks"], key=lambda row: row.get("most_state_bytes", 0))
    if "most_state_bytes" in fullest:
        print(
            f"\nA sequence's states take up to {_size(fullest['state_bytes_per_sequence'])} on a rank. With their "
            f"snapshots, those of --max-num-seqs take {_size(fullest['most_state_bytes'])}."
        )
    if slot_bytes := max(row.get("adapter_bytes", 0) for row in plan["ranks"]):
        print(f"\nThe weights include up to {_size(slot_bytes)} of slots for adapters. The times leave adapters out.")


def _print_token_ranges(token_ranges: list[dict[str, Any]]) -> None:
    lines = []
    for row in token_ranges:
        tokens = _span(row["first"], row["last"] + 1)
        passes = "+".join(row["passes"]) or "-"
        sent = f"{_size(row['wire_bytes_at_first'])} to {_size(row['wire_bytes_at_last'])}"
        lines.append([tokens, passes, row["most_padded_rows"], sent])
    print_table(["tokens in a step", "passes"], ["most padded rows", "bytes that a rank sends"], lines)


def _print_graphs(graphs: list[dict[str, Any]]) -> None:
    """Print a line for each run of evenly spaced graph sizes."""
    if not graphs:
        print("no graphs")
        return
    lines = []
    for (padding, split), group in groupby(graphs, lambda row: (row["most_padded_rows"], row["split"])):
        sizes = [row["size"] for row in group]
        label = f"{sizes[0]} to {sizes[-1]} by {padding + 1}" if len(sizes) > 1 else sizes[0]
        lines.append([label, "yes" if split else "no", padding, f"{padding / sizes[0]:.0%}"])
    print_table(["graph sizes", "split"], ["most padded rows", "most padded share"], lines)


def _print(plan: dict[str, Any]) -> None:
    _print_ranks(plan)
    print()
    _print_token_ranges(plan["token_ranges"])
    print()
    _print_graphs(plan["graphs"])


def _print_predictions(modelled: dict[str, Any]) -> None:
    if fitting := modelled["sequences_that_fit"]:
        print(f"\nsequences of {modelled['context']} tokens that fit a replica's KV cache at once: {fitting}")
    if "skipped" in modelled:
        print(f"\nno predicted times: {modelled['skipped']}")
        return
    print()
    print_table(
        ["step", "with"],
        ["sequences", "tokens", "modelled ms", "in collectives", "ms without passes"],
        [
            [
                row["phase"],
                "+".join(row["passes"] + ["overlap"] * row["split"]) or "-",
                row["sequences"],
                row["tokens"],
                f"{row['us'] / 1000:.2f}",
                f"{row['collectives_us'] / row['us']:.0%}",
                f"{row['without_passes_us'] / 1000:.2f}",
            ]
            for row in modelled["steps"]
        ],
    )
    print(f"\nTimes are modelled: the GPU's alone, for a replica's sequences of {modelled['context']} tokens.")
    print(*modelled["sources"], sep="\n")
    if modelled["cluster"]["gbps"]:
        network = "network: {gbps:g} Gb/s a GPU and {latency_us:g} us, as stated; {gpus_per_node} GPUs a node"
        print(network.format_map(modelled["cluster"]))


def _print_training(training: dict[str, Any]) -> None:
    print()
    titles = ["weights", "masters and moments", "gradients", f"a pack of {training['pack_tokens']} tokens", "training"]
    print_table(["rank"], titles, [[rank, *map(_size, sizes)] for rank, *sizes in map(dict.values, training["ranks"])])
    print("\nA pack's memory is an estimate. The KV cache gives way to training.")


def _warn_of_uneven_experts(plan: dict[str, Any], ranks: int) -> None:
    """Warn if one of the `ranks` that share a copy of the experts holds more than twice its share."""
    counts = [len(range(*row["experts"])) for row in plan["ranks"][:ranks]]
    if ranks.bit_count() > 1 and (most := max(counts)) > 2 * ceil_div(sum(counts), ranks):
        warn(
            f"rank {counts.index(most)} holds {most} of the {sum(counts)} experts, because each of the {ranks} ranks "
            "takes a subtree of their sum; use a power of two of ranks"
        )


def _warn_of_unfitted_links(constants: Constants, ranks: int) -> None:
    """Warn if --fit brought curves for links, but none that serves this many ranks."""
    defaults = built_in()
    if constants.links == defaults.links or ranks <= 1:
        return
    if constants.link("all_reduce", ranks) is defaults.link("all_reduce", ranks):
        warn(f"--fit has no links for {ranks} ranks, so the built-in ones stand")


def _ways_to_shrink(spec: ModelSpec, settings: Settings) -> str:
    """Return advice on how to make a rank's weights smaller."""
    ways = {
        "raise --tp": settings.tp < LEAVES or not settings.in_leaves,
        "spread the experts with --enable-expert-parallel and a larger --dp": spec.has_experts,
        "use --quantization fp8": not spec.quantization,
    }
    return ", or ".join(way for way, helps in ways.items() if helps) or "raise --tp with --invariance batch"


def _warn_unless_states_fit(plan: dict[str, Any], gib: float) -> None:
    """Warn if a KV cache of a stated size fits a rank, but not beside the states of `max_num_seqs` sequences."""
    for row in plan["ranks"]:
        room = gib * 2**30 - row["weight_bytes"] - row["kv_cache_bytes"]
        if 0 <= room < row.get("most_state_bytes", 0):
            warn(
                f"rank {row['rank']}'s states ({_size(row['most_state_bytes'])}) do not fit beside its weights and KV "
                "cache, so fewer requests will run at once; lower --max-num-seqs, or drop --kv-cache-tokens"
            )
            return


def _warn_unless_it_fits(plan: dict[str, Any], gib: float, ways: str) -> None:
    """Warn if the fullest rank needs more than `gib` GiB. `ways` is the advice for when even its weights do not fit."""
    row = max(plan["ranks"], key=lambda row: row["weight_bytes"] + row["kv_cache_bytes"])
    weights = row["weight_bytes"]
    cache = row["kv_cache_bytes"]
    room = gib * 2**30
    if weights + cache > room:
        fitting = int(room - weights) // max(row["kv_bytes_per_token"], 1)
        remedy = f"at most {fitting} --kv-cache-tokens fit" if fitting > 0 else ways
        warn(
            f"rank {row['rank']}'s weights ({_size(weights)}) and KV cache ({_size(cache)}) do not fit "
            f"a card's {gib:g} GiB of memory; {remedy}"
        )


@with_options(
    without=(
        "backend",
        "device",
        "arithmetic",
        "load_format",
        "calibration_prompts",
        "seed",
        "timeout",
        "launcher",
        "transport",
        "gpu_memory_utilization",
        "enable_prefix_caching",
        "lora_modules",
        "max_loras",
    )
)
def plan(
    options: Options,
    config: Annotated[str | None, Argument(help="A config.json, or anything else that --model takes.")] = None,
    gpu_memory: Annotated[float, Option(help="A card's memory, in GiB. The default is an H100's.")] = H100_GIB,
    context: Annotated[int | None, Option(help="Tokens in a predicted sequence.", show_default=str(CONTEXT))] = None,
    fit: Annotated[list[Path] | None, Option(help="Your doctor.json, link_fit.json or kernel_fit.json.")] = None,
    gpus_per_node: Annotated[int, Option(help="More ranks than this cross nodes.")] = Cluster.gpus_per_node,
    network_gbps: Annotated[float | None, Option(help="Between nodes, in gigabits a second for each GPU.")] = None,
    network_latency_us: Annotated[float | None, Option(help="Of one message between nodes.")] = None,
    train: Annotated[bool, Option(help="Add the memory of training.")] = False,
    pack_tokens: Annotated[int | None, Option(min=1, help="For --train.", show_default=str(Recipe.pack_tokens))] = None,
    recompute: Annotated[bool, Option(help="For --train.")] = False,
    lora_r: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_target_modules: LoraTargets = None,
    frozen: Frozen = None,
    max_loras: Annotated[
        int | None, Option(min=1, help="Count slots for so many adapters, on every projection.", show_default="none")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print shards, memory, token ranges, graph sizes, bytes on the wire and modelled times. Needs only a config."""
    if config is not None:
        if options.model != Options.model:
            raise InputError(f"both {config} and --model {options.model} name a model; drop one of them")
        options = replace(options, model=config)
    if not 0 < gpu_memory < math.inf:
        raise InputError(f"--gpu-memory is {gpu_memory}; use a positive number of GiB")
    cluster = Cluster(gpus_per_node=gpus_per_node, gbps=network_gbps, latency_us=network_latency_us)
    constants = built_in()
    for path in fit or ():
        constants = constants.updated(read_table(path, LINK_RECORD), str(path))
    lora = lora_from(lora_r, lora_alpha, lora_target_modules)
    options = replace(options, device="cuda", load_format="dummy", max_loras=max_loras or Options.max_loras)
    opened = open_model(options, checks_base=False)
    checkpoint = opened.checkpoint
    trainable = trainable_of(opened, lora, frozen or ())
    settings = with_room_for_rank(opened.settings, options, trainable.max_rank)
    require_room_for_rank(trainable.max_rank, settings)
    asks_for_slots = max_loras or (options.max_lora_rank and not trainable.adapted)
    adapted = adaptable(checkpoint.spec) if asks_for_slots else trainable.adapted
    if any(getattr(options, flag.name) is not None for flag in fields(Tuning)):
        warn("the times follow no protocol limit, and assume that any --comm-sms fills the link; measure with doctor")
    _warn_of_unfitted_links(constants, cluster.local(settings.tp, settings.ranks))
    report = make_plan(checkpoint.spec, settings, adapted)
    gpu_bytes = int(gpu_memory * 2**30)
    report["predictions"] = predictions(checkpoint.spec, settings, constants, cluster, context, gpu_bytes, adapted)
    _warn_of_uneven_experts(report, settings.expert_ranks)
    _warn_unless_it_fits(report, gpu_memory, _ways_to_shrink(checkpoint.spec, settings))
    if settings.kv_cache_tokens:
        _warn_unless_states_fit(report, gpu_memory)
    if train or pack_tokens or recompute or lora or frozen:
        pack_tokens = pack_tokens or Recipe.pack_tokens
        rows = training_memory(checkpoint.spec, settings, pack_tokens, recompute=recompute, trainable=trainable)
        report["training"] = {"pack_tokens": pack_tokens, "recompute": recompute, "ranks": rows}
        most = max(row["total_bytes"] for row in rows)
        if most > gpu_memory * 2**30:
            can_spread = checkpoint.spec.has_experts and settings.dp > 1 and not settings.enable_expert_parallel
            ways = {
                "raise --dp or --tp": True,
                "lower --pack-tokens": True,
                "add --recompute": not recompute,
                "add --enable-expert-parallel": can_spread,
            }
            remedy = ", or ".join(way for way, helps in ways.items() if helps)
            warn(f"training takes {_size(most)} on a rank, and a card has {gpu_memory:g} GiB; {remedy}")
    if as_json:
        print(json.dumps({"model": checkpoint.name, "dtype": settings.dtype} | report))
        return
    dtypes = " and ".join(filter(None, (settings.dtype, checkpoint.spec.quantization)))
    layout = f"invariance {settings.invariance}, TP {settings.tp} x DP {settings.dp}"
    print(f"{checkpoint.name}, {checkpoint.spec.layers} layers, {dtypes}, {layout}\n")
    _print(report)
    _print_predictions(report["predictions"])
    if "training" in report:
        _print_training(report["training"])
