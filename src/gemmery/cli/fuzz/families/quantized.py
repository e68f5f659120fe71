"""gm.quantize to 8 bits: by itself, and at the end of an epilogue. Values and scales must have the rule's own bits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from gemmery.api.quantizing import quantize
from gemmery.cli.fuzz.arena import numpy_type
from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import REALS, SCALES, Case
from gemmery.cli.fuzz.expected import Expected, Values, wide
from gemmery.cli.fuzz.families.base import FEW_MEMBERS, Family
from gemmery.cli.fuzz.recipes import Recipe, Scope, Storage, draw_storage, output_storage, weighted
from gemmery.cli.fuzz.reference import SCALE_BLOCK, Ending, Frame, spread
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import BF16, E4M3, E5M2, F16, F32, F64, FP8, HALVES, I8
from gemmery.problem.operands import Scaled

Block = tuple[int | None, int | None]
_TARGETS = dict.fromkeys(FP8, 1) | {E4M3: 5, E5M2: 2, I8: 3}
_NUMBERS = 0.3, 2.0, 0.01, -1.5
_ROWS, _COLUMNS, _SQUARES = (1, SCALE_BLOCK), (SCALE_BLOCK, 1), (SCALE_BLOCK, SCALE_BLOCK)


def _grid(shape: tuple[int, ...], block: Block | None) -> tuple[int, ...]:
    """The shape of the scales."""
    if block is None:
        return ()
    return *shape[:-2], *(max(1, ceil_div(n, side)) if side else 1 for n, side in zip(shape[-2:], block, strict=True))


def _maxima(values: Values, grid: tuple[int, ...]) -> Values:
    """Of each block."""
    if not grid or not values.size:
        return np.full(grid, values.max(initial=0))
    for axis in (-2, -1):
        extent = values.shape[axis]
        side = 1 if grid[axis] == extent else extent if grid[axis] == 1 else SCALE_BLOCK
        values = np.maximum.reduceat(values, np.arange(0, extent, side), axis)
    return values


@dataclass
class _Quantized(Ending):
    x: Any
    dtype: np.dtype[Any]
    block: Block | None
    scale: Any
    transposed: bool
    divides_in: type

    def expected(self, frame: Frame) -> list[Expected]:
        x: Values = frame.whole(self.x).astype(self.divides_in)
        scale = self.scale
        if self.transposed:
            x, scale = x.swapaxes(-1, -2), np.swapaxes(scale, -1, -2) if np.ndim(scale) > 1 else scale
        scale = self._found(x) if scale is None else self._fixed(x, wide(scale))
        quotients = x / spread(scale.astype(np.float32), x.shape).astype(x.dtype)
        return [Expected(wide(quotients)), Expected(scale)]

    def _found(self, x: Values) -> Values:
        is_integer = self.dtype.kind == "i"
        largest = 127 if is_integer else float(ml_dtypes.finfo(self.dtype).max)  # type: ignore[no-untyped-call]
        maxima = _maxima(np.abs(x if is_integer else np.nan_to_num(x)), _grid(x.shape, self.block))
        return wide(np.where(maxima == 0, 1, maxima / largest).astype(np.float32))

    def _fixed(self, x: Values, scale: Values) -> Values:
        """int8 cannot hold NaN, so the block's scale does."""
        if self.dtype.kind != "i":
            return scale
        grid = (*x.shape[:-2], *scale.shape[-2:]) if scale.ndim == x.ndim else ()
        return np.where(_maxima(np.isnan(x), grid), np.nan, scale if grid else scale.reshape(()))


def _quantize(
    x: Any, dtype: str, block: Block | None = None, scale: Any = None, with_transpose: bool = False, f64: bool = False
) -> tuple[Ending, ...]:
    copies = (False, True)[: 1 + with_transpose]
    return tuple(
        _Quantized(x, numpy_type(dtype), block, scale, each, np.float64 if f64 else np.float32) for each in copies
    )


def _of_array(x: Values, dtype: str, **keywords: Any) -> tuple[Ending, ...]:
    return _quantize(x, dtype, **keywords, f64=x.dtype == np.float64)


