"""Cross-entropy over chunks of tokens, so that only one chunk's logits ever exist.

A chunk takes three products. The first reduces its logits as it stores them, an element-wise pass turns them into their
gradient in place, and the other two take that back to x and to the weight. loss_exponentials.py saves that pass
where it can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmery import ops, reduce
from gemmery.api.products import matmul
from gemmery.errors import ShapeError
from gemmery.interop.torch.routines import column_sums, elementwise
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.torch.loss_exponentials import Exponentials, Factored

BUDGET = (1 << 30) - (80 << 20)
"""Bytes, for a chunk's logits and what the weight's gradient needs. The rest of 1 GiB is for split tiles."""
STATE_BYTES = 0.125
"""For each logit, what the tiles' reductions may leave in the workspace."""
TOKEN_GRAIN, PITCH_GRAIN = 128, 64
PLAIN_ROUNDINGS = 8
"""A 16-bit gradient of the weight may be rounded after so many chunks. Beyond them it keeps 8 more bits aside."""

_to_half = ops.define(
    "to_half", cuda="convert<T>(convert<f16>(x))", numpy=lambda x: x.astype(np.float16).astype(x.dtype)
)
_exp = ops.define("quick_exp", cuda="quick_exp(x)", numpy=np.exp)


class Setting(NamedTuple):
    ignore_index: int
    smoothing: float
    inner: float
    outer: float
    """The logits are outer·tanh(inner·s) of the layer's result s, or inner·s where `outer` is 0."""
    dtype: torch.dtype
    """Of the products' operands."""

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def keeps_exponentials(self) -> bool:
        """Whether they are the logits' gradient up to a factor, and the operands' type has their range."""
        return self.dtype == torch.bfloat16 and not (self.smoothing or self.outer)


