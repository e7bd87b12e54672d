"""Measures what the same bits cost: it times each kernel, and whole steps, against the fastest baseline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

from samesum.core.adapters.lora import LoRA
from samesum.core.model.presets import CONFIGS, PRESETS, config_of, preset
from samesum.core.model.spec import GatedDeltaSpec, ModelSpec
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.numerics.orders import KIB, MIB
from samesum.experiments import Context, Plot, main
from samesum.experiments.benchmarks import (
    attention,
    collectives,
    cpu_decode,
    delta,
    limits,
    lora,
    matmuls,
    models,
    trainer,
    training,
)
from samesum.experiments.benchmarks.suite import TOKENS, Benchmark, Row, experiment_of, matmuls_of

MODEL = "llama-3.1-8b"
LARGE = PRESETS["llama-3.3-70b"]
RANKS = 4
SIZES = {
    "all-reduce-small": (8 * KIB, 24 * KIB, 64 * KIB, 128 * KIB),
    "all-reduce-large": (512 * KIB, 2 * MIB, 8 * MIB, 32 * MIB),
}
NORM_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128)
BATCHES = (1, 8, 64)
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_PART = "lora"
DELTA_PART = "delta"
EXPERTS_PART = "experts"


def all_reduces(ranks: int) -> Iterator[Benchmark]:
    """Yield the all-reduce at each size on this many ranks.

    On 8 ranks that share a GPU, PyTorch's two-shot kernel stalls from 8 MiB on, so those sizes have no fair baseline.
    """
    for kernel, sizes in SIZES.items():
        for size in sizes:
            if ranks == 8 and size >= 8 * MIB:
                continue
            case = f"{size // KIB} KiB, {ranks} ranks"
            yield Benchmark(kernel, case, ranks, partial(collectives.all_reduce, size=size))


def fused_norms(kernel: str, row: Callable[..., Row], counts: Sequence[int] = NORM_TOKENS) -> Iterator[Benchmark]:
    """Yield the fused all-reduce and norm at each token count, as `row` measures it."""
    for tokens in counts:
        yield Benchmark(
            kernel, f"{tokens} tokens, {RANKS} ranks", RANKS, partial(row, tokens=tokens, width=LARGE.width)
        )


def fused_matmuls() -> Iterator[Benchmark]:
    """Yield each matmul of the 70B shape, fused with its collective."""
    for tokens, (name, (n, k, leaves)) in product((512, 4096), matmuls_of(LARGE).items()):
        case = f"{name} + reduce-scatter" if leaves > 1 else f"all-gather + {name}"
        row = partial(matmuls.fused, tokens=tokens, n=n, k=k, leaves=leaves)
        yield Benchmark(f"async-tp-{tokens}", f"{case}, {RANKS} ranks", RANKS, row)


def plain_matmuls(kernel: str, spec: ModelSpec = PRESETS[MODEL], counts: Sequence[int] = TOKENS) -> Iterator[Benchmark]:
    """Yield each matmul of a block at each token count. `kernel` says whether it is in FP8, or in `batch` mode."""
    measure = matmuls.block_fp8 if "fp8" in kernel else matmuls.matmul
    for (name, (n, k, leaves)), tokens in product(matmuls_of(spec).items(), counts):
        row = partial(measure, tokens=tokens, n=n, k=k, leaves=1 if kernel.endswith("batch") else leaves)
        yield Benchmark(kernel, f"{name}, {tokens} tokens", 1, row)


def attentions(spec: ModelSpec, lengths: Sequence[int], batches: Sequence[int]) -> Iterator[Benchmark]:
    """Yield attention in prefill at each length, and in decode at each batch on the shortest and the longest."""
    row = partial(attention.attention, spec=spec.attentions[0])
    for tokens in lengths:
        yield Benchmark(
            "attention-prefill", f"{tokens} tokens", 1, partial(row, sequences=1, tokens=tokens, keys=tokens)
        )
    for batch, keys in product(batches, dict.fromkeys((lengths[0], lengths[-1]))):
        yield Benchmark(
            "attention-decode", f"batch {batch}, {keys} keys", 1, partial(row, sequences=batch, tokens=1, keys=keys)
        )


def steps(model: str, batches: Sequence[int], lengths: Sequence[int]) -> Iterator[Benchmark]:
    """Yield a whole decode step at each batch, and a whole prefill at each length."""
    row = partial(models.step, model=model)
    for batch in batches:
        yield Benchmark("decode", f"batch {batch}", 1, partial(row, sequences=batch, tokens=1, keys=models.DECODE_KEYS))
    for tokens in lengths:
        yield Benchmark("prefill", f"{tokens} tokens", 1, partial(row, sequences=1, tokens=tokens, keys=tokens))


def graphs_against_eager(model: str = MODEL, count: int = 1000) -> Benchmark:
    row = partial(models.graphs_against_eager, model=model, steps=count)
    return Benchmark("decode-graphs", f"batch 1, {count} steps", 1, row)


def _kernels() -> Iterator[Benchmark]:
    """Yield our all-reduce against PyTorch's, and our matmul against cuBLAS."""
    for size, tensor in product((24 * KIB, 512 * KIB, 8 * MIB), ("ordinary", "symmetric")):
        row = partial(collectives.all_reduce, size=size, symmetric=tensor == "symmetric")
        yield Benchmark("all-reduce", f"{size // KIB} KiB, {RANKS} ranks, {tensor} tensor", RANKS, row)
    for mode in ("batch", "full"):
        yield from plain_matmuls(f"matmul-{mode}")


