"""The kernels that real models need build for other cards than Hopper, within each card's shared memory."""

import re
from pathlib import Path

import pytest
import torch

from samesum import InputError
from samesum.core.cards import ADA, BLACKWELL, why_unsupported
from samesum.core.model.spec import MlpSpec
from samesum.core.numerics.fp8 import SCHEMES
from samesum.torch_backend.kernels import device, launcher
from samesum.torch_backend.kernels.backward.optimizer import adamw
from tests import sm90
from tests.model_launches import Rank

ARCHITECTURES = (80, 89, 100, 120)
TENSOR_MEMORY_COLUMNS = 512  # of an SM of sm_100
INEXACT = re.compile(r"(?<!ex2)(?<!rcp)\.approx|div\.full|tf32")
ONE_TOKEN, PREFILL = (1,), (4096,)
BOTH = ONE_TOKEN + PREFILL
POWERS_OF_TWO = tuple(1 << bits for bits in range(14))  # a launcher's choice changes only above one of them

LLAMA = Rank("llama-3.1-8b")
SPLIT_LLAMA = Rank("llama-3.3-70b", tp=4)
GEMMA = Rank("gemma-3-4b")  # heads of 256, and a window
GPT_OSS = Rank("gpt-oss-120b")  # sinks, biases, and widths that fill no tile
QWEN = Rank("qwen3-30b-a3b")
HYBRID = Rank("qwen3.5-9b")
DEEPSEEK = Rank("deepseek-r1", tp=8, scheme="fp8-block")

# For each area, the parts that take the most shared memory, and each kernel at least once.
AREAS = {
    "dense": [
        (LLAMA, Rank.mlp, (1, 64, 128, 4096)),
        (LLAMA, Rank.rows, ONE_TOKEN),
        (GEMMA, Rank.rows, ONE_TOKEN),
        (LLAMA, Rank.sampling, ONE_TOKEN),
        (Rank("llama-3.1-8b", dtype=torch.float16), Rank.mlp, PREFILL),
    ],
    "attention": [
        (LLAMA, Rank.attention, BOTH),
        (GEMMA, Rank.attention, BOTH),
        (GPT_OSS, Rank.attention, BOTH),
        (Rank("deepseek-r1", tp=8), Rank.attention, BOTH),
        (LLAMA, Rank.planned_decode, ONE_TOKEN),
        (GEMMA, Rank.planned_decode, ONE_TOKEN),
    ],
    "experts": [
        (QWEN, Rank.router, BOTH),
        (QWEN, Rank.experts, (1, 512, 4096)),
        (GPT_OSS, Rank.experts, PREFILL),
        (Rank("deepseek-r1", tp=8), Rank.router, PREFILL),
    ],
    "collectives": [
        (SPLIT_LLAMA, Rank.collectives, ONE_TOKEN),
        (SPLIT_LLAMA, Rank.fused_norms, ONE_TOKEN),
        (SPLIT_LLAMA, Rank.fused_matmuls, PREFILL),
    ],
    "training": [
        (QWEN, Rank.attention_gradients, PREFILL),
        (GEMMA, Rank.attention_gradients, PREFILL),
        (LLAMA, Rank.dense_gradients, PREFILL),
        (QWEN, Rank.expert_gradients, PREFILL),
        (GPT_OSS, Rank.sink_gradients, PREFILL),
    ],
    "hybrid": [
        (HYBRID, Rank.delta_layer, (300,)),
        (HYBRID, Rank.gates, PREFILL),
    ],
    "adapters": [
        (LLAMA, Rank.adapted_mlp, (1, 64, 4096)),
        (QWEN, Rank.adapted_experts, BOTH),
    ],
    "fp8": [
        (Rank("llama-3.1-8b", scheme="fp8-token"), Rank.mlp, BOTH),
        (DEEPSEEK, Rank.mlp, PREFILL),
        (DEEPSEEK, Rank.rows, ONE_TOKEN),
        (DEEPSEEK, Rank.experts, BOTH),
        (DEEPSEEK, Rank.adapted_mlp, PREFILL),
        (DEEPSEEK, Rank.dequantized_weight, ONE_TOKEN),
    ],
}


def fp8_instructions(ptx):
    """Return the tensor-core instructions of a kernel whose products are in FP8."""
    return set(re.findall(r"tcgen05\.mma\S*?kind::\w+|mma\.sync\S*", ptx))


def require_the_promised_instructions(kernel, architecture):
    ptx, ttgir = kernel.asm["ptx"], kernel.asm.get("ttgir", "")
    assert f".target sm_{architecture}" in ptx
    assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
    assert not INEXACT.search(ptx), kernel.name
    multiplies_in_fp8 = "matmul" in kernel.name and "f8E4M3FN" in ttgir
    instructions = fp8_instructions(ptx)
    if multiplies_in_fp8 and "lora_chain" in kernel.asm["source"]:  # an adapter's chain is in 16 bits
        ttgir = re.sub(r"xbf16, #ttg.dot_op<[^>]*kWidth = 2", "", ttgir)
        instructions = {name for name in instructions if not name.endswith(("bf16.bf16.f32", "kind::f16"))}
    # A thread that held more of K than the instruction gives it would add the products in another order.
    assert set(re.findall(r"kWidth = (\d+)", ttgir)) <= {"4" if multiplies_in_fp8 else "2"}, kernel.name
    if multiplies_in_fp8:
        in_registers = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
        expected = "tcgen05.mma.cta_group::1.kind::f8f6f4" if architecture == 100 else in_registers
        assert instructions == {expected}, kernel.name


