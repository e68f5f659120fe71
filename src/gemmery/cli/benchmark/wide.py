"""The suites of complex and of emulated products, beside cuBLAS in the operands' own precision."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import gemmery as gm
from gemmery.cli.benchmark import peers
from gemmery.cli.benchmark.run import CONTROL, OURS, TOLERANCES, Result
from gemmery.cli.problems import Size, config_summary
from gemmery.problem.dtypes import dtype_of, promoted_type
from gemmery.runtime.cuda.timing import BURST, race, sets_for

DEFAULT = "gemmery's default"
GRADING = 40
"""Graded operands span so many powers of two along K, in opposite directions, which the guard refuses."""


class Case(NamedTuple):
    size: Size
    a: str
    b: str
    precision: str | None = None
    layout: str = "tt"
    """With "h", B is A's conjugate transpose."""
    graded: bool = False
    peer: str = "cuBLAS"

    @property
    def name(self) -> str:
        types = self.a if self.a == self.b else f"{self.a} by {self.b}"
        return f"{self.size} {types} {self.layout}{' graded' * self.graded}"

    def operands(self, device: str = "cuda") -> tuple[Any, Any]:
        def matrix(rows: int, columns: int, name: str, order: str) -> Any:
            dtype = getattr(torch, dtype_of(name, "dtype").name)
            found = torch.randn((rows, columns) if order == "t" else (columns, rows), dtype=dtype, device=device)
            return found if order == "t" else found.mT

        m, n, k = self.size
        a = matrix(m, k, self.a, self.layout[0])
        b = a.mH if self.layout[1] == "h" else matrix(k, n, self.b, self.layout[1])
        if self.graded:
            grades = torch.linspace(0, GRADING, k, device=device).exp2()
            a, b = a * grades, b / grades[:, None]
        return a, b


def cublas(a: Any, b: Any) -> Any:
    torch.backends.cuda.matmul.allow_tf32 = False
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def measure(case: Case) -> Result:
    peers.release_memory()
    (m, n, k), element = case.size, promoted_type(dtype_of(case.a, "a"), dtype_of(case.b, "b"))
    sets = [case.operands() for _ in range(sets_for((m * k + k * n + m * n) * element.size))]
    ours, theirs = partial(gm.matmul, precision=case.precision), gm.matmul if case.peer == DEFAULT else cublas
    error = peers.relative_error(ours(*sets[0]), theirs(*sets[0]))
    functions: dict[str, Callable[..., Any]] = {case.peer: theirs, CONTROL: theirs, OURS: ours}
    times = race({name: peers.capture([partial(run, *x) for x in sets]) for name, run in functions.items()}, BURST)
    config = gm.plan(gm.matmul, *sets[0], precision=case.precision).config
    assert config
    flops = case.size.flops * (4 if element.part else 1) / (2 if case.layout[1] == "h" else 1)
    right = error <= TOLERANCES[(element.part or element).size]
    found = Result(case.name, config_summary(config), error, right, times[OURS], flops / times[OURS] / 1e6)
    found.compare(times)
    return found


def _cube(side: int, dtype: str, precision: str | None = None, **more: Any) -> Case:
    return Case(Size(side, side, side), dtype, dtype, precision, **more)


CASES: dict[str, list[Case]] = {
    "complex": [
        *(_cube(side, dtype) for dtype in ("c64", "c128") for side in (512, 1024, 2048, 4096)),
        *(_cube(2048, dtype, layout=layout) for dtype in ("c64", "c128") for layout in ("tn", "nt", "th")),
    ],
    "emulated": [
        *(_cube(side, "f32", "emulated") for side in (4096, 8192)),
        Case(Size(8192, 768, 6144), "bf16", "f32", "emulated", "tn"),
        *(_cube(side, "f64", "emulated") for side in (8192, 16384)),
        *(_cube(8192, dtype, "emulated") for dtype in ("c64", "c128")),
    ],
    "unsuited": [
        *(_cube(side, dtype, "emulated", peer=DEFAULT) for dtype in ("f32", "f64") for side in (512, 1024, 2048)),
        *(_cube(4096, dtype, "emulated", graded=True, peer=DEFAULT) for dtype in ("f32", "f64", "c128")),
    ],
}
