"""Records the activations of a user's PyTorch model."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.diff.recordings import Activation, Recording
from samesum.core.files import require_writable


@contextmanager
def record(
    model: Any, path: str | Path | None = None, *, select: Callable[[Any], Any] = lambda x: x
) -> Iterator[Recording]:
    """Keeps the tensors that each submodule returns while the block runs, and saves them to `path` if one is given.

    An op is a module's name, and its layer is the first number in that name. The last dimension of a tensor gives the
    columns, and the others the tokens. `select` picks a part of each, like `lambda x: x[0]` for one sequence.
    """
    import torch
    import torch.distributed as dist
    from torch.utils._pytree import tree_leaves

    if path:
        require_writable(Path(path))
    recording, seen, rank = Recording(), Counter[str](), dist.get_rank() if dist.is_initialized() else None

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        seen[name] += 1
        layer, call = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name), f" (call {seen[name]})" * (seen[name] > 1)
        tensors = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.dim() and not x.is_complex()]
        for index, tensor in enumerate(tensors):
            part = torch.atleast_1d(select(tensor))
            values = as_numpy(part).reshape(math.prod(part.shape[:-1]), part.shape[-1]).copy()
            op = (name or type(model).__name__) + f"[{index}]" * bool(index) + call
            recording.activations.append(
                Activation(int(layer[1]) if layer else None, op, rank, np.arange(len(values)), values)
            )

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield recording
    if path:
        recording.save(path)
