"""The sums of a matrix's columns, which are a bias's gradient."""

from typing import Any

from gemmery.kernels.epilogue.finish import Fold, emit_folding
from gemmery.kernels.launch import LaunchList
from gemmery.problem.dtypes import compute_type, dtype_of
from gemmery.problem.routines import Routine


def emit(launches: LaunchList, routine: Routine) -> None:
    (x,), (sums,) = routine.inputs, routine.outs
    emit_folding(launches, Fold("sum", compute_type(x.dtype)), x.with_axes(None, 1, 0), sums.with_axes(None, 0, None))


def on_host(x: Any, sums: Any) -> None:
    sums[...] = x.sum(axis=0, dtype=compute_type(dtype_of(x.dtype, "x")).numpy)
