"""The exit status: 0 on success, 1 on a mismatch or a failed rank, and 2 on bad input."""

import os
import sys
from collections.abc import Callable

from samesum.core.errors import InputError, RankError


def with_exit_status(command: Callable[[], object]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU's memory is for the ranks
    try:
        command()
    except MemoryError:
        print("error: too little memory; use fewer --layers or a lower --max-num-batched-tokens", file=sys.stderr)
        sys.exit(2)
    except (InputError, RankError) as error:
        if isinstance(error, RankError) and "out of memory" in str(error):  # CUDA's words, also when a rank starts
            error = InputError("too little memory on the GPU; use fewer ranks or --layers, or free some")
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
