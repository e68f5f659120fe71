"""Turns a recipe and some sizes into a case, by drawing the strides, offsets, groups, numbers and data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from gemmery.api import products
from gemmery.cli.fuzz.case import SCALES, Array, Case, Fill, Function
from gemmery.cli.fuzz.recipes import Operand, Recipe, Storage, weighted
from gemmery.cli.fuzz.reference import SCALE_BLOCK
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import I8
from gemmery.problem.operands import Mapped, Scaled

if TYPE_CHECKING:
    from gemmery.cli.fuzz.families.base import Family

_FACTORS = {1.0: 6, -1.0: 1, 2.0: 1, 0.5: 1, 1.5: 1}


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    """The batch axes, or else the number of groups or partitions."""
    members: list[tuple[int, int, int]]
    """M, N and K. Only a group has several."""


@dataclass
class Member:
    """The arguments of one problem, which families change."""

    a: Any
    bs: list[Any]
    c: Array | None
    args: list[Any]
    outs: list[Any]
    shape: tuple[int, ...]
    """Of the whole result."""
    batch: tuple[int, ...]
    """As in Sizes."""

    def arguments(self) -> tuple[Any, ...]:
        return self.a, _one_or_tuple(self.bs), self.c, self.args, _one_or_tuple(self.outs)


class Builder:
    """`daring` is the chance of each choice that may need another kernel than the recipe's usual one."""

    def __init__(self, recipe: Recipe, families: Sequence[Family], random: Random, daring: float) -> None:
        self.recipe, self.families, self.random, self.daring = recipe, families, random, daring
        self.alpha = weighted(random, _FACTORS | {0.0: daring})
        self.beta = weighted(random, _FACTORS | {0.0: 2})
        self.scale, self.number = random.choice((0.5, 2.0)), random.choice((-2, 0.5, 3))

    def case(self, sizes: Sizes) -> Case:
        members = [self._member(sizes.batch, *shape, index) for index, shape in enumerate(sizes.members)]
        for family in self.families:
            for member in members:
                family.change_member(member, self)
        case = self._call([member.arguments() for member in members], sizes)
        for family in self.families:
            case = family.case(case, self)
        return case

    def _call(self, members: list[tuple[Any, ...]], sizes: Sizes) -> Case:
        recipe, grouped = self.recipe, self.recipe.product == "grouped"
        a, b, c, args, out = map(list, zip(*members, strict=True)) if grouped else members[0]
        if grouped:
            args = [list(arg) if isinstance(arg[0], Array) else arg[0] for arg in zip(*args, strict=True)]
        keywords: dict[str, Any] = {"out": out, "alpha": self.alpha}
        keywords |= {"c": c, "beta": self.beta} if recipe.c else {}
        epilogue = recipe.epilogue.text and Function(recipe.epilogue.text)
        options = {"epilogue": epilogue, "args": tuple(args), "precision": recipe.precision}
        keywords |= {name: v for name, v in (options | {"batch_invariant": recipe.batch_invariant}).items() if v}
        m, _, k = sizes.members[0]
        match recipe.product:
            case "ragged rows" | "ragged K":
                ends = self._ends(sizes.batch[0], m if recipe.product == "ragged rows" else k)
                return Case(products.ragged_matmul, (a, b, ends), keywords)
            case "partitioned":
                fitting = [multiple for multiple in (1, 2, 8, 16, 64) if multiple <= k // sizes.batch[0]]
                multiple = self.random.choice(fitting) if self.random.random() < self.daring else fitting[-1]
                return Case(products.partitioned_matmul, (a, b, sizes.batch[0]), keywords | {"multiple": multiple})
        return Case(products.grouped_matmul if grouped else products.matmul, (a, b), keywords)

    def _member(self, batch: tuple[int, ...], m: int, n: int, k: int, index: int) -> Member:
        recipe, a = self.recipe, self.recipe.a
        if recipe.mixed_layouts and index % 2:
            a = replace(a, storage=replace(a.storage, column_major=not a.storage.column_major))
        a_batch = batch if recipe.product == "batched" else ()
        b_batch = batch if recipe.product in ("batched", "ragged rows") else ()
        a_shape = (k,) if recipe.vectors[0] else _broadcast(a.storage, (*a_batch, m, k))
        b_shape = (k,) if recipe.vectors[1] else _broadcast(recipe.bs[0].storage, (*b_batch, k, n))
        if recipe.product == "batched":
            batch = tuple(
                extent if extent in (*a_shape[:-2][axis:][:1], *b_shape[:-2][axis:][:1]) else 1
                for axis, extent in enumerate(batch)
            ) * (not all(recipe.vectors))
        matrix = (m,) * (not recipe.vectors[0]) + (n,) * (not recipe.vectors[1])
        shape = matrix if recipe.product == "ragged rows" else (*batch, *matrix)

        def argument(storage: Storage, fill: Fill) -> Array:
            if recipe.product == "ragged rows" and storage.broadcast[1:] == (True, False):
                return self.array(storage, _broadcast(storage, (*batch, m, n)), fill)  # A row for each group.
            own = _broadcast(storage, shape)
            return self.array(storage, own[self.random.randint(0, own[:1] == (1,)) :], fill)

        c_fill = 3 if self.beta else None
        outs = [
            self.array(out, shape, c_fill if recipe.in_place and not i else None) for i, out in enumerate(recipe.outs)
        ]
        c = outs[0] if recipe.in_place else argument(recipe.c, c_fill) if recipe.c else None
        bs = [self._operand(b, b_shape, -2) for b in recipe.bs]
        args = [argument(arg, arg.fill) if arg else self.number for arg in recipe.args]
        return Member(self._operand(a, a_shape, -1), bs, c, args, outs, shape, batch)

    def _operand(self, operand: Operand, shape: tuple[int, ...], k_axis: int) -> Any:
        values = self.array(operand.storage, shape, operand.limit if self.alpha else None)
        if operand.storage.dtype is not I8 and self.random.random() < 0.05:
            values = replace(values, nans=1)
        if operand.function:
            return Mapped(values, operand.function)  # type: ignore[arg-type]
        if operand.scale in (None, "number"):
            return Scaled(values, self.scale) if operand.scale else values
        lines, k = shape[-3 - k_axis], shape[k_axis]
        lines = ceil_div(lines, SCALE_BLOCK) if operand.scale == "128x128" else lines
        blocks = 1 if operand.scale == "line" else ceil_div(k, SCALE_BLOCK)
        grid = (*shape[:-2], *((lines, blocks) if k_axis == -1 else (blocks, lines)))
        fill = SCALES if self.alpha else None
        return Scaled(values, self.array(operand.scale_storage, () if operand.scale == "tensor" else grid, fill))

    def array(self, storage: Storage, shape: tuple[int, ...], fill: Fill) -> Array:
        random, unit = self.random, storage.alignment // storage.dtype.size
        inner_first = list(reversed(range(len(shape))))
        if storage.column_major:
            inner_first[:2] = inner_first[1::-1]
        if storage.quirk == "interleaved":
            inner_first[1:] = inner_first[2:] + inner_first[1:2]
        strides, stride = [0] * len(shape), random.randint(2, 3) if storage.quirk == "spaced" else 1
        for axis in inner_first:
            strides[axis], stride = stride, stride * max(shape[axis], 1)
            if storage.padded:
                stride = round_up(stride, unit) + unit * random.randint(random.random() >= self.daring, 3)
        if storage.quirk in ("reversed", "repeated") and shape:
            strides[storage.axis % len(shape)] *= -1 if storage.quirk == "reversed" else 0
        # An odd offset fixes the alignment. Without it, the strides decide.
        odd = storage.alignment < 16 and random.random() >= self.daring / 3
        offset = unit * (random.randrange(8) | odd)
        return Array(storage.dtype.short, shape, tuple(strides), offset, fill, seed=random.getrandbits(32))

    def _ends(self, groups: int, total: int) -> Array:
        random = self.random
        last = total if random.random() < 0.7 else random.randint(0, total)
        multiple = weighted(random, {1: 4, 8: 1, 64: 1})
        cuts = [random.randint(0, last) // multiple * multiple for _ in range(groups - 1)]
        cuts = [random.choice([0, last, *cuts]) if random.random() < 0.15 else cut for cut in cuts]  # Empty groups.
        ends = (*sorted(cuts), last)[:groups]
        return self.indices(random.choice(("i32", "i64")), groups, ends)

    def indices(self, dtype: str, count: int, fill: Fill) -> Array:
        random = self.random
        return Array(dtype, (count,), (random.choice((1, 1, 2, -1)),), random.randrange(4), fill)


def _broadcast(storage: Storage, shape: tuple[int, ...]) -> tuple[int, ...]:
    ones = {len(shape) - 1 - axis for axis, one in enumerate(storage.broadcast) if one}
    return tuple(1 if axis in ones else extent for axis, extent in enumerate(shape))


def _one_or_tuple(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
