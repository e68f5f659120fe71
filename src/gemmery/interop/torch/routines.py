"""The routines of problem/routines.py, on tensors. None has a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.expr.trace import trace
from gemmery.interop.torch import internals
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.autograd import needs_gradient
from gemmery.interop.torch.dispatch import run_as_typed
from gemmery.interop.torch.tensors import PLAIN
from gemmery.problem.map_quantize import COLUMN, INDEX, MATRIX, SCALES, SPANS, SUMS, Target
from gemmery.problem.operands import Scaled
from gemmery.problem.routines import COLUMN_SUMS, COMBINE, GROUP_TILES, MAP_QUANTIZE, ROUTE, ROW_DOTS, SOFTMAX_GRADIENT
from gemmery.problem.signature import ROUTINE, Signature
from gemmery.runtime.binding import bind_matmul
from gemmery.runtime.call import Call, Options
from gemmery.runtime.hosts import NUMPY, host_backend


def _run(
    setting: tuple[Any, ...], inputs: list[Tensor], out_dtypes: tuple[Any, ...], outs: list[Tensor] | None = None
) -> list[Any]:
    signature = Signature(ROUTINE, (), args=len(inputs), numbers=0, out_dtypes=out_dtypes, block=setting)
    return run_as_typed(Call(signature, None, inputs, outs, [], 1, True))


def column_sums(x: Tensor, dtype: torch.dtype) -> Any:
    return _run((COLUMN_SUMS,), [x], (dtype,))[0]


def route(ids: Tensor, weights: Tensor, experts: int) -> list[Any]:
    """Each sorted row's token, each pair's row, the groups' ends, and each row's weight, as a column."""
    inputs = [(ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).contiguous(), weights.contiguous()]
    return _run((ROUTE, experts), inputs, (torch.int32, torch.int32, torch.int32, weights.dtype))


def combine(rows: Tensor, places: Tensor) -> Any:
    """rows[places].sum(dim=1), for a packed matrix and the places that `route` gave."""
    return _run((COMBINE,), [rows, places], (rows.dtype,))[0]


def row_dots(x: Tensor, w: Tensor, picks: Tensor) -> Any:
    """(x * w[picks]).sum(dim=1) in f32, for packed int64 picks that are all in range."""
    return _run((ROW_DOTS,), [x, w, picks], (torch.float32,))[0]


def softmax_gradient(inputs: list[Tensor], outs: list[Tensor]) -> None:
    """From x, labels, references, sums and weights, to exponentials (in place), scaled x, losses and factors."""
    _run((SOFTMAX_GRADIENT,), inputs, tuple([out.dtype for out in outs]), outs)


def group_tiles(ends: Tensor, rows: Tensor) -> list[Any]:
    """The spans for `map_quantize`, and the ends of the padded groups. Only the length of `rows` counts."""
    return _run((GROUP_TILES,), [ends, rows], (torch.int32, torch.int32))


def map_quantize(
    function: Callable[..., Any],
    matrices: Sequence[Any],
    targets: Sequence[Target],
    columns: Sequence[Tensor] = (),
    index: Tensor | None = None,
    spans: Tensor | None = None,
) -> list[Any]:
    """The arrays of problem/map_quantize.py, for function(*matrices, *columns). A Scaled has 1x128 blocks."""
    given: list[tuple[str, Tensor]] = []
    for each in matrices:
        given += [(MATRIX, each.values), (SCALES, each.scale)] if type(each) is Scaled else [(MATRIX, each)]
    given += [(COLUMN, each) for each in columns]
    given += [(role, each) for role, each in ((INDEX, index), (SPANS, spans)) if each is not None]
    numbers: list[float] = []
    program, _ = trace(function, "the gate", [None] * (len(matrices) + len(columns)), numbers)
    types = [dtype for way, _ in targets for dtype in (torch.float8_e4m3fn, torch.float32)[way == SUMS :]]
    setting = MAP_QUANTIZE, tuple([role for role, _ in given]), tuple(targets)
    signature = Signature(
        ROUTINE, (), program, len(given), numbers=len(numbers), out_dtypes=tuple(types), block=setting
    )
    return run_as_typed(Call(signature, None, [each for _, each in given], None, numbers, 1, True))


def elementwise(function: Callable[..., Any], args: Sequence[Any], **keywords: Any) -> Any:
    """As the epilogue of a product with K = 0, in the shape of the first array. Autocast does not apply."""
    first = args[0].detach()
    no_a, no_b = first[..., :0], first.as_strided((0, first.shape[-1]), (0, 0))
    options = Options(epilogue=lambda _, *values: function(*values), args=tuple(args), **keywords)
    call = bind_matmul(no_a, no_b, options=options)
    results = run_as_typed(call)
    return tuple(results) if call.several else results[0]


def autocast_input(tensor: Tensor) -> Any:
    """A layer's operand, as autocast has it. Our kernel costs the host half of what `to` does."""
    if not internals.any_autocast() or (dtype := autocast_type(tensor)) == tensor.dtype:
        return tensor
    is_plain = type(tensor) in PLAIN and not needs_gradient([tensor]) and internals.is_unwatched([tensor])
    if is_plain and (tensor.is_cuda or host_backend.get() is not NUMPY) and tensor.dim() > 1 and tensor.is_contiguous():
        return elementwise(lambda x: x, [tensor], out_dtype=dtype)
    return tensor.to(dtype)
