"""The `samesum` command: status 0 on success, 1 on a mismatch or a failed rank, and 2 on bad input."""

import os
import sys
from typing import Annotated

import typer

from samesum import __version__
from samesum.cli import bench, check, diff, plan, reveal, serve
from samesum.core.errors import InputError, RankError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (check.check, serve.score, serve.generate, plan.plan, diff.diff, reveal.reveal):
    app.command()(command)
app.add_typer(benchmarks := typer.Typer(no_args_is_help=True, help="Benchmarks."), name="bench")
benchmarks.command()(bench.latency)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"samesum {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """LLM inference whose bits do not depend on the batch or the TP size, predicted on a CPU."""


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU's memory is for the ranks
    try:
        app(prog_name="samesum")
    except MemoryError:
        print("error: too little memory; use fewer --layers or a lower --max-num-batched-tokens", file=sys.stderr)
        sys.exit(2)
    except (InputError, RankError) as error:
        if isinstance(error, RankError) and "out of memory" in str(error):  # CUDA's words, also when a rank starts
            error = InputError("too little memory on the GPU; use fewer ranks or --layers, or free some")
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
