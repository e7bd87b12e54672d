"""AdamW in IEEE fp32."""

from collections.abc import Sequence

from torch import Tensor

from samesum.core.training.recipe import Update
from samesum.torch_backend.ops.library import define, triton_form

CHUNK = 1 << 18  # its temporaries stay in the cache


def _adamw(grad: Tensor, master: Tensor, first: Tensor, second: Tensor, out: Tensor, numbers: Sequence[float]) -> None:
    update = Update(*numbers)
    for g, own, m, v in zip(*(x.split(CHUNK) for x in (grad, master, first, second)), strict=True):
        g = g * update.clip
        m.mul_(update.beta1).add_(g * update.share1)
        v.mul_(update.beta2).add_(g * g * update.share2)
        own.mul_(update.decay).sub_(m / (v.double().sqrt().float() * update.correction + update.eps) * update.rate)
    out.copy_(master)


# In place, by the `Update` whose fields are `numbers`. `out` gets the new masters, rounded.
adamw = define(
    "adamw(Tensor grad, Tensor(a!) master, Tensor(b!) first, Tensor(c!) second, Tensor(d!) out, float[] numbers) -> ()",
    cpu=_adamw,
    cuda=triton_form("backward.optimizer", "adamw"),
    fake=lambda *_: None,
)
