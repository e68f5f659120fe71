"""A 16-bit A with narrow weights: int4, MXFP4 and NVFP4, and int8 and fp8 with scales."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmery.cli.fuzz.arena import numpy_type
from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import PERMUTATION, SCALES, Array, Derived, Viewer, brief_repr
from gemmery.cli.fuzz.expected import Values
from gemmery.cli.fuzz.families.base import FEW_MEMBERS, Family
from gemmery.cli.fuzz.recipes import Recipe, Scope, Storage, weighted
from gemmery.lowbit import packing
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, INT4, MXFP4, NVFP4, Coding
from gemmery.problem.dtypes import E4M3, E5M2, F32, HALVES, I8, I32, I64, DType
from gemmery.problem.operands import LowBit
from gemmery.problem.view import packed_strides

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_SCALES = np.array([0.5, 1, 2, 1.5], np.float32)
"""MXFP4 takes only the first three."""


@dataclass(frozen=True, repr=False)
class Weight(Derived):
    """A gm.LowBit of random codes, with the fields of that and of its coding. `shape` is (..., N, K)."""

    format: str
    shape: tuple[int, ...]
    group: int | None = None
    scale_type: str = "f32"
    zeros: bool = False
    scale: Array | None = None
    order: Array | None = None
    transposed: bool = True
    seed: int = 0

    def __repr__(self) -> str:
        return brief_repr(self, 2)

    @property
    def _coding(self) -> Coding:
        return packing.coding_of(self.format, self.group, self.shape[-1], self.scale_type, self.zeros)

    @property
    def _data(self) -> Array:
        *batch, rows, columns = self.shape
        shape = *batch, ceil_div(rows, BAND_ROWS), self._coding.band_bytes(columns)
        return Array(I8.short, shape, packed_strides(shape), seed=self.seed)

    def arrays(self) -> list[Array]:
        return [each for each in (self._data, self.scale, self.order) if each]

    def _drawn(self) -> tuple[Values, Values, Any]:
        """The codes, and the values of the scales and of the zero points."""
        random, groups = np.random.default_rng(self.seed), ceil_div(self.shape[-1], self._coding.group)
        codes, zeros = (
            random.integers(16, size=(*self.shape[:-1], n), dtype=np.uint8) for n in (self.shape[-1], groups)
        )
        return codes, random.choice(_SCALES[: 4 - (self.format == MXFP4)], zeros.shape), zeros if self.zeros else None

    def fill(self, view: Viewer) -> None:
        codes, scales, zeros = self._drawn()
        if self.format == MXFP4:
            stored = (127 + np.log2(scales)).astype(np.uint8)
        else:
            stored = scales.astype(numpy_type(self._coding.scale.short))
        view(self._data)[...] = packing.pack(codes, stored, zeros, self.format, self.group).data

    def realised(self, view: Viewer) -> LowBit:
        scale, order = (each and view(each) for each in (self.scale, self.order))
        return LowBit(view(self._data), self._coding, self.shape[-2], self.shape[-1], scale, order, self.transposed)

    def for_reference(self, view: Viewer) -> Values:
        """From the codes as they were drawn, and never from the packed ones. f32 holds these values exactly."""
        (codes, scales, zeros), groups = self._drawn(), np.arange(self.shape[-1]) // self._coding.group
        if self.format == INT4:
            values = codes.astype(np.float32) - (8 if zeros is None else zeros.take(groups, -1))
        else:
            values = _E2M1.take(codes)
        values = values * scales.take(groups, -1) * (view(self.scale) if self.scale else 1)
        if self.order:
            values = np.take_along_axis(
                values, np.broadcast_to(view(self.order).argsort()[..., None, :], self.shape), -1
            )
        return np.asarray(values.swapaxes(-1, -2) if self.transposed else values)


class LowBitWeights(Family):
    name, share, owns = "lowbit", 4, frozenset(["types", "b"])
    _FORMATS: tuple[str | DType, ...] = INT4, MXFP4, NVFP4, I8, INT4, E4M3, INT4, MXFP4, NVFP4, I8, INT4, E5M2

    def scope(self, scope: Scope) -> Scope:
        random, a_type, format = self.random, self.random.choice(HALVES), self.in_turn(self._FORMATS)
        self._weight = Weight(format, (), transposed=random.random() < 0.88) if isinstance(format, str) else None
        if not isinstance(format, str):
            return scope._replace(types=(a_type, format))
        if self._weight and format == INT4:
            group, scale_type = random.choice((32, 64, 96, 128, 128, 256, None)), random.choice((a_type, *HALVES, F32))
            self._weight = replace(self._weight, group=group, scale_type=scale_type.short, zeros=random.random() < 0.5)
            scope = scope if group else scope.without("grouped")  # Members share a coding, and their rows differ.
        self._scale_axes = weighted(random, {0: 2, 2: 1, 1: 1}) if format == NVFP4 else None
        self._order = random.choice((I32, I64)) if format == INT4 and random.random() < 0.25 else None
        scope = scope.without("ragged K", "partitioned").bounded(members=FEW_MEMBERS)
        return scope._replace(types=(a_type, I8), block_scales=False)

    def recipe(self, recipe: Recipe) -> Recipe:
        """Mostly as a linear layer holds them, which is what the mixed mainloop takes."""
        b = recipe.bs[0]
        if self._weight:
            a, b = replace(recipe.a, limit=min(recipe.a.limit, 127)), replace(b, function=None, scale=None)
            return replace(recipe, a=a, bs=(b,) * len(recipe.bs), vectors=(recipe.vectors[0], False))
        if self.random.random() < 0.2:
            return recipe
        storage = replace(b.storage, column_major=True, alignment=16, padded=True, quirk=None)
        return replace(recipe, bs=(replace(b, storage=storage),) * len(recipe.bs))

    def change_member(self, member: Member, builder: Builder) -> None:
        if not (weight := self._weight):
            return
        *batch, k, n = member.bs[0].shape
        shape = (*batch, n, k) if weight.transposed else (*batch, k, n)
        # The Bs share one order, as a gated MLP's do. Matrices have one each, or one for all.
        orders = (*batch, shape[-1]) if self.turn % 8 < 4 else shape[-1:]
        order = builder.array(Storage(self._order), orders, PERMUTATION) if self._order else None
        member.bs = [
            replace(weight, shape=shape, scale=self._scale(shape, builder), order=order, seed=b.seed) for b in member.bs
        ]

    def _scale(self, shape: tuple[int, ...], builder: Builder) -> Array | None:
        """For the whole weight, for each matrix, or for each row where the product does not sum over them."""
        if self._scale_axes is None:
            return None
        rows = shape[-2] if self._scale_axes == 1 and self._weight and self._weight.transposed else 1
        return builder.array(Storage(F32), (*shape[:-2], rows, 1) if self._scale_axes else (), SCALES)
