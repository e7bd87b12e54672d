"""Traces a rank's work, and says what kind of hardware its timings come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from samesum.torch_backend.ranks.group import Group


@contextmanager
def traced(group: Group, path: Path) -> Iterator[None]:
    """Profile the block, and write a Chrome trace to `path`. All ranks of the group call it together."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    if group.device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities) as profiler:
        group.channel.barrier("the start of the profiler")
        yield
    profiler.export_chrome_trace(str(path))


def hardware(group: Group) -> tuple[str, str]:
    """Return the device's name, and "shared" if several ranks use it or else "measured"."""
    ranks_on_device = group.size if group.device.type == "cpu" else group.channel.placement.sharing
    return group.channel.device_name, "shared" if ranks_on_device > 1 else "measured"