class Head:
    """The arrays of one call. x is (tokens, width)."""

    def __init__(self, setting: Setting, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
        self._setting, self._types, self._bias = setting, (x.dtype, weight.dtype), bias
        self._x, self._weight, classes = x.to(setting.dtype), weight.to(setting.dtype), len(weight)
        self._counts = target != setting.ignore_index
        self._stray = self._counts & ((target < 0) | (target >= classes))
        if target.is_cpu and self._stray.any():
            raise ShapeError(
                f"target holds {int(target[self._stray][0])}, but the classes are 0 to {classes - 1}, "
                f"and ignore_index is {setting.ignore_index}"
            )
        exact = torch.float32 if classes <= 1 << 24 else torch.int64  # Floats compare faster.
        self._classes, self._target = torch.arange(classes, dtype=exact, device=x.device), target.to(exact)[:, None]
        self._places = target.clamp(0, classes - 1)[:, None]
        self._sums = x.new_empty(2 + bool(setting.smoothing), len(x), dtype=setting.wide)
        """For each token: its logits' logsumexp, maybe their sum, and its target's logit."""

    def losses(self) -> Any:
        """Of each token, with no gradient."""
        for rows in self._chunks(ceil_div(len(self._x), self._rows_within(BUDGET, 0))):
            self._reduce(rows, None)
        return self._masked(self._losses())

    def gradients(self, weights: Tensor, needed: Sequence[bool]) -> tuple[Any, Any, Callable[[Any], Any], Any]:
        """The losses, and the gradients of their weighted sum, for x, the weight and the bias.

        The weight's is a function of a factor. It runs the last chunk's product, which applies that for nothing.
        """
        x, weight, setting = self._x, self._weight, self._setting
        factored = setting.keeps_exponentials and not needed[2]
        scaled_width = x.shape[1] if factored and needed[1] else 0
        within = partial(self._rows_within, itemsize=x.itemsize, more=scaled_width * x.itemsize)
        count = ceil_div(len(x), within(BUDGET))
        extends = (
            needed[1] and self._types[1].itemsize == 2 and count > PLAIN_ROUNDINGS and weight.numel() < BUDGET * 0.6
        )
        chunks = self._chunks(ceil_div(len(x), within(BUDGET - weight.numel())) if extends else count)
        buffer = x.new_empty(chunks[0].stop, round_up(len(weight), PITCH_GRAIN))[:, : len(weight)]
        of_x = x.new_empty(x.shape, dtype=self._types[0]) if needed[0] else None
        total = _Total(weight, self._types[1], extends)
        of_bias = x.new_zeros(len(weight), dtype=setting.wide) if needed[2] else None
        weights = self._masked(weights).to(setting.wide)
        exponentials = self._exponentials(x.new_empty(len(buffer), scaled_width)) if factored else None
        for rows in chunks:
            of_logits = buffer[: rows.stop - rows.start]
            chunk = (exponentials or self).differentiate(rows, of_logits, weights[rows])
            if of_x is not None:
                matmul(of_logits, weight, out=of_x[rows], **chunk.of_rows)
            if of_bias is not None:
                of_bias += column_sums(of_logits, setting.wide)
            if needed[1] and rows is not chunks[-1]:
                total.add(of_logits.mT, chunk.x)
        last = (of_logits.mT, chunk.x) if needed[1] else None
        losses = self._masked(exponentials.losses if exponentials else self._losses())
        return losses, of_x, lambda factor: last and total.finish(*last, factor), of_bias

    def all_gradients(self, weights: Tensor, needed: Sequence[bool]) -> list[Any]:
        losses, of_x, of_weight, of_bias = self.gradients(weights, needed)
        return [losses, of_x, of_weight(1.0), of_bias]

    def differentiate(self, rows: slice, of_logits: Tensor, weights: Tensor) -> Factored:
        """Writes the gradient of a chunk's logits."""
        logits = of_logits.view(torch.float16) if of_logits.itemsize == 2 else of_logits  # Three more bits than bf16.
        self._reduce(rows, logits)
        args = logits, self._sums[0, rows, None], self._target[rows], self._classes, weights[:, None]
        elementwise(self._of_logit, args, out=of_logits)
        return Factored({}, self._x[rows])

    def _exponentials(self, scaled: Tensor) -> Exponentials:
        labels = torch.where(self._counts & ~self._stray, self._places[:, 0], -1)
        return Exponentials(self._x, self._weight, self._bias, labels, self._setting.inner, scaled)

    def _rows_within(self, budget: int, itemsize: int, more: int = 0) -> int:
        """With `more` bytes for each token."""
        rows = max(1, int(budget / (round_up(len(self._weight), PITCH_GRAIN) * (itemsize + STATE_BYTES) + more)))
        return rows // TOKEN_GRAIN * TOKEN_GRAIN or rows

    def _chunks(self, count: int) -> list[slice]:
        """About equal. There is always one."""
        tokens = len(self._x)
        size = ceil_div(tokens, count) if tokens else 1
        size = round_up(size, TOKEN_GRAIN) if size > TOKEN_GRAIN else size
        return [slice(start, min(start + size, tokens)) for start in range(0, max(1, tokens), size)]

    def _reduce(self, rows: slice, logits: Tensor | None) -> None:
        """Logits that are kept are reduced as they were rounded, so that their probabilities still add up to 1."""
        _, smoothing, inner, outer, _ = self._setting

        def epilogue(s: Any, *args: Any) -> Any:
            z = s if self._bias is None else s + args[0]
            z = outer * ops.tanh(inner * z) if outer else z if inner == 1 else inner * z
            z = _to_half(z) if logits is not None and logits.itemsize == 2 else z
            sums = [reduce.logsumexp(z), *[reduce.sum(z)][: bool(smoothing)]]
            return *sums, z if logits is not None else reduce.sum(ops.where(args[-1] == args[-2], z, 0))

        outs = *self._sums[:-1, rows], self._sums[-1, rows] if logits is None else logits
        args = *[self._bias][: self._bias is not None], *[self._target[rows], self._classes][: 2 * (logits is None)]
        matmul(self._x[rows], self._weight.mT, epilogue=epilogue, args=args, out=outs)
        if logits is not None:
            self._sums[-1, rows, None] = logits.gather(1, self._places[rows])

    def _of_logit(self, z: Any, normaliser: Any, target: Any, classes: Any, weight: Any) -> Any:
        _, smoothing, inner, outer, _ = self._setting
        floor = smoothing / len(self._weight)
        found = (_exp(z - normaliser) - ops.where(classes == target, 1 - smoothing + floor, floor)) * (weight * inner)
        return found * (outer - z * z * (1 / outer)) if outer else found

    def _losses(self) -> Any:
        (normaliser, *total, picked), smoothing = self._sums, self._setting.smoothing
        return normaliser - (torch.lerp(picked, total[0] / len(self._weight), smoothing) if total else picked)

    def _masked(self, values: Tensor) -> Any:
        """Zero for a token that is ignored, and NaN for one whose target is out of range."""
        return torch.where(self._counts, torch.where(self._stray, torch.nan, values), 0)


class _Total:
    """A sum of products, in the gradient's own memory. Each is added in f32.

    If it is `extended`, an int8 for each element keeps what rounding took off, as a share of the element.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype, extended: bool) -> None:
        self._like, self._types = like, [dtype, torch.int8][: 1 + extended]
        self._unit, self._splitter = torch.finfo(dtype).eps / 256, torch.finfo(dtype).eps * 2**23 + 1
        self._parts: tuple[Tensor, ...] = ()

    def _sum(self, product: Any, *parts: Any) -> Any:
        if len(parts) == 2:
            return product + parts[0] * (parts[1] * self._unit) + parts[0]
        return product + parts[0] if parts else product

    def add(self, a: Tensor, b: Tensor) -> None:
        def epilogue(*values: Any) -> tuple[Any, ...]:
            exact = self._sum(*values)
            if len(self._types) == 1:
                return (exact,)
            rounded = exact * self._splitter - (exact * self._splitter - exact)  # Veltkamp's splitting.
            return rounded, (exact - rounded) / (rounded * self._unit)

        outs = self._parts or tuple(self._like.new_empty(self._like.shape, dtype=dtype) for dtype in self._types)
        self._parts = matmul(a, b, epilogue=epilogue, args=self._parts, out=outs)

    def finish(self, a: Tensor, b: Tensor, factor: Tensor | float) -> Any:
        parts, self._parts = self._parts, ()
        out = parts[0] if parts else self._like.new_empty(self._like.shape, dtype=self._types[0])
        return matmul(a, b, epilogue=lambda s, by, *own: self._sum(s, *own) * by, args=(factor, *parts), out=out)
