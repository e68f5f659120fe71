"""How a layer's rows meet its weights: all the same one, or each group an expert's own. The passes take either."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.api.products import matmul, ragged_matmul
from gemmery.interop.torch.routines import column_sums, group_tiles
from gemmery.problem.map_quantize import COLUMNS, ROWS
from gemmery.problem.operands import Scaled
from gemmery.torch.fp8.copies import Copies, copies_of, quantized_results


class AllRows:
    spans = None

    def copies(self, x: Tensor, plain: bool, transposed: bool) -> Copies:
        return copies_of(x, transposed) if plain or transposed else Copies(None)

    def product(self, x: Scaled, weight: Scaled, dtype: torch.dtype, c: Any = None) -> Any:
        return matmul(x, weight.mT, c=c, out_dtype=dtype)

    def outer_product(self, left: Scaled, right: Scaled, dtype: torch.dtype) -> Any:
        """Of two transposed copies, summed over the rows."""
        return matmul(left, right.mT, out_dtype=dtype)

    def sums(self, x: Tensor, dtype: torch.dtype) -> Any:
        return column_sums(x, dtype)


class Groups(NamedTuple):
    """In a transposed copy each group is padded to whole blocks, so that it has scales of its own and TMA loads it."""

    ends: Tensor
    spans: Tensor
    padded_ends: Tensor

    @staticmethod
    def of(ends: Tensor, rows: Tensor) -> Groups:
        return Groups(ends, *group_tiles(ends, rows))

    def copies(self, x: Tensor, plain: bool, transposed: bool, index: Tensor | None = None) -> Copies:
        if not (plain or transposed):
            return Copies(None)
        targets = (ROWS, (0,) if plain else ()), (COLUMNS, (0,) if transposed else ())
        found = quantized_results(lambda x: x, [x], targets, index=index, spans=self.spans)
        return Copies(*[None if each is None else each.parts(1)[0] for each in found])

    def product(self, x: Scaled, weight: Scaled, dtype: torch.dtype, c: Any = None) -> Any:
        return ragged_matmul(x, weight.mT, self.ends, c=c, out_dtype=dtype)

    def outer_product(self, left: Scaled, right: Scaled, dtype: torch.dtype) -> Any:
        return ragged_matmul(left, right.mT, self.padded_ends, out_dtype=dtype)

    def sums(self, x: Tensor, dtype: torch.dtype) -> Any:
        return ragged_matmul(x.new_ones(1, x.shape[0]), x, self.ends, out_dtype=dtype)


Rows = AllRows | Groups
