"""The members of a grouped product, sorted into kinds by array arithmetic.

Members of one kind are equally valid and take the same kernels. So one example of each is validated, and sizes and
strides stay in arrays. A member is built only for a back end that asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import DTypeError, GemmError
from gemmery.lazy import keep
from gemmery.problem.job import Member
from gemmery.problem.limits import MAX_INT8_K
from gemmery.problem.problem import SCALE_BLOCK, Problem
from gemmery.problem.signature import Places, Signature, places_of
from gemmery.problem.view import WIDEST_ACCESS, View

Integers = NDArray[np.int64]
MAX_KINDS = 16384
_examples: dict[tuple[Any, ...], Member] = {}


class Columns(NamedTuple):
    """Some members, as one problem whose sizes and strides are arrays."""

    problem: Problem
    indices: Integers
    group_size: int


class Group(Sequence[Member]):
    def __init__(
        self,
        signature: Signature,
        layouts: Sequence[Any],
        count: int,
        in_bytes: bool,
        first: Member,
        build: Callable[[int], Member],
    ) -> None:
        """`layouts` have a dtype, a shape, strides and a misalignment. `build` validates the member of an index."""
        self._count, self._build, self._members = count, build, {0: first}
        places = places_of(signature)
        columns = [layouts[start : start + count] for start in range(0, len(layouts), count)]
        shapes, strides = (
            np.stack([_last_two([getattr(each, name) for each in column], filler) for column in columns])
            for name, filler in (("shape", 1), ("strides", 0))
        )
        (self.m, self.k), self.n = shapes[0].T, shapes[places.operands[1], :, 1]
        if missing := len(first.views) - len(columns):  # The outputs that are yet to be allocated.
            shapes = np.concatenate([shapes, [np.stack([self.m, self.n], axis=1)] * missing])
            strides = np.concatenate([strides, [np.stack([self.n, np.ones_like(self.n)], axis=1)] * missing])
        units = [view.dtype.size if in_bytes and view.buffer < len(columns) else 1 for view in first.views]
        meaningful = (shapes > 1) & shapes.all(axis=-1, keepdims=True)
        self._strides, remainders = np.divmod(strides * meaningful, np.reshape(units, (-1, 1, 1)))

        ranks = np.array([len(each.shape) for each in layouts]).reshape(-1, count)
        misalignments = np.array([each.misalignment for each in layouts]).reshape(-1, count)
        other_types = np.array([[each.dtype != column[0].dtype for each in column] for column in columns])
        is_odd = (ranks > 2).any(axis=0) | other_types.any(axis=0) | remainders.any(axis=(0, 2))
        is_odd |= (shapes > MAX_INT8_K).any(axis=(0, 2))  # The lowest of the limits.
        is_odd |= _may_overlap_themselves(shapes[places.inputs :], self._strides[places.inputs :])
        facts = [*ranks, *misalignments, *self._facts(places, shapes), (self.m == self.n) & signature.symmetric]
        if first.dtypes[0] is not first.dtypes[places.operands[1]]:  # Where to convert an operand depends on M.
            facts.append(np.frexp(self.m)[1])
        table = np.stack([*facts, is_odd * np.arange(1, count + 1)], axis=1, dtype=np.int32)
        keys, firsts, self.kinds = np.unique(table.view(f"V{table[0].nbytes}").ravel(), True, True)

        self.examples: list[Member] = [first] * len(keys)
        """One of each kind, which may come from an earlier group. `kinds` has each member's place here."""
        shared, order = (signature, *first.dtypes), firsts.argsort()
        for kind, index, key in zip(order.tolist(), firsts[order].tolist(), keys[order].tolist(), strict=True):
            known = {} if is_odd[index] else _examples
            self.examples[kind] = known.get((shared, key)) or keep(known, (shared, key), self[index], MAX_KINDS)

    def _facts(self, places: Places, shapes: Integers) -> list[Any]:
        """All that validation and the choice of kernels can tell about the arrays' sizes and strides."""
        fitting = np.stack([np.stack([self.m, self.n], axis=1)] * len(shapes))
        for operand, scale in zip(places.operands, places.scales, strict=True):
            sides = (self.k, self.n) if operand else (self.m, self.k)
            fitting[[operand] if scale is None else [operand, scale]] = np.stack(sides, axis=1)
        is_scale = np.isin(np.arange(len(shapes)), [each for each in places.scales if each]).reshape(-1, 1, 1)
        strides, steps = self._strides, np.abs(self._strides)
        by_axis = (
            np.minimum(shapes, 2) + 4 * (shapes == fitting) + 8 * (is_scale & (shapes == -(-fitting // SCALE_BLOCK))),
            np.clip(strides, -2, 2),
            np.gcd(np.where(steps == 1, shapes, steps), WIDEST_ACCESS),
        )
        orders = np.sign(steps[..., 0] - steps[..., 1])
        return [*(row for each in by_axis for axis in (0, 1) for row in each[..., axis]), *orders]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < self._count:
            raise IndexError(index)
        if index not in self._members:
            self._members[index] = checked_member(self._build, index, self[0])
        return self._members[index]

    def columns(self, indices: Integers, seen: dict[int, Problem], swapped: bool) -> Columns:
        """`seen` has the example of each of their kinds as its kernel sees it, with A and B `swapped` or not."""
        is_transposed = np.zeros((len(self.examples), len(self._strides)), bool)
        for kind, problem in seen.items():
            given = self.examples[kind].views
            for view in problem.views():
                is_transposed[kind, view.buffer] = view.strides[-2:] != (0, 0, *given[view.buffer].strides)[-2:]
        strides = self._strides[:, indices]
        strides = np.where(is_transposed[self.kinds[indices]].T[..., None], strides[..., ::-1], strides)

        def spread(view: View) -> View:
            return view._replace(shape=(), strides=(0, *strides[view.buffer].T))

        problem = next(iter(seen.values())).map_views(spread)
        m, n = (self.n, self.m) if swapped else (self.m, self.n)
        shapes: list[Any] = [(1, rows[indices], self.k[indices]) for rows in (m, n)]
        a, *bs = (
            each._replace(view=each.view._replace(shape=shapes[i > 0])) for i, each in enumerate(problem.operands)
        )
        return Columns(problem.with_arrays(a, bs, problem.outs, problem.args), indices, self._count)


def checked_member(build: Callable[[int], Member], index: int, first: Member | None) -> Member:
    try:
        member = build(index)
        if first and member.dtypes != first.dtypes:
            raise DTypeError(
                f"its arrays are {member.dtypes}, but those of problem 0 are {first.dtypes}: a group shares its types"
            )
    except GemmError as error:
        raise type(error)(f"problem {index}: {error}") from None
    return member


def _last_two(rows: list[Any], filler: int) -> Integers:
    padded = rows if set(map(len, rows)) == {2} else [(filler, filler, *row)[-2:] for row in rows]
    return np.fromiter(chain.from_iterable(padded), np.int64).reshape(-1, 2)


def _may_overlap_themselves(shapes: Integers, strides: Integers) -> Any:
    steps = np.where(shapes > 1, np.abs(strides), 1)
    spans, is_flat = steps * shapes, (shapes == 1).any(axis=-1)
    is_nested = is_flat | (spans[..., 0] <= steps[..., 1]) | (spans[..., 1] <= steps[..., 0])
    return (shapes.all(axis=-1) & ~(is_nested & steps.all(axis=-1))).any(axis=0)
