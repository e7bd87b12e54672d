"""Guard bytes round the buffers that our ops and Inductor's code allocate."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

GUARD_BYTES, PATTERN = 1 << 14, 0xA5


class Guards:
    def __init__(self):
        self.buffers = []

    def empty_strided(self, shape, strides, dtype, device):
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = (last + 1) * dtype.itemsize if all(shape) else 0
        self.buffers.append(raw := torch.full((size + 2 * GUARD_BYTES,), PATTERN, dtype=torch.uint8, device=device))
        return raw[GUARD_BYTES:-GUARD_BYTES].view(dtype).as_strided(shape, strides)

    def broken(self):
        assert self.buffers
        return sum(bool((torch.cat([raw[:GUARD_BYTES], raw[-GUARD_BYTES:]]) != PATTERN).any()) for raw in self.buffers)


@contextmanager
def guarded():
    guards, new_empty = Guards(), torch.Tensor.new_empty

    def guarded_new_empty(self, *arguments, **options):
        x = new_empty(self, *arguments, **options)
        return guards.empty_strided(x.shape, x.stride(), x.dtype, x.device) if type(x) is torch.Tensor else x

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "new_empty", guarded_new_empty))
        for device in ("cpu", "cuda"):
            allocate = lambda *layout, device=device: guards.empty_strided(*layout, device)  # noqa: E731
            stack.enter_context(mock.patch.object(torch._C._dynamo.guards, f"_empty_strided_{device}", allocate))
        yield guards