def _fused() -> Iterator[Benchmark]:
    """Yield the fused norm against our ops apart, and the fused matmuls against PyTorch's."""
    yield from fused_norms("all-reduce-norm", collectives.all_reduce_norm_apart)
    yield from fused_matmuls()


def _fp8() -> Iterator[Benchmark]:
    """Yield a layer's memory under each scheme, and block FP8 against `torch._scaled_mm` in both modes."""
    for scheme in (None, *SCHEMES):
        row = partial(limits.layer_bytes, model=MODEL, scheme=scheme)
        yield Benchmark("layer-memory", scheme or "bfloat16", 1, row)
    for mode in ("batch", "full"):
        yield from plain_matmuls(f"matmul-fp8-block-{mode}")


def _families(window: int = 1024, lengths: Sequence[int] = (2048, 8192)) -> Iterator[Benchmark]:
    """Yield attention with a window on the 8B's heads, and latent attention on V2-Lite's."""
    heads, latent = (PRESETS[name].attentions[0] for name in (MODEL, "deepseek-v2-lite"))
    row = partial(attention.window, spec=heads, tokens=lengths[-1], size=window)
    yield Benchmark("attention-window", f"{window} of {lengths[-1]} tokens", 1, row)
    for tokens in lengths:
        row = partial(attention.latent, spec=latent, sequences=1, tokens=tokens, keys=tokens)
        yield Benchmark("latent-prefill", f"{tokens} tokens", 1, row)
    for batch in (8, 256):
        row = partial(attention.latent, spec=latent, sequences=batch, tokens=1, keys=window)
        yield Benchmark("latent-decode", f"batch {batch}, {window} keys", 1, row)