class Quantize(Family):
    """x is what a product's A would be. A fixed scale has the grain of the block that is drawn."""

    name, share, multiplies = "quantize", 2, False
    forms: ClassVar = {quantize: _of_array}
    _BLOCKS = _ROWS, _SQUARES, (1, None), None, _COLUMNS, (None, 1), (None, None), (SCALE_BLOCK, None), (1, 1)

    def scope(self, scope: Scope) -> Scope:
        source = weighted(self.random, {BF16: 4, F16: 2, F32: 3, F64: 1})
        scope = scope._replace(products=frozenset(["dense", "batched"]), types=(source, source), batch_rank=3)
        return scope._replace(vectors=False, several_bs=False)

    def recipe(self, recipe: Recipe) -> Recipe:
        random = self.random
        self._target, self._block = weighted(random, _TARGETS).short, self.in_turn(self._BLOCKS)
        self._options: dict[str, Any] = {"with_transpose": True} if random.random() < 0.5 else {}
        self._scale = draw_storage(random, random.choice((F32, F32, *HALVES)), recipe.tidy, 0.3)
        self._is_fixed = random.random() < 0.3
        return replace(recipe, a=replace(recipe.a, function=None, scale=None))

    def case(self, case: Case, builder: Builder) -> Case:
        random, x = self.random, case.operands[0]
        x = replace(x, fill=weighted(random, {REALS: 12, 127: 2, 0: 1}), nans=weighted(random, {0: 5, 2: 1}))
        keywords: dict[str, Any] = {"block": self._block}
        if self._is_fixed:
            grid = _grid(x.shape, self._block)
            keywords = {"scale": builder.array(self._scale, grid, SCALES) if grid else random.choice(_NUMBERS)}
        return Case(quantize, (x, self._target), keywords | self._options)


class QuantizedResult(Family):
    """A transposed copy takes no `out`, so those calls allocate all their results, as do those with a fixed scale."""

    name, share, owns = "quantized-result", 2, frozenset(["ending"])
    references: ClassVar = {"quantize": _quantize}
    _GRAINS = _ROWS, _SQUARES, _ROWS, "number", _COLUMNS, _ROWS, "argument"

    def scope(self, scope: Scope) -> Scope:
        return scope.exact()._replace(vectors=False, batch_rank=min(3, scope.batch_rank)).bounded(members=FEW_MEMBERS)

    def recipe(self, recipe: Recipe) -> Recipe:
        random, grain, (parameters, results, _) = self.random, self.in_turn(self._GRAINS), recipe.epilogue
        self._block = grain if isinstance(grain, tuple) else None
        target, args, transposes = weighted(random, _TARGETS), recipe.args, random.random() < 0.25
        if grain == "argument":
            parameters, args = (*parameters, "scale"), (*args, Storage(F32, broadcast=(True,) * 5, fill=SCALES))
        option = (
            f"block={grain}" if self._block else f"scale={'scale' if grain == 'argument' else random.choice(_NUMBERS)}"
        )
        value = f"ops.real({results[0]})" if recipe.outs[0].dtype.part else results[0]
        kept = len(results) * (random.random() < 0.3)
        call = f"quantize({value}, {target.short!r}, {option}{', with_transpose=True' * transposes})"
        epilogue = recipe.epilogue._replace(
            parameters=parameters, results=(*results[:kept], "*" * (transposes and kept > 0) + call)
        )
        self._storages = [output_storage(random, dtype, recipe.tidy) for dtype in (target, F32)]
        self._allocates = transposes or not self._block
        in_place = recipe.in_place and kept > 0 and not self._allocates
        return replace(recipe, args=args, epilogue=epilogue, outs=recipe.outs[:kept], in_place=in_place)

    def change_member(self, member: Member, builder: Builder) -> None:
        shapes = zip(self._storages, (member.shape, _grid(member.shape, self._block)), strict=True)
        member.outs.append(Scaled(*(builder.array(storage, shape, None) for storage, shape in shapes)))

    def case(self, case: Case, builder: Builder) -> Case:
        return case.with_keywords(out=None) if self._allocates else case
