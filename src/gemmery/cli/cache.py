"""`gemmery cache`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import gemmery as gm
from gemmery.api.precompiling import destination, row_counts, sources_over, target_of
from gemmery.cli import problems
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_bar
from gemmery.kernels import cache
from gemmery.problem.dtypes import OPERAND_TYPES, dtype_of
from gemmery.problem.job import Job
from gemmery.problem.signature import MATMUL, OperandSignature, Signature
from gemmery.problem.validate import build_member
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
def compile_kernels(
    weights: Annotated[list[str], typer.Argument(help="One or more of NxK.", show_default=False)],
    rows: Annotated[str, typer.Option(help="The values of M, such as 1-8192 or 1,2,4,8-64.", show_default=False)],
    dtype: problems.DTypeOption = "bf16",
    b_dtype: Annotated[str | None, typer.Option(help="The type of B, if it differs.")] = None,
    out_dtype: problems.OutDTypeOption = None,
    layout: problems.LayoutsOption = "tn",
    precision: problems.PrecisionOption = None,
    batch_invariant: problems.InvariantOption = False,
    arch: Annotated[str | None, typer.Option(help="For this GPU, such as sm_90, instead of the one here.")] = None,
    sms: Annotated[int | None, typer.Option(help="Its multiprocessors, as `gemmery info` shows them there.")] = None,
    json: JsonOption = False,
    config: gm.Config | None = None,
) -> None:
    """Compile every kernel that plain products need over a range of M. For the rest, use gm.precompile."""
    shapes, orders = problems.parse_weights(weights), problems.parse_layouts(layout)
    types = dtype_of(dtype, "--dtype", OPERAND_TYPES), dtype_of(b_dtype or dtype, "--b-dtype", OPERAND_TYPES)
    counts, where, asked = row_counts(problems.parse_rows(rows)), destination(arch, sms), config or gm.Config()
    target = target_of(where)
    signature = Signature(
        MATMUL, (OperandSignature(),) * 2, out_dtypes=(out_dtype,), precision=precision, batch_invariant=batch_invariant
    )
    examples = [problems.operand_views(problems.Size(2, n, k), order, types) for n, k in shapes for order in orders]
    jobs = [Job(signature, [build_member(signature, views)]) for views in examples]
    for job in jobs:
        sources_over(job, counts[-1:], asked, where)  # An impossible Config is refused before anything is written.
    with _explaining("write to the cache (GEMMERY_CACHE_DIR moves it)"):
        cache.check_writable()

    before = gm.cache_info().compiles
    with progress_bar() as progress:
        sources = [
            each
            for job in jobs
            for each in sources_over(job, progress.track(counts, description="Planning"), asked, where)
        ]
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
