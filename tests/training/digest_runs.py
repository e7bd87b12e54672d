"""Runs of elements for the digest's kernel."""

import torch

from samesum.torch_backend.training.digester import PROGRAM_ELEMENTS, PlacedRun


def awkward_runs(device):
    """They start off any alignment and inside a row, take several programs, and have words that wrap around."""
    generator = torch.Generator().manual_seed(0)
    floats = torch.randn(2 * PROGRAM_ELEMENTS + 77, generator=generator).to(device)
    return [
        PlacedRun(floats[3:], 2**64 - 5, first_column=70, columns=72, gap=504),
        PlacedRun(floats[1 : PROGRAM_ELEMENTS + 2], 2**63 + 9),
        PlacedRun(floats[5:6], 0),
        PlacedRun(floats.view(torch.uint8)[1:5000], 12345),
    ]
