"""The `samesum` command."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from samesum import __version__
from samesum.cli import bench, check, diff, doctor, inference, plan, reveal, run, serve, throughput, train, verify
from samesum.cli.help import GroupedFlags, WholeSummaries
from samesum.core.errors import InputError
from samesum.exits import with_exit_status

app = typer.Typer(
    cls=WholeSummaries,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    check.check,
    inference.score,
    inference.generate,
    serve.serve,
    train.train,
    plan.plan,
    diff.diff,
    verify.verify,
):
    app.command(cls=GroupedFlags)(command)
for plain_command in (doctor.doctor, reveal.reveal, run.run, run.tables):
    app.command()(plain_command)
benchmarks = typer.Typer(cls=WholeSummaries, no_args_is_help=True, help="Benchmarks.")
app.add_typer(benchmarks, name="bench")
benchmarks.command(cls=GroupedFlags)(bench.latency)
benchmarks.command(cls=GroupedFlags)(throughput.throughput)


@app.command(
    "lm-eval", add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def _lm_eval(context: typer.Context) -> None:
    """Run lm-eval's own command line, with the model `samesum` registered."""
    if not find_spec("lm_eval"):
        raise InputError("lm-eval is not installed; run: pip install 'lm_eval>=0.4.13'")
    import_module("samesum.integrations.lm_eval")
    sys.argv = ["samesum lm-eval", *context.args]
    import_module("lm_eval.__main__").cli_evaluate()


def _print_version(asked: bool) -> None:
    if asked:
        print(f"samesum {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """LLM inference and training whose bits do not depend on the TP size, predicted on a CPU."""


def main() -> None:
    with_exit_status(lambda: app(prog_name="samesum"))
