"""The validated problem, which is all that selection and back ends see, and its rewrites."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmery.expr.program import Program
from gemmery.problem.coding import Coded
from gemmery.problem.dtypes import I32, DType, compute_type, promoted_type
from gemmery.problem.epilogue_types import EpilogueTypes, epilogue_types
from gemmery.problem.products.base import Product
from gemmery.problem.view import View

SCALE_BLOCK = 128
MAX_EXTENT = 2_000_000_000
"""Of M, N, K and the number of matrices. Kernels count these in 32 bits, with room for a tile's overhang."""
MAX_BATCH_RANK = 3
"""A tensor map has five axes, and a matrix takes two."""
EMULATED = "emulated"
MODULAR, PROMOTED, SMALL_FIRST = "modular", "promoted", "small first"
"""The precisions of the products that an emulated one is made of. The first has an epilogue in int32. The others
promote their sums to true f32, which the last need not do for the small products in the first two thirds of K."""


class Gather(NamedTuple):
    indices: View
    """A vector, with an entry for each row of the operand, or for each K."""
    along_k: bool
    bound: int
    """How many there are to pick from."""


class Operand(NamedTuple):
    view: View
    """(*batch, M or N, K). B is held transposed, so that the two operands are alike."""
    function: Program | None = None
    scale: View | None = None
    """Block scales: (*batch, one for each `grain` rows, one for each SCALE_BLOCK of K)."""
    grain: int = 0
    gather: Gather | None = None
    """The view then has the index's length along that axis, and the stride of what it picks from."""
    coded: Coded | None = None

    @property
    def stored(self) -> View:
        """The matrix that lies in memory."""
        return self.coded.codes(self.view) if self.coded else self.view

    def map_views(self, change: Callable[[View], View]) -> Operand:
        coded = self.coded
        if coded and coded.order:
            coded = coded._replace(order=change(coded.order))
        scale = self.scale and change(self.scale)
        return Operand(change(self.view), self.function, scale, self.grain, self.gather, coded)


