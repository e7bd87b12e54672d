"""The options that `Engine` and the commands share."""

import datetime
import functools
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from samesum.core.adapters.adapter import MAX_LORAS
from samesum.core.errors import InputError, require_choice, warn
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.presets import PRESETS
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.constants import BITS_VERSION
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.numerics.orders import ORDER_NAMES, Order
from samesum.core.numerics.versions import VARIABLE, chosen_version
from samesum.core.records import read_table
from samesum.core.settings.pass_ranges import Passes
from samesum.core.settings.protocols import COMM_SMS, Tuning
from samesum.core.settings.settings import DEFAULT_TIMEOUT, Settings
from samesum.core.settings.thresholds import RECORD, with_thresholds
from samesum.core.text.prompt_files import read_prompts
from samesum.core.text.prompts import as_prompts, tokens_of
from samesum.core.text.tokenizer import Tokenizer

Launcher = Annotated[
    str | None,
    Option(help="own starts the ranks, and external joins srun's.", show_default="external under torchrun"),
]
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


def our_dtype(dtype: Any) -> str:
    """Return our name for a dtype, which may also be given as vLLM's "half" or "float"."""
    name = dtype_name(dtype)
    return _VLLM_DTYPES.get(name, name)


def whole_numbers(flag: str, values: Iterable[str | int] | None) -> tuple[int, ...]:
    """Parse the integers of a flag that is repeated or lists them with commas, and drop duplicates."""
    try:
        numbers = [int(number) for text in values or () for number in str(text).split(",")]
    except (ValueError, TypeError):
        raise InputError(f"{flag} is {values!r}; give a list of whole numbers, like 1,2,4") from None
    return tuple(dict.fromkeys(numbers))


def default_device() -> str:
    """Return "cuda" if there is a GPU, and otherwise "cpu"."""
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


