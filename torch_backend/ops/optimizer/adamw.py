"""Takes one AdamW step in IEEE fp32, with the roundings that `Update` states."""

from collections.abc import Sequence

from torch import Tensor

from samesum.core.training.recipe import Update
from samesum.torch_backend.ops.library import define, triton_form

CHUNK = 1 << 18  # the CPU takes this many elements at a time, so that the temporaries stay in its cache


def on_cpu(grad: Tensor, master: Tensor, first: Tensor, second: Tensor, out: Tensor, numbers: Sequence[float]) -> None:
    """Compute `adamw`, a chunk at a time."""
    update = Update(*numbers)
    chunks = zip(*(x.split(CHUNK) for x in (grad, master, first, second)), strict=True)
    for gradient, weights, first_moment, second_moment in chunks:
        clipped = gradient * update.clip
        first_moment.mul_(update.beta1).add_(clipped * update.share1)
        second_moment.mul_(update.beta2).add_(clipped * clipped * update.share2)
        root = second_moment.double().sqrt().float()  # torch's fp32 sqrt is not correctly rounded
        direction = first_moment / (root * update.correction + update.eps)
        weights.mul_(update.decay).sub_(direction * update.rate)
    out.copy_(master)


# Updates the master weights and their `first` and `second` moments in place. They and `grad` are fp32 [n].
# `numbers` are the fields of an `Update`. `out` [n] gets the new master weights, rounded to its dtype.
adamw = define(
    "adamw(Tensor grad, Tensor(a!) master, Tensor(b!) first, Tensor(c!) second, Tensor(d!) out, float[] numbers) -> ()",
    cpu=on_cpu,
    cuda=triton_form("backward.optimizer", "adamw"),
    fake=lambda *_: None,
)
