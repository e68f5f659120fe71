"""The commands, and how their errors reach the user."""

import sys

import typer

from gemmery.cli import cache
from gemmery.cli.accuracy import accuracy
from gemmery.cli.bench import bench
from gemmery.cli.explain import explain
from gemmery.cli.info import info
from gemmery.cli.profile import profile
from gemmery.cli.tune import tune
from gemmery.cli.verify import verify
from gemmery.errors import GemmError

app = typer.Typer(
    help="Matrix products with their own GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (info, profile, explain, bench, tune, verify, accuracy):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="gemmery")
    except GemmError as error:
        sys.exit(f"error: {error}")