def build(architecture, launches):
    with sm90.compiling(architecture) as kernels:
        for rank, part, token_counts in launches:
            for tokens in token_counts:
                part(rank, tokens)
    assert kernels
    for kernel in set(kernels):
        require_the_promised_instructions(kernel, architecture)


def takes_long(architecture, area):
    return area == "hybrid" or (architecture == 120 and area in ("attention", "training", "adapters"))


@pytest.mark.parametrize(
    ("architecture", "area"),
    [
        pytest.param(number, area, marks=pytest.mark.large if takes_long(number, area) else pytest.mark.slow)
        for number in ARCHITECTURES
        for area in AREAS
        if area != "fp8" or number >= ADA
    ],
)
def test_each_area_builds(architecture, area):
    build(architecture, AREAS[area])


@pytest.mark.slow
def test_the_installed_assembler_is_refused_if_and_only_if_it_fuses_packed_floats():
    flat = torch.empty(4096)
    with sm90.compiling(BLACKWELL) as kernels:
        adamw(flat, flat, flat, flat, flat.bfloat16(), [1.0] * 9)
    [kernel] = kernels
    assert "fma." not in kernel.asm["ptx"]
    card = sm90.CARDS[BLACKWELL]._replace(ptxas=device.blackwell_ptxas())
    assert ("FFMA2" in sm90.cuobjdump(kernel, "-sass")) == bool(why_unsupported(card))


def test_the_areas_launch_every_kernel_that_is_not_for_hopper_alone(monkeypatch):
    launched = set()
    monkeypatch.setattr(launcher, "run", lambda kernel, *_, **__: launched.add(kernel.__name__))
    with sm90.choosing_for(ADA):
        for launches in AREAS.values():
            for rank, part, token_counts in launches:
                for tokens in token_counts:
                    part(rank, tokens)
    sources = "".join(path.read_text() for path in Path(launcher.__file__).parent.rglob("*.py"))
    in_the_source = set(re.findall(r"launcher\.run\(\s*(_\w+)", sources))
    for_hopper = {name for name in in_the_source if name.startswith("_specialised")} | {"_paired_matmul", "_widen_term"}
    for_experiments = {"_book"}
    assert in_the_source - launched == for_hopper | for_experiments


def all_parts(rank):
    """Return every part of a model on this rank, at every token count that changes a launcher's choice."""
    spec = rank.spec
    parts = [Rank.projections, Rank.attention, Rank.rows]
    parts += [Rank.router, Rank.experts] if spec.has_experts else []
    parts += [Rank.mlp] if isinstance(spec.blocks[0].mixer, MlpSpec) else []
    launches = [(rank, part, POWERS_OF_TWO) for part in parts]
    launches.append((rank, Rank.sampling, ONE_TOKEN))
    if rank.tp > 1:
        launches += [(rank, Rank.collectives, ONE_TOKEN), (rank, Rank.fused_norms, ONE_TOKEN)]
        launches.append((rank, Rank.fused_matmuls, (64, 512, 8192)))
    attention = spec.blocks[0].attention
    if not (rank.scheme or attention.latent or attention.sinks):
        launches += [(rank, Rank.attention_gradients, PREFILL), (rank, Rank.dense_gradients, (128, 4096))]
        launches += [(rank, Rank.expert_gradients, PREFILL)] if spec.has_experts else []
    return launches


WHOLE_MODELS = [
    LLAMA,
    SPLIT_LLAMA,
    GEMMA,
    GPT_OSS,
    QWEN,
    Rank("deepseek-v2-lite", tp=2),
    Rank("smollm2-135m", dtype=torch.float16),
    Rank("llama-3.1-8b", tp=2, dtype=torch.float32),
    DEEPSEEK,
    *(Rank("llama-3.1-8b", tp=2, scheme=scheme) for scheme in SCHEMES if scheme != DEEPSEEK.scheme),
]


@pytest.mark.large
@pytest.mark.parametrize(
    ("architecture", "rank"),
    [(number, rank) for number in ARCHITECTURES for rank in WHOLE_MODELS if not rank.scheme or number >= ADA],
    ids=lambda value: f"{value.model}-tp{value.tp}-{value.scheme or value.dtype}" if isinstance(value, Rank) else None,
)
def test_whole_models_build_at_every_token_count(architecture, rank):
    build(architecture, all_parts(rank))


@pytest.mark.parametrize("part", [Rank.mlp, Rank.experts, Rank.fused_norms])
def test_fp8_on_an_a100_is_refused_before_a_kernel_is_built(part):
    with sm90.compiling(80) as kernels, pytest.raises(InputError, match=r"A100 \(sm_80\) has no FP8"):
        part(DEEPSEEK, 1)
    assert not kernels
