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
    """Record the tensors that each submodule of `model` returns while the `with` block runs.

    An op is a module's name, and its layer is the first number in that name. The last dimension of a tensor gives the
    columns, and the others the tokens.

    Args:
        model: A `torch.nn.Module`.
        path: A file to save the recording to when the block ends.
        select: Picks the part of each tensor to keep, like `lambda x: x[0]` for one sequence.

    Yields:
        The `Recording`, which fills as the model runs. `diff` compares two of them.

    Raises:
        InputError: `path` cannot be written.
    """
    import torch
    import torch.distributed as dist
    from torch.utils._pytree import tree_leaves

    if path:
        require_writable(Path(path))
    recording = Recording()
    calls = Counter[str]()
    rank = dist.get_rank() if dist.is_initialized() else None

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        calls[name] += 1
        call_suffix = f" (call {calls[name]})" if calls[name] > 1 else ""
        number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
        layer = int(number[1]) if number else None
        tensors = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.dim() and not x.is_complex()]
        for index, tensor in enumerate(tensors):
            selected = torch.atleast_1d(select(tensor))
            values = as_numpy(selected).reshape(math.prod(selected.shape[:-1]), selected.shape[-1]).copy()
            index_suffix = f"[{index}]" if index else ""
            op = (name or type(model).__name__) + index_suffix + call_suffix
            recording.activations.append(Activation(layer, op, rank, np.arange(len(values)), values))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield recording
    if path:
        recording.save(path)
