"""`gemmery cache`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import gemmery as gm
from gemmery.api.precompiling import destination, row_counts, sources_of, target_of
from gemmery.cli import problems
from gemmery.cli.description import Description, with_description
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_bar
from gemmery.kernels import cache
from gemmery.kernels.source import Source
from gemmery.runtime.cuda.compiler import compile_all

app = typer.Typer(help="List, clear, fill or export the cache of compiled kernels.", no_args_is_help=True)


@contextmanager
def _explaining(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise gm.ConfigError(f"cannot {doing}: {error}") from error


@app.command("list")
def list_kernels(json: JsonOption = False) -> None:
    """Show the compiled kernels, and any that this user's processes would not load."""
    with _explaining("read the cache"):
        entries = cache.entries()
    if json:
        kernels = [entry._asdict() | {"path": str(entry.path)} for entry in entries]
        print_json({"directory": str(cache.cache_directory()), "kernels": kernels})
        return
    sizes: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for entry in entries:
        sizes[entry.name, entry.compiler.partition(" (")[0], entry.ignored or ""].append(entry.size)
    if sizes:
        rows = [
            (name, compiler, str(len(each)), figure(sum(each) / 1024, 0), ignored)
            for (name, compiler, ignored), each in sorted(sizes.items())
        ]
        print_table(("kernel", "compiler", "variants", "KiB", "ignored"), rows)
    console.print(f"{len(entries):,} kernels in {cache.cache_directory()}", soft_wrap=True)


@app.command()
def clear() -> None:
    """Delete the compiled kernels. Tuning results stay."""
    with _explaining("clear the cache"):
        console.print(f"Deleted {cache.clear():,} kernels from {cache.cache_directory()}", soft_wrap=True)


@app.command()
def export(directory: Annotated[Path, typer.Argument(help="A GEMMERY_CACHE_DIR to be.", show_default=False)]) -> None:
    """Copy the kernels to where every user can read them, as a container's image needs."""
    with _explaining(f"export to {directory}"):
        console.print(f"Exported {cache.export(directory.expanduser()):,} kernels to {directory}", soft_wrap=True)


@app.command("compile")
@problems.with_config_options
@with_description
def compile_kernels(
    sizes: Annotated[list[str], typer.Argument(help="One or more of NxK.", show_default=False)],
    rows: Annotated[str, typer.Option(help="The values of M, such as 1-8192 or 1,2,4,8-64.", show_default=False)],
    description: Description,
    layout: problems.LayoutsOption = "tn",
    arch: Annotated[str | None, typer.Option(help="For this GPU, such as sm_90, instead of the one here.")] = None,
    sms: Annotated[int | None, typer.Option(help="Its multiprocessors, as `gemmery info` shows them there.")] = None,
    json: JsonOption = False,
    config: gm.Config | None = None,
) -> None:
    """Compile every kernel that products need over a range of M. In a symmetric one, N varies with it."""
    if description.grouped:
        raise gm.ConfigError("a group has no one M to vary: leave --grouped out, or compile it with gm.plan")
    shapes, orders = problems.parse_weights(sizes), problems.parse_layouts(layout)
    counts, where = row_counts(problems.parse_rows(rows)), destination(arch, sms)
    target = target_of(where)

    def sources_at(values_of_m: Iterable[int]) -> set[Source]:
        each = (problems.Size(m, m if description.is_square else n, k) for m in values_of_m for n, k in shapes)
        return sources_of((description.arguments([x], order).job() for x in each for order in orders), config, where)

    sources_at(counts[-1:])  # An impossible problem or Config is refused before anything is written.
    with _explaining("write to the cache (GEMMERY_CACHE_DIR moves it)"):
        cache.check_writable()

    before = gm.cache_info().compiles
    with progress_bar() as progress:
        sources = sources_at(progress.track(counts, description="Planning"))
        bar = progress.add_task("Compiling", total=None)
        kernels = compile_all(sources, target, lambda done, total: progress.update(bar, completed=done, total=total))
    if cache.failed_writes:
        raise gm.ConfigError(f"cannot write to the cache: {cache.failed_writes.pop()}")
    compiled, directory = gm.cache_info().compiles - before, str(cache.cache_directory())
    if json:
        facts = {"kernels": kernels, "compiled": compiled, "arch": target.name, "sms": target.sms}
        print_json(facts | {"directory": directory})
    else:
        device = f"{target.name} with {target.sms} multiprocessors"
        console.print(f"{kernels:,} kernels for {device}, {compiled:,} of them new, in {directory}", soft_wrap=True)
