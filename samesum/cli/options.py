"""The flags that the commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from samesum.backends import calibrate
from samesum.core.errors import InputError, require_choice
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.config import PRESETS
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.numerics.orders import ORDER_NAMES, Order
from samesum.core.serving.prompts import Tokenizer, read_prompts
from samesum.core.serving.ranges import Passes
from samesum.core.settings import DEFAULT_TIMEOUT, Settings

Tp = Annotated[int, Option("--tp", "--tensor-parallel-size", help="Ranks that share each layer.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _default_device() -> str:
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


@dataclass(frozen=True, kw_only=True)
class Common:
    model: Annotated[str, Option(help=f"A hub name, a folder, or a preset: {', '.join(PRESETS)}.")] = "tiny"
    layers: Annotated[int | None, Option(help="A preset's layer count, or a checkpoint's first layers.")] = None
    load_format: Annotated[str, Option(help="auto, or dummy for made-up weights.")] = "auto"
    seed: Annotated[int, Option(help="For dummy weights and the check's prompts.")] = 0
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="the GPU if there is one")] = None
    dtype: Annotated[str, Option(help="float32, bfloat16, float16, or auto for the checkpoint's.")] = "auto"
    invariance: Annotated[str, Option(help="The bits ignore: nothing (off), the batch (batch), or TP too (full).")] = (
        "full"
    )
    order: Annotated[str | None, Option(help=f"Sum one partial per rank in this order: {', '.join(ORDER_NAMES)}.")] = (
        None
    )
    size_limit: Annotated[int | None, Option(help="by-size's limit, in bytes.", show_default="8 MiB")] = None
    order_above: Annotated[str | None, Option(help="by-size's order above it.", show_default="nccl-ring")] = None
    quantization: Annotated[str | None, Option(help=f"{', '.join(SCHEMES)}.", show_default="the checkpoint's")] = None
    calibration_prompts: Annotated[Path | None, Option(help="Prompts that give fp8-tensor its static scales.")] = None
    transport: Annotated[str | None, Option(help="symmetric, gloo or nccl.", show_default="the fastest")] = None
    timeout: Annotated[float, Option(help="Seconds that a rank waits for a peer.")] = DEFAULT_TIMEOUT
    enable_sp: Annotated[bool | None, Option(help="Sequence parallelism.", show_default="from a width of 8192")] = None
    sp_min_token_num: Annotated[int | None, Option(help="SP runs from this many tokens.", show_default="by size")] = (
        None
    )
    fuse_gemm_comms: Annotated[bool | None, Option(help="Async TP.", show_default="where SP runs")] = None
    fuse_allreduce_rms: Annotated[bool | None, Option(help="Fuse all-reduce and norm.", show_default="on")] = None
    fusion_max_token_num: Annotated[int | None, Option(help="Fuse up to this many.", show_default="by size")] = None
    prefer: Annotated[str, Option(help="sp or fusion, where both apply.")] = Passes.prefer
    fused_ops: Annotated[str, Option(help="samesum, or in off mode pytorch, for async TP.")] = Passes.fused_ops
    pipeline_parallel_size: Annotated[int, Option("--pipeline-parallel-size", "--pp", hidden=True)] = 1

    def _order(self) -> Order | None:
        if self.order is not None:
            require_choice("order", self.order, ORDER_NAMES)
        given: dict[str, Any] = {"size_limit": self.size_limit, "above": self.order_above}
        given = {name: value for name, value in given.items() if value is not None}
        if given and self.order != "by-size":
            raise InputError("--size-limit and --order-above belong to --order by-size; add it")
        return Order(self.order, **given) if self.order else None

    def resolve(self, **more: Any) -> tuple[Checkpoint, Settings]:
        """Checks the flags before it opens the model, which may need a download."""
        if self.pipeline_parallel_size != 1:
            raise InputError("pipeline parallelism is not supported; use --tp")
        settings = functools.partial(
            Settings,
            invariance=self.invariance,
            order=self._order(),
            transport=self.transport,
            passes=Passes(**{flag.name: getattr(self, flag.name) for flag in fields(Passes)}),
            timeout=self.timeout,
            **more,
        )
        settings(device=self.device or "cuda", dtype="bfloat16" if self.dtype == "auto" else self.dtype)
        checkpoint = open_checkpoint(
            self.model, layers=self.layers, load_format=self.load_format, seed=self.seed, quantization=self.quantization
        )
        dtype = checkpoint.config.dtype if self.dtype == "auto" else self.dtype
        return checkpoint, settings(device=self.device or _default_device(), dtype=dtype)

    def with_static_scales(self, backend: str, checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
        if self.calibration_prompts is None:
            checkpoint.require_static_scales()
            return checkpoint
        prompts = list(Tokenizer(checkpoint).encode(read_prompts(self.calibration_prompts)))
        return calibrate(backend, checkpoint, settings, prompts)


def with_common(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Common`, by that class's flags."""
    shared = inspect.signature(Common).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        command(Common(**{name: flags.pop(name) for name in shared}), **flags)

    parameters = [*own, *shared.values()]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return expanded
