"""`gemmery profile`."""

from __future__ import annotations

import functools
import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.api.tuning import on_gpu
from gemmery.cli import problems
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_console
from gemmery.cli.problems import Size
from gemmery.problem.dtypes import OPERAND_TYPES, DType, dtype_of
from gemmery.problem.rounding import round_to
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.cuda.tuner import microseconds_of
from gemmery.runtime.hosts import host_backend

Array = NDArray[Any]
_PRODUCT = "Product (dense by default)"


@dataclass(frozen=True)
class Product:
    """Which product the shapes stand for."""

    batch: int
    grouped: bool
    ragged_rows: int | None
    ragged_k: int | None
    partitions: int | None
    multiple: int

    def call(
        self, sizes: list[Size], layout: str, draw: Callable[[tuple[int, ...]], Array]
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        def matrix(batch: tuple[int, ...], rows: int, columns: int, order: str) -> Array:
            return draw((*batch, rows, columns)) if order == "t" else draw((*batch, columns, rows)).mT

        batch = (self.batch,) * (self.batch > 1)
        a = [matrix(batch, size.m, size.k, layout[0]) for size in sizes]
        b = [matrix((self.ragged_rows,) if self.ragged_rows else batch, size.k, size.n, layout[1]) for size in sizes]
        if self.grouped:
            return gm.grouped_matmul, (a, b), {}
        if self.partitions:
            return gm.partitioned_matmul, (a[0], b[0], self.partitions), {"multiple": self.multiple}
        if groups := self.ragged_rows or self.ragged_k:
            total = sizes[0].m if self.ragged_rows else sizes[0].k
            cuts = np.sort(np.random.default_rng(0).integers(0, total + 1, groups - 1))
            return gm.ragged_matmul, (a[0], b[0], np.append(cuts, total)), {}
        return gm.matmul, (a[0], b[0]), {}

    def reference(self, a: Any, b: Any, cuts: Any = None) -> list[Array]:
        """In f64."""
        if self.grouped:
            return [x.astype(np.float64) @ y.astype(np.float64) for x, y in zip(a, b, strict=True)]
        a, b = a.astype(np.float64), b.astype(np.float64)
        if self.ragged_rows:
            return [np.concatenate([rows @ matrix for rows, matrix in zip(np.split(a, cuts[:-1]), b, strict=True)])]
        if cuts is None:
            return [a @ b]
        starts = cuts[:-1] if self.ragged_k else np.arange(1, cuts) * (len(b) // cuts // self.multiple * self.multiple)
        return [np.stack([x @ y for x, y in zip(np.split(a, starts, axis=1), np.split(b, starts), strict=True)])]


@problems.with_config_options
def profile(
    shapes: problems.ShapesArgument,
    dtype: problems.DTypeOption = "bf16",
    out_dtype: problems.OutDTypeOption = None,
    layout: problems.LayoutsOption = "tn",
    precision: problems.PrecisionOption = None,
    batch_invariant: problems.InvariantOption = False,
    device: Annotated[
        str, typer.Option(help="cuda, cpu or emulator. auto takes the GPU if there is one, else the CPU.")
    ] = "auto",
    arch: Annotated[str | None, typer.Option(help="What the emulator stands for, such as sm_80.")] = None,
    verify: Annotated[bool, typer.Option(help="Check the result on small integers, where it must be exact.")] = True,
    time: Annotated[bool, typer.Option(help="Time it on normal random data.")] = True,
    json: JsonOption = False,
    batch: Annotated[int, typer.Option(min=1, help="This many matrices of each shape.", rich_help_panel=_PRODUCT)] = 1,
    grouped: Annotated[
        bool, typer.Option("--grouped", help="All the shapes as one group.", rich_help_panel=_PRODUCT)
    ] = False,
    ragged_rows: Annotated[
        int | None, typer.Option(min=1, help="M in this many uneven groups.", rich_help_panel=_PRODUCT)
    ] = None,
    ragged_k: Annotated[
        int | None, typer.Option(min=1, help="K in this many uneven groups.", rich_help_panel=_PRODUCT)
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(min=1, help="K in this many partitions.", rich_help_panel=_PRODUCT)
    ] = None,
    multiple: Annotated[
        int, typer.Option(min=1, help="What a partition's size is a multiple of.", rich_help_panel=_PRODUCT)
    ] = 1,
    config: gm.Config | None = None,
) -> None:
    """Verify and time products. The exit status is 0 only if every one ran and passed."""
    sizes, layouts = problems.parse_sizes(shapes), problems.parse_layouts(layout)
    element = dtype_of(dtype, "--dtype", OPERAND_TYPES)
    if sum(map(bool, (batch > 1, grouped, ragged_rows, ragged_k, partitions))) > 1:
        raise gm.ConfigError("choose one of --batch, --grouped, --ragged-rows, --ragged-k and --partitions")
    product = Product(batch, grouped, ragged_rows, ragged_k, partitions, multiple)
    keywords = {"out_dtype": out_dtype, "precision": precision, "batch_invariant": batch_invariant, "config": config}
    device, where = _device(device.strip().lower(), arch)
    rows = []
    with gm.device(device, arch=arch):
        for members in [sizes] if grouped else [[size] for size in sizes]:
            for order in layouts:
                row: dict[str, Any] = {"problem": " ".join(map(str, members)), "layout": order, "dtype": element.name}
                row |= dict.fromkeys(("kernel", "config", "microseconds", "tflops", "gigabytes_per_second", "error"))
                try:
                    row |= _run(product, members, order, element, keywords, verify, device if time else None)
                except (gm.GemmError, MemoryError) as error:
                    row |= {
                        "verdict": "error",
                        "error": "out of host memory: " * isinstance(error, MemoryError) + str(error),
                    }
                    progress_console.print(f"error: {row['problem']} {order}: {row['error']}", soft_wrap=True)
                rows.append(row)
    if json:
        print_json({"device": where, "problems": rows})
    else:
        console.print(f"{element} on {where}", soft_wrap=True)
        print_table(("problem", "layout", "kernel", "µs", "TFLOP/s", "GB/s", "verdict"), _cells(rows))
    if any(row["verdict"] in ("error", "FAIL") for row in rows):
        raise typer.Exit(1)


def _device(name: str, arch: str | None) -> tuple[str, str]:
    """The device, and how to describe it."""
    if name == "auto":
        try:
            return _device("emulator" if arch else "cuda", arch)
        except gm.DeviceError as error:
            return "cpu", f"the CPU, because {error}"
    if name == "cuda":
        return name, gpu(0).name
    if name == "cpu":
        return name, "the CPU"
    if name == "emulator":
        return name, f"the emulator, as {arch or 'sm_90'} (not timed)"
    raise gm.DeviceError(
        f"--device must be auto, cuda, cpu or emulator, not {name!r} (CUDA_VISIBLE_DEVICES chooses among GPUs)"
    )


def _run(
    product: Product,
    sizes: list[Size],
    layout: str,
    dtype: DType,
    keywords: dict[str, Any],
    verify: bool,
    timed_on: str | None,
) -> dict[str, Any]:
    random = np.random.default_rng(0)
    function, operands, more = product.call(
        sizes, layout, lambda shape: random.integers(-2, 3, shape, np.int8).astype(dtype.numpy)
    )
    plan, result = gm.plan(function, *operands, **keywords, **more), function(*operands, **keywords, **more)
    results = result if product.grouped else [result]
    no_kernel = "none" if host_backend.get().target else "NumPy's BLAS"
    row: dict[str, Any] = {
        "kernel": problems.config_summary(plan.config) if plan.config else no_kernel,
        "config": plan.config and plan.config.given(),
        "verdict": "unverified",
    }
    if verify:
        expected = [round_to(exact, dtype_of(results[0].dtype, "out")) for exact in product.reference(*operands)]
        row["verdict"] = "pass" if all(map(np.array_equal, results, expected)) else "FAIL"
    if timed_on in ("cuda", "cpu") and all(map(all, sizes)):
        if timed_on == "cuda":
            call = call_of("profile", function, operands, keywords | more)
            microseconds = microseconds_of(*on_gpu(call), call.config, call.numbers)
        else:
            _, operands, _ = product.call(
                sizes, layout, lambda shape: round_to(random.standard_normal(shape, np.float32), dtype)
            )
            microseconds = 1e6 * statistics.median(
                timeit.repeat(functools.partial(function, *operands, **keywords, **more), number=1, repeat=3)
            )
        arrays = [*results, *(operands[0] + operands[1] if product.grouped else operands[:2])]
        row |= {
            "microseconds": microseconds,
            "tflops": product.batch * sum(size.flops for size in sizes) / microseconds / 1e6,
            "gigabytes_per_second": sum(array.nbytes for array in arrays) / microseconds / 1e3,
        }
    return row


def _cells(rows: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    for row in rows:
        figures = figure(row["microseconds"]), figure(row["tflops"], 2), figure(row["gigabytes_per_second"])
        yield row["problem"], row["layout"], row["kernel"] or "-", *figures, row["verdict"]