@dataclass(frozen=True, eq=False, slots=True)
class Problem:
    """outs = program(A·B for each B, args). Every view has the same batch axes.

    Only A and the Bs may be complex. Each B then stands twice, for the real and the imaginary part of its product.
    """

    product: Product
    a: Operand
    bs: tuple[Operand, ...]
    outs: tuple[View, ...]
    args: tuple[View, ...]
    """Broadcast to the outputs' shape, (*batch, M, N)."""
    program: Program
    numbers: int
    """How many run-time numbers the programs use."""
    precision: str | None = None
    batch_invariant: bool = False
    reads_operands: bool = True
    """False when alpha is 0. The accumulators are then 0."""
    unread_args: frozenset[int] = frozenset()
    """These count as zeros: C when beta is 0, and scales when alpha is 0."""
    ends: View | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.view.shape[:-2]

    @property
    def m(self) -> int:
        return self.a.view.shape[-2]

    @property
    def n(self) -> int:
        return self.bs[0].view.shape[-2]

    @property
    def k(self) -> int:
        return self.a.view.shape[-1]

    @property
    def element(self) -> DType:
        """The type in which A and B are multiplied, or A's where B is quantised."""
        a, b = self.a.view.dtype, self.bs[0].view.dtype
        return a if a is b else promoted_type(a, b)

    @property
    def is_induced(self) -> bool:
        """Whether it may run as products of other operands: see algorithms/induced/."""
        return self.precision == EMULATED or self.element.part is not None

    @property
    def compute(self) -> DType:
        return I32 if self.precision == MODULAR else compute_type(self.element)

    @property
    def epilogue_types(self) -> EpilogueTypes:
        pairs = itertools.zip_longest(self.outs, self.product.reductions)
        outs = tuple([out.dtype for out, reduction in pairs if not (reduction and reduction.gives_index)])
        args = tuple([arg.dtype for arg in self.args])
        return epilogue_types(self.program, self.compute, len(self.bs), args, outs)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.a, *self.bs

    @property
    def has_one_order(self) -> bool:
        """Whether A's columns can be put in the stored order of all its act-order weights at once."""
        coded = self.bs[0].coded
        shared = coded and coded.order and coded.shares_order and not any(coded.order.strides[:-1])
        return bool(shared) and not self.a.gather

    @property
    def is_empty(self) -> bool:
        return self.m * self.n == 0 or 0 in self.batch

    def views(self) -> list[View]:
        scales = [operand.scale for operand in self.operands if operand.scale]
        orders = [b.coded.order for b in self.bs if b.coded and b.coded.order]
        return [*(operand.view for operand in self.operands), *scales, *orders, *self.outs, *self.args]

    def with_arrays(self, a: Operand, bs: Iterable[Operand], outs: Iterable[View], args: Iterable[View]) -> Problem:
        """Several times as fast as dataclasses.replace, and every new size comes through here."""
        rest = self.program, self.numbers, self.precision, self.batch_invariant, self.reads_operands, self.unread_args
        return Problem(self.product, a, tuple(bs), tuple(outs), tuple(args), *rest, self.ends)

    def swapped(self) -> Problem:
        """Dᵀ = Bᵀ·Aᵀ, for a single B, which may stand twice."""
        outs, args = ([view.transposed for view in views] for views in (self.outs, self.args))
        return self.with_arrays(self.bs[0], [self.a] * len(self.bs), outs, args)

    def map_views(self, change: Callable[[View], View]) -> Problem:
        bs = [b.map_views(change) for b in self.bs]
        return self.with_arrays(self.a.map_views(change), bs, map(change, self.outs), map(change, self.args))

    def of_member(self, index: int, count: int) -> Problem:
        """With the numbers that its buffers have among those of a whole group."""

        def moved(view: View) -> View:
            return view._replace(buffer=view.buffer * count + index)

        own = self.map_views(moved)
        a, *bs = (
            x._replace(gather=x.gather and x.gather._replace(indices=moved(x.gather.indices))) for x in own.operands
        )
        return own.with_arrays(a, bs, own.outs, own.args)

    def resized(self, axis: int, extent: int) -> Problem:
        """With another M (-2) or N (-1), and the same strides. It must have no block scales."""
        a, bs = self.a, self.bs
        if axis == -2:
            a = Operand(a.view.resized(-2, extent), *a[1:])
        else:
            bs = tuple([Operand(b.view.resized(-2, extent), *b[1:]) for b in bs])
        outs, args = ([view.resized(axis, extent) for view in views] for views in (self.outs, self.args))
        return self.with_arrays(a, bs, outs, args)

    def simplified(self) -> Iterator[Problem]:
        """The same work with one to MAX_BATCH_RANK batch axes: as one problem, unless there are too many."""
        if self.product.cuts_rows or self.product.cuts_k:
            yield self
            return
        problem = self.map_views(lambda view: view.laid_out((1, *view.shape), (0, *view.strides)))
        if not self.batch:
            yield problem
            return
        for axis in reversed(range(len(problem.batch) - 1)):
            if all(_adjoin(view, axis) for view in problem.views()):
                problem = problem.map_views(lambda view, axis=axis: _merged(view, axis))  # type: ignore[misc]
        problem = problem._with_batch_in_rows()
        by_size = sorted(range(len(problem.batch)), key=problem.batch.__getitem__)
        looped = sorted(by_size[:-MAX_BATCH_RANK], reverse=True)
        for indices in itertools.product(*(range(problem.batch[axis]) for axis in looped)):
            part = problem
            for axis, index in zip(looped, indices, strict=True):
                part = part.map_views(lambda view, axis=axis, index=index: view.at(axis, index))  # type: ignore[misc]
            yield part

    def _with_batch_in_rows(self) -> Problem:
        """A stack of As that share their Bs is one tall A, which fills tiles better."""
        axis = len(self.batch) - 1
        by_row = (self.a.view, *self.outs, *self.args)
        if (
            not self.product.stacks_rows
            or any(b.view.strides[axis] for b in self.bs)
            or any(b.coded.order.strides[axis] for b in self.bs if b.coded and b.coded.order)
            or any(operand.scale or operand.gather for operand in self.operands)
            or not all(_adjoin(view, axis) for view in by_row)
            or not 0 < self.batch[axis] * self.m <= MAX_EXTENT  # A matrix without rows still has scales.
        ):
            return self

        def tall(view: View) -> View:
            return _merged(view, axis).with_axes(*range(axis), None, -2, -1)

        def single(view: View) -> View:
            return view.with_axes(*range(axis), None, -2, -1)

        bs = [b.map_views(single) for b in self.bs]
        return self.with_arrays(self.a.map_views(tall), bs, map(tall, self.outs), map(tall, self.args))

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def reuse_of_b(self) -> int:
        """How many rows of A meet each B."""
        return self.m // max(1, self.matrices) if self.product.cuts_rows else self.m


def _adjoin(view: View, axis: int) -> bool:
    """Whether `axis` and the next one walk memory as a single axis would."""
    outer, inner = view.shape[axis : axis + 2]
    return outer == 1 or inner == 1 or view.strides[axis] == view.strides[axis + 1] * inner


def _merged(view: View, axis: int) -> View:
    outer, inner = view.shape[axis : axis + 2]
    stride = view.strides[axis if inner == 1 else axis + 1]
    shape, strides = view.shape, view.strides
    return view.laid_out(
        (*shape[:axis], outer * inner, *shape[axis + 2 :]), (*strides[:axis], stride, *strides[axis + 2 :])
    )