def _warn_of_unused_tuning(settings: Settings) -> None:
    tuning = settings.tuning
    symmetric = settings.device == "cuda" and settings.transport in (None, "symmetric")
    if tuning != Tuning() and not (symmetric and settings.ranks > 1):
        warn("--comm-sms and the protocol limits have no effect without several ranks on symmetric memory")
    elif 0 < (tuning.two_round_bytes or 0) <= (tuning.one_round_bytes or 0):
        warn("--two-round-bytes has no effect unless it is above --one-round-bytes")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options as the user gave them. Each field is a flag and a keyword of `Engine`; `resolve` checks them."""

    model: Annotated[
        str,
        Option(
            help=f"A hub name or a folder, also of a PEFT adapter; a config.json; or a preset: {', '.join(PRESETS)}."
        ),
    ] = "tiny"
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.", show_default="main")] = None
    layers: Annotated[int | None, Option(help="A preset's layer count, or a checkpoint's first layers.")] = None
    load_format: Annotated[str, Option(help="auto, or dummy for made-up weights.")] = "auto"
    seed: Annotated[
        int, Option(help="For sampling and random prompts. It also draws dummy weights, as a preset's.")
    ] = 0
    date: Annotated[
        str | None, Option(help="The day that a chat template prints, like 2025-01-31.", show_default="today")
    ] = None
    backend: Annotated[str, Option(help="torch; jax, which predicts its bits on a CPU; in diff, transformers.")] = (
        "torch"
    )
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", "-tp", help="Ranks that share each layer.")] = 1
    dp: Annotated[int, Option("--dp", "--data-parallel-size", "-dp", help="Replicas that share the prompts.")] = 1
    enable_expert_parallel: Annotated[bool, Option(help="Spread the experts over all TP x DP ranks.")] = False
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="the GPU if there is one")] = None
    arithmetic: Annotated[
        str | None, Option(help=f"That JAX predicts: {', '.join(ARITHMETICS)}.", show_default="the device's")
    ] = None
    dtype: Annotated[str, Option(help="float32, bfloat16, float16 (half), or auto for the checkpoint's.")] = "auto"
    invariance: Annotated[str, Option(help="The bits ignore: nothing (off), the batch (batch), or TP too (full).")] = (
        "full"
    )
    bits_version: Annotated[
        int | None, Option(help="1 gives the bits of the first release.", show_default=f"{VARIABLE}, or {BITS_VERSION}")
    ] = None
    order: Annotated[str | None, Option(help=f"Sum one partial per rank in this order: {', '.join(ORDER_NAMES)}.")] = (
        None
    )
    size_limit: Annotated[int | None, Option(help="by-size's limit, in bytes.", show_default="8 MiB")] = None
    order_above: Annotated[str | None, Option(help="by-size's order above it.", show_default="nccl-ring")] = None
    quantization: Annotated[str | None, Option(help=f"fp8, {', '.join(SCHEMES)}.", show_default="the checkpoint's")] = (
        None
    )
    calibration_prompts: Annotated[Path | None, Option(help="Prompts that give fp8-tensor its static scales.")] = None
    transport: Annotated[str | None, Option(help="symmetric, gloo or nccl.", show_default="the fastest")] = None
    timeout: Annotated[float, Option(help="Seconds that a rank waits for a peer.")] = DEFAULT_TIMEOUT
    launcher: Launcher = None
    comm_sms: Annotated[
        int | None, Option(help="SMs for a collective that overlaps with other work.", show_default=str(COMM_SMS))
    ] = None
    one_round_bytes: Annotated[
        int | None, Option(help="The largest all-reduce in one round.", show_default="by the ranks")
    ] = None
    two_round_bytes: Annotated[int | None, Option(help="The largest in two.", show_default="by the ranks")] = None
    enable_sp: Annotated[bool | None, Option(help="Sequence parallelism.", show_default="from a width of 8192")] = None
    sp_min_token_num: Annotated[int | None, Option(help="SP runs from this many tokens.", show_default="by size")] = (
        None
    )
    fuse_gemm_comms: Annotated[bool | None, Option(help="Async TP.", show_default="where SP runs")] = None
    fuse_allreduce_rms: Annotated[bool | None, Option(help="Fuse all-reduce and norm.", show_default="on")] = None
    fusion_max_token_num: Annotated[int | None, Option(help="Fuse up to this many tokens.", show_default="by size")] = (
        None
    )
    thresholds: Annotated[Path | None, Option(help="The tuned_thresholds.json of `samesum run thresholds`.")] = None
    prefer: Annotated[str, Option(help="sp or fusion, where both apply.")] = Passes.prefer
    fused_ops: Annotated[str, Option(help="samesum, or in off mode pytorch, for async TP.")] = Passes.fused_ops
    enforce_eager: Annotated[bool, Option(help="Use no CUDA graphs.")] = False
    cudagraph_capture_sizes: Annotated[
        list[str] | None, Option(help="Batch sizes, like 1,2,4,8.", show_default="vLLM's")
    ] = None
    enable_dbo: Annotated[bool, Option(help="Dual-batch overlap.")] = False
    dbo_decode_token_threshold: Annotated[int, Option(help="Split a decode step from this many tokens.")] = (
        Settings.dbo_decode_token_threshold
    )
    dbo_prefill_token_threshold: Annotated[int, Option(help="Split any other step from this many.")] = (
        Settings.dbo_prefill_token_threshold
    )
    max_num_batched_tokens: Annotated[int, Option(help="The most tokens in one step.")] = (
        Settings.max_num_batched_tokens
    )
    max_num_seqs: Annotated[int, Option(help="The most prompts in one step.")] = Settings.max_num_seqs
    max_model_len: Annotated[
        int | None, Option(help="Refuse longer requests, and choose LongRoPE's angles.", show_default="the model's")
    ] = None
    kv_cache_tokens: Annotated[int | None, Option(help="A replica's KV cache.", show_default="by the requests")] = None
    gpu_memory_utilization: Annotated[float, Option(help="The share of a GPU that the KV cache may fill it to.")] = (
        Settings.gpu_memory_utilization
    )
    enable_prefix_caching: Annotated[
        bool | None, Option(help="Share prefixes between requests.", show_default="where the batch changes no bit")
    ] = None
    lora_modules: Annotated[
        list[str] | None, Option(help="Load a PEFT adapter, as NAME=FOLDER or NAME=org/name. May be repeated.")
    ] = None
    max_loras: Annotated[int, Option(help=f"The most adapters in one step, up to {MAX_LORAS}. More take turns.")] = (
        Settings.max_loras
    )
    max_lora_rank: Annotated[
        int | None,
        Option(help="The largest rank of an adapter.", show_default=f"{Settings.max_lora_rank}, or the model's own"),
    ] = None
    enable_eplb: Annotated[bool, Option(hidden=True)] = False
    pipeline_parallel_size: Annotated[int, Option("--pipeline-parallel-size", "--pp", hidden=True)] = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic | np.ndarray):
                object.__setattr__(self, name, value.tolist())

    def day(self) -> datetime.date:
        """Return the day that chat templates take for today."""
        if self.date is None:
            return datetime.date.today()
        try:
            return datetime.datetime.fromisoformat(str(self.date)).date()
        except ValueError:
            raise InputError(f"--date is {self.date!r:.40}; give the year, month and day, like 2025-01-31") from None

    def _order(self) -> Order | None:
        """Return the order of sums that --order, --size-limit and --order-above ask for, if any."""
        if isinstance(self.order, Order):
            return self.order
        if self.order is not None:
            require_choice("order", self.order, ORDER_NAMES)
        by_size_options: dict[str, Any] = {"size_limit": self.size_limit, "above": self.order_above}
        by_size_options = {name: value for name, value in by_size_options.items() if value is not None}
        if by_size_options and self.order != "by-size":
            raise InputError("--size-limit and --order-above belong to --order by-size; add it")
        return Order(self.order, **by_size_options) if self.order else None

    def _tuned_thresholds(self) -> dict[str, Any] | None:
        """Read the file of --thresholds, if there is one."""
        if self.thresholds is None:
            return None
        if not isinstance(self.thresholds, str | Path):
            raise InputError(f"--thresholds is {self.thresholds!r:.80}; give a file's path")
        return read_table(self.thresholds, RECORD)

    def resolve(self) -> tuple[Checkpoint, Settings]:
        """Return the opened checkpoint and the settings to run it with, or raise `InputError`.

        The flags are checked before the model is opened, which may need a download.
        """
        if self.pipeline_parallel_size != 1:
            raise InputError("pipeline parallelism is not supported; use --tp")
        if self.enable_eplb:
            raise InputError("expert load balancing is not supported; drop --enable-eplb")
        if self.bits_version is not None and self.invariance == "off":
            warn("--bits-version has no effect with --invariance off")
        dtype = our_dtype(self.dtype)
        setting_values: dict[str, Any] = {flag.name: getattr(self, flag.name, None) for flag in fields(Settings)} | {
            "order": self._order(),
            "bits_version": chosen_version(self.bits_version),
            "predicted": self.arithmetic,
            "max_lora_rank": Settings.max_lora_rank if self.max_lora_rank is None else self.max_lora_rank,
            "passes": Passes(**{flag.name: getattr(self, flag.name) for flag in fields(Passes)}),
            "tuning": Tuning(**{flag.name: getattr(self, flag.name) for flag in fields(Tuning)}),
            "cudagraph_capture_sizes": whole_numbers("--cudagraph-capture-sizes", self.cudagraph_capture_sizes),
        }
        make_settings: Any = functools.partial(Settings, **setting_values)
        # This call only validates. It uses placeholders for what needs the machine or the checkpoint.
        make_settings(device=self.device or "cuda", dtype="bfloat16" if dtype == "auto" else dtype)
        thresholds = self._tuned_thresholds()
        checkpoint = open_checkpoint(
            self.model,
            revision=self.revision,
            layers=self.layers,
            load_format=self.load_format,
            seed=self.seed,
            quantization=self.quantization,
            max_model_len=self.max_model_len,
        )
        spec = checkpoint.spec
        settings = make_settings(device=self.device or default_device(), dtype=spec.dtype if dtype == "auto" else dtype)
        settings.check_model(spec)
        _warn_of_unused_tuning(settings)
        if thresholds:
            settings = with_thresholds(settings, spec, thresholds, str(self.thresholds))
        return checkpoint, settings

    def calibration(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
        """Return the tokens of the prompts to calibrate FP8 scales on: none, if the checkpoint can run as it is."""
        if self.calibration_prompts is None:
            checkpoint.require_static_scales()
            return []
        checkpoint.unquantized()  # refuses a checkpoint that cannot be calibrated
        source: Any = self.calibration_prompts
        prompts = read_prompts(Path(source)) if isinstance(source, str | Path) else as_prompts(source)
        return [tokens_of(prompt, tokenizer, checkpoint.spec) for prompt in prompts]
