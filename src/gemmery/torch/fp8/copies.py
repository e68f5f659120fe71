"""The fp8 copies of activations, gradients and weights.

fp8 tensor cores read both operands along the summed axis. So a matrix that is summed along each of its axes in turn has
two copies, which one pass makes. Activations and gradients have a scale for each 1x128 block, and weights for 128x128.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gemmery.api.quantizing import quantize
from gemmery.interop import is_column_major
from gemmery.interop.torch.routines import map_quantize
from gemmery.problem.map_quantize import COLUMNS, ROWS, SUMS, Target, blocks_of
from gemmery.problem.operands import Scaled
from gemmery.problem.problem import SCALE_BLOCK

FORMAT = "float8_e4m3fn"
ALONG_ROWS, SQUARE = (1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)


class Copies(NamedTuple):
    """Each is a row-major Scaled, or None if it is not wanted."""

    plain: Any
    transposed: Any = None


def copies_of(x: Tensor, transposed: bool, block: tuple[int, int] = ALONG_ROWS) -> Copies:
    if not transposed:
        return Copies(quantize(x, FORMAT, block=block))
    return Copies(*quantize(x, FORMAT, block=block, with_transpose=True))


def copies_of_weight(weight: Tensor, transposed: bool) -> Copies:
    """They are made anew for each forward pass, since an optimiser may write a weight without a trace."""
    if not is_column_major(weight):
        return copies_of(weight, transposed, SQUARE)
    as_held, other = copies_of(weight.mT, True, SQUARE)
    return Copies(other, as_held if transposed else None)


def arrays_of(*operands: Any) -> list[Tensor]:
    """Of those that are not None."""
    return [array for each in operands if each is not None for array in (each.values, each.scale)]


def operands_of(arrays: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """The inverse, which is told which of the operands were there."""
    places = [2 * sum(present[:index]) for index in range(len(present))]
    return [Scaled(arrays[at], arrays[at + 1]) if has else None for at, has in zip(places, present, strict=True)]


class Results(NamedTuple):
    """Some results of a function, one after another, each padded to whole blocks."""

    whole: Scaled
    width: int
    is_transposed: bool = False

    def parts(self, count: int) -> list[Scaled]:
        """Each of so many results."""
        values, scale, blocks = self.whole.values, self.whole.scale, blocks_of(self.width)
        found = []
        for index in range(count):
            own = slice(index * blocks * SCALE_BLOCK, index * blocks * SCALE_BLOCK + self.width)
            if self.is_transposed:
                found.append(Scaled(values[own], scale[own]))
            else:
                found.append(Scaled(values[:, own], scale[:, index * blocks : (index + 1) * blocks]))
        return found


def quantized_results(
    function: Callable[..., Any], matrices: Sequence[Any], targets: Sequence[Target], **keywords: Any
) -> list[Any]:
    """For each target, its Results, or its sums, or None if it names no results. The keywords are map_quantize's."""
    wanted = [target for target in targets if target[1]]
    arrays: Iterator[Tensor] = iter(map_quantize(function, matrices, wanted, **keywords))
    rows, width = matrices[0].shape
    found: list[Any] = []
    for way, results in targets:
        if not results or way == SUMS:
            found.append(next(arrays) if results else None)
            continue
        values, scale = next(arrays), next(arrays)
        values = values if way == ROWS or keywords.get("spans") is not None else values[:, :rows]
        found.append(Results(Scaled(values, scale.mT), width, way == COLUMNS))
    return found
