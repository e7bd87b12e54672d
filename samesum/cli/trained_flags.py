"""The flags of `train` and `plan` that say which tensors are trained."""

from typing import Annotated

from typer import Option

from samesum.core.adapters.lora import ALL_LINEAR, LoRA
from samesum.core.errors import InputError

LoraRank = Annotated[int | None, Option(min=1, help="Train only a LoRA adapter of this rank.")]
LoraAlpha = Annotated[float | None, Option(help="Its scale is this over the rank.", show_default=str(LoRA.alpha))]
LoraTargets = Annotated[
    list[str] | None, Option(help="Its projections, like q_proj,v_proj. May be repeated.", show_default=ALL_LINEAR)
]
Frozen = Annotated[
    list[str] | None, Option(help='Do not train the tensors that match, like "*embed_tokens*". May be repeated.')
]


def lora_from(rank: int | None, alpha: float | None, targets: list[str] | None) -> LoRA | None:
    """Return the adapter that --lora-r, --lora-alpha and --lora-target-modules ask for, if any."""
    if rank is None:
        if alpha is not None or targets:
            raise InputError("--lora-alpha and --lora-target-modules belong to --lora-r; add it")
        return None
    names = [name.strip() for text in targets or [ALL_LINEAR] for name in text.split(",")]
    return LoRA(
        r=rank,
        alpha=LoRA.alpha if alpha is None else alpha,
        target_modules=ALL_LINEAR if names == [ALL_LINEAR] else names,
    )
