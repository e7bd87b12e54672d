"""What torchrun says about this process."""

import os


def torchrun_size() -> int | None:
    """The number of ranks that torchrun started, or None outside it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def is_first_process() -> bool:
    """Under torchrun every rank runs the same command, and only the first prints and writes."""
    return torchrun_size() is None or os.environ["RANK"] == "0"