def _training(
    config: dict[str, Any] = training.QWEN3_1_7B, lengths: Sequence[int] = (1024, 2048, 4096, 8192)
) -> Iterator[Benchmark]:
    """Yield the backward passes on the Qwen3-1.7B shape. Each case has as many tokens as the longest length."""
    for kernel, row, sequence_lengths in (
        ("attention-backward", training.attention, lengths),
        ("forward-backward", training.step, dict.fromkeys((lengths[0], lengths[-1]))),
    ):
        for tokens in sequence_lengths:
            sizes: dict[str, Any] = {"sequences": lengths[-1] // tokens, "tokens": tokens}
            yield Benchmark(kernel, f"{sizes['sequences']} x {tokens} tokens", 1, partial(row, config=config, **sizes))


def _trainer(config: dict[str, Any] = training.QWEN3_1_7B, length: int = 1024) -> Iterator[Benchmark]:
    """Yield the trainer's step, its wait for a rollout and its memory, on the same shape in packs of 8 sequences."""
    shape: dict[str, Any] = {"config": config, "length": length}
    yield Benchmark("training-step", f"32 x {length} tokens", 1, partial(trainer.whole_step, **shape, packs=4))
    yield Benchmark(
        "rollout-wait", "a full KV cache", 1, partial(trainer.wait_for_rollout, **shape, cached_tokens=1 << 22)
    )
    yield Benchmark("training-memory", "2 to 16 packs", 1, partial(trainer.memory_growth, **shape, packs=16, steps=1))
    short_steps = partial(trainer.memory_growth, config=config | {"num_hidden_layers": 4}, length=length // 16, packs=2)
    yield Benchmark("training-memory", "200 steps of 4 layers", 1, partial(short_steps, steps=200))


def _experts(context: Context) -> Iterator[Benchmark]:
    """Yield training steps with experts. At 18 bytes a parameter, 80 GB hold four layers of the 30B, or of V2-Lite."""
    is_small = context.quick or context.device == "cpu"
    layers_by_model = {"tiny-moe": 1, "tiny-latent": 2} if is_small else {"qwen3-30b-a3b": 4, "deepseek-v2-lite": 4}
    packs, length = (1, 8) if is_small else (4, 1024)
    sequences = packs * trainer.SEQUENCES_PER_PACK
    for name, layers in layers_by_model.items():
        config = CONFIGS[name] | {"num_hidden_layers": layers} if name in CONFIGS else config_of(preset(name, layers))
        step = partial(trainer.whole_step, config=config, packs=packs, length=length)
        yield Benchmark("training-step", f"{name}, {layers} layers, {sequences} x {length} tokens", 1, step)


def _lora(context: Context) -> Iterator[Benchmark]:
    """Yield a LoRA step against PEFT, and the memory of rollouts with a step. A small run takes tiny models."""
    is_small = context.quick or context.device == "cpu"
    dense, with_experts = ("tiny", "tiny-moe") if is_small else (MODEL, "qwen3-30b-a3b")
    size = lora.SMALL_ROLLOUTS if is_small else lora.Rollouts()
    rank_16 = LoRA(r=16)
    packs = 1 if is_small else 2
    step = partial(lora.whole_step, model=dense, lora=rank_16, packs=packs, length=size.length)
    yield Benchmark("lora-step", f"{dense}, {packs} x {size.pack_tokens} tokens", 1, step)

    memory = partial(lora.memory, device=context.device, size=size)
    yield Benchmark("lora-memory", dense, 0, partial(memory, dense, rank_16, recompute=False))
    # Without recomputation, a pack does not fit in 80 GB beside the 30B's weights.
    experts_at_rank_2 = replace(rank_16, rank_pattern={r"experts\.\d+\.\w+": 2})
    row = partial(memory, with_experts, experts_at_rank_2, recompute=True)
    yield Benchmark("lora-memory", f"{with_experts}, experts at rank 2, recompute", 0, row)


def _delta(context: Context) -> Iterator[Benchmark]:
    """Yield the gated delta layer's kernels and a training step, on Qwen3.5-9B's shape. A small run takes tiny ones."""
    is_small = context.quick or context.device == "cpu"
    spec = PRESETS["tiny-hybrid" if is_small else "qwen3.5-9b"].blocks[0].attention
    assert isinstance(spec, GatedDeltaSpec)
    prefills = [(2, 4)] if is_small else [(8, 1024), (1, 8192)]
    decodes = [(2, 1)] if is_small else [(1, 1), (16, 1), (256, 1)]
    for kernel, row, shapes in (
        ("delta-kernels", delta.kernels, prefills + decodes),
        ("delta-forward-backward", delta.passes, prefills),
        ("delta-recurrence", delta.recurrence, prefills + decodes),
    ):
        for sequences, tokens in shapes:
            case = f"batch {sequences}, decode" if tokens == 1 else f"{sequences} x {tokens} tokens"
            yield Benchmark(kernel, case, 1, partial(row, spec=spec, sequences=sequences, tokens=tokens))
    if not context.quick:
        step = partial(delta.training_step, config=delta.QWEN3_5_9B_SLICE, packs=4, length=1024)
        yield Benchmark("delta-training-step", "32 x 1024 tokens", 1, step)


def _hopper_reference() -> Benchmark:
    return Benchmark("hopper-reference", "16 x 4096 x 4096, 2 cores", 0, partial(limits.reference_rate, 16, 4096))


def _cpu() -> Iterator[Benchmark]:
    """Yield what runs on the CPU, whatever the device: the reference's matmul, and decoding a small real model."""
    yield _hopper_reference()
    row = partial(cpu_decode.against_transformers, CPU_MODEL, tokens=64)
    yield Benchmark("cpu-decode", "SmolLM2-135M, batch 1, 64 tokens", 0, row)


PARTS: dict[str, Callable[[], Iterable[Benchmark]]] = {
    "kernels": _kernels,
    "fused": _fused,
    "decode": lambda: [graphs_against_eager()],
    "fp8": _fp8,
    "families": _families,
    "training": _training,
    "trainer": _trainer,
    "cpu": _cpu,
}


def _quick() -> Iterator[Benchmark]:
    """Yield a few tiny cases that a CPU can run."""
    yield from plain_matmuls("matmul-full", PRESETS["tiny"], (16,))
    yield from plain_matmuls("matmul-fp8-block", PRESETS["tiny"], (16,))
    yield from attentions(PRESETS["tiny"], (128,), (2,))
    yield from islice(_families(64, (128,)), 3)
    yield from _training(training.TINY, (64,))
    yield next(_trainer(training.TINY, 8))
    yield graphs_against_eager("tiny", 20)
    yield Benchmark("time-growth", "10 to 100 tokens", 1, partial(limits.time_growth, model="tiny", tokens=10))


def benchmarks(context: Context) -> Iterator[Benchmark]:
    """Yield the benchmarks of one part, of a quick run, or of a full run."""
    if context.part == LORA_PART:
        yield from _lora(context)
        return
    if context.part == DELTA_PART:
        yield from _delta(context)
        return
    if context.part == EXPERTS_PART:
        yield from _experts(context)
        return
    if context.part:
        yield from PARTS[context.part]()
        return
    if context.quick:
        yield from _quick()
        return
    # These two come first, while no rank holds the GPU's memory or a core.
    yield Benchmark("first-token", MODEL, 0, partial(limits.first_token, MODEL, context.device))
    yield _hopper_reference()
    yield from all_reduces(8)
    yield from all_reduces(RANKS)
    yield from fused_norms("all-reduce-norm", collectives.all_reduce_norm)
    yield from fused_norms("all-reduce-norm-apart", collectives.all_reduce_norm_apart)
    yield from fused_matmuls()
    yield from all_reduces(2)
    for kernel in ("matmul-batch", "matmul-full", "matmul-fp8-block"):
        yield from plain_matmuls(kernel)
    yield from attentions(PRESETS[MODEL], (1024, 2048, 4096, 8192), BATCHES)
    yield from steps(MODEL, BATCHES, (2048, 8192))
    yield graphs_against_eager()
    yield Benchmark("weight-streaming", "decode at batch 1", 1, partial(limits.weight_streaming, model=MODEL))
    for kernel, row in (("time-growth", limits.time_growth), ("memory-growth", limits.memory_growth)):
        yield Benchmark(kernel, "800 to 8000 tokens", 1, partial(row, model=MODEL, tokens=800))


QUESTION = "How fast are our kernels and whole steps against the fastest peer?"
AGAINST_BASELINE = Plot(x="case", y=["ours_us", "peer_us"], y_label="µs", panels="kernel", bars=True)
WHOLE_STEPS = replace(AGAINST_BASELINE, y_label="µs a step", where={"kernel": ["decode", "prefill"]})


def plot_of(context: Context) -> Plot:
    """Show the whole steps of a full run, and in a smaller one every case that is timed against a baseline."""
    if context.part == LORA_PART:
        return replace(WHOLE_STEPS, where={"kernel": "lora-step"})
    return AGAINST_BASELINE if context.part or context.quick else WHOLE_STEPS


EXPERIMENT = replace(
    experiment_of("speed", QUESTION, benchmarks), plot=plot_of, parts=(*PARTS, LORA_PART, DELTA_PART, EXPERTS_PART)
)


if __name__ == "__main__":
    main(EXPERIMENT)
