"""The `samesum` command."""

from typing import Annotated

import typer

from samesum import __version__
from samesum.cli import bench, check, diff, plan, reveal, run, serve
from samesum.cli.exits import with_exit_status

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (check.check, serve.score, serve.generate, plan.plan, diff.diff, reveal.reveal, run.run, run.tables):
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
    with_exit_status(lambda: app(prog_name="samesum"))
