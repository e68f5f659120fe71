"""The backward pass of a product with no gathers and whole results, for members whose results were used alike.

It runs the epilogue's derivative as the epilogue of a product with K = 0, unless that only passes a gradient on.
Arrays are handled in columns: one of each member of a group, or just one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from gemmery import ops
from gemmery.errors import ConfigError
from gemmery.expr.complex_parts import complex_steps
from gemmery.expr.derivative import Rule, as_function, pullback, replay, values_of
from gemmery.expr.program import INPUT, Program
from gemmery.interop import frozen, is_column_major
from gemmery.interop.epilogue_gradient import Differentiated, backward_program
from gemmery.problem import dtypes
from gemmery.problem.complex_values import complex_results, linear_type
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.operands import Mapped
from gemmery.problem.problem import EMULATED
from gemmery.problem.products.registry import product_of
from gemmery.problem.signature import ALPHA, BETA, GROUPED, MATMUL, Places
from gemmery.runtime.binding import bind
from gemmery.runtime.call import Call, Options, input_types
from gemmery.runtime.group_binding import bind_grouped

Column = list[Any]


class Library(Protocol):
    """Beyond this, arrays need only shape, dtype, mT, real, slicing, reshape and *."""

    @property
    def run(self) -> Callable[[Call], list[Any]]: ...

    def cast(self, array: Any, dtype: Any) -> Any:
        """To one of its own types, or to a name."""

    def in_convention(self, gradient: Any) -> Any:
        """Turns its complex gradients into those of expr/derivative.py, and back."""

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        """Undoes broadcasting, with a fixed order of additions."""

    def ones(self, like: Any, shape: Sequence[int]) -> Any: ...

    def zeros_like(self, array: Any) -> Any: ...

    def take_rows(self, matrix: Any, index: Any) -> Any:
        """As gm.Gathered."""

    def add_rows(self, rows: Any, index: Any, count: int) -> Any:
        """Its transpose, for a matrix of `count` rows, with a fixed order of additions."""

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any: ...


def columns_of(arrays: Sequence[Any], members: int) -> list[Column]:
    return [list(arrays[start : start + members]) for start in range(0, len(arrays), members)]


def _transposed(column: Column) -> Column:
    return [array.mT for array in column]


def _is_complex(array: Any) -> bool:
    return dtype_of(array.dtype, "an array").part is not None


def _real(array: Any) -> Any:
    return array.real if array is not None and _is_complex(array) else array


class _Gradient(NamedTuple):
    step: int
    dtype: Any


class Backward:
    epilogue: Differentiated

    def __init__(self, library: Library, call: Call, columns: list[Column]) -> None:
        self.library, self.signature, self.numbers = library, call.signature, call.numbers
        self.columns, self.members = columns, len(columns[0])
        self.products = len(self.signature.operands) - 1
        self.a, self.bs = self.columns[0], self.columns[1 : 1 + self.products]
        self.is_frozen = frozen.has_frozen_bs(call)
        if self.is_frozen:
            self.bs = [frozen.weights_of(call, columns, 1 + p) for p in range(self.products)]
        types = input_types(call)
        self.linear, self.complex_results = linear_type(self.signature, types), complex_results(self.signature, types)
        self.dtype, self.ends = self.a[0].dtype if self.linear is types[0] else self.linear.name, None
        self.places, self.product = Places.of(self.signature), product_of(self.signature, self.bs[0][0].shape)
        self.ragged_rows = self.product.cuts_rows
        if self.places.ends is not None:
            self.ends = self.columns[self.places.ends][0]
        elif self.signature.partitions:
            count, k = self.signature.partitions[0], self.a[0].shape[-1]
            self.ends = library.partition_ends(self.a[0], count, self.product.k_grain(k), k)

    def gradients(
        self, epilogue: Differentiated, saved: list[Column], of_results: list[Column], needs: list[bool]
    ) -> dict[int, Column]:
        """By the index of the input's column. Those that no gradient reaches are left out."""
        self.epilogue = epilogue
        pairs = zip(of_results, self.complex_results, strict=True)
        of_results = [column if is_complex else list(map(_real, column)) for column, is_complex in pairs]
        of_products, found = self._through_epilogue(saved, of_results, needs)
        found = {index: list(map(self._unbroadcast, column, self.columns[index])) for index, column in found.items()}
        of_products = {p: [self.library.cast(each, self.dtype) for each in column] for p, column in of_products.items()}
        if needs[0] and of_products:
            found[0] = self._of_a(of_products)
        return found | {1 + p: self._of_b(p, column) for p, column in of_products.items() if needs[1 + p]}

    def _multiply(
        self, a: Column, b: Column, ragged: bool, c: Column | None = None, args: Sequence[Any] = (), **keywords: Any
    ) -> list[Column]:
        if self.signature.product == GROUPED:
            return columns_of(
                self.library.run(bind_grouped(a, b, options=Options(c, args=args, **keywords))), self.members
            )
        options = Options(c and c[0], args=[arg[0] if isinstance(arg, list) else arg for arg in args], **keywords)
        product = self.product.differentiated_by if ragged else MATMUL
        return columns_of(self.library.run(bind(product, a[0], b[0], options, self.ends)), 1)

    def _through_epilogue(
        self, saved: list[Column], of_results: list[Column], needs: list[bool]
    ) -> tuple[dict[int, Column], dict[int, Column]]:
        """The gradients of the accumulators, and those of the args and of c by column, all in the results' shape."""
        used = tuple(column[0] is not None for column in of_results)
        (program, constants), reached = backward_program(self.epilogue, used)
        args = [self.columns[place] for place in self.places.args]
        inputs = [*[[None]] * self.products, *args, *of_results, *saved]
        steps = dict(zip(reached, program.results, strict=True))
        wanted = [_Gradient(steps[p], self.dtype) for p in reached if p < self.products]
        places = [self.places.args[index - self.products] for index in reached if index >= self.products]
        wanted += [_Gradient(steps[index], inputs[index][0].dtype) for index in reached if index >= self.products]
        if self.signature.has_c and needs[-1] and not self.signature.zero_beta and 0 in steps:
            places.append(len(needs) - 1)
            wanted.append(_Gradient(steps[0], self.dtype if self.linear.part else self.columns[-1][0].dtype))

        # The rows past the last end must not reach the gradient of c or of an argument, and only a kernel knows them.
        may_pass = not (self.ragged_rows and places)
        found = {
            each: inputs[program.steps[each.step][1][0]]
            for each in wanted
            if may_pass and program.steps[each.step][0] == INPUT
        }
        if computed := [each for each in dict.fromkeys(wanted) if each not in found]:
            results = Program(program.steps, tuple(each.step for each in computed)).pruned()
            shape = of_results[used.index(True)][0].shape
            columns = self._elementwise(results, [*self.numbers, *constants], inputs, shape, computed)
            found |= dict(zip(computed, columns, strict=True))
        columns, accumulators = [found[each] for each in wanted], [p for p in reached if p < self.products]
        of_others = dict(zip(places, columns[len(accumulators) :], strict=True))
        if self.signature.has_c and len(needs) - 1 in of_others:
            of_others[len(needs) - 1] = [each * self.signature.factor(BETA, self.numbers) for each in columns[-1]]
        return dict(zip(accumulators, columns, strict=False)), of_others

    def _elementwise(
        self, program: Program, numbers: list[float], inputs: list[Column], shape: Any, results: list[_Gradient]
    ) -> list[Column]:
        read = sorted(program.inputs)

        def epilogue(zero: Any, *values: Any) -> tuple[Any, ...]:
            steps = replay(program, zero.recording, dict(zip(read, values, strict=True)), values_of(numbers))
            return tuple(steps[result] for result in program.results)

        return self.over_results(
            epilogue, [inputs[index] for index in read], shape, tuple(each.dtype for each in results)
        )

    def over_results(
        self, epilogue: Callable[..., Any], args: Sequence[Column], shape: Any, types: tuple[Any, ...]
    ) -> list[Column]:
        """Runs a product with K = 0, whose whole results have this shape."""
        empty_a = [a[..., :0] for a in self.a]
        if self.is_frozen:
            shapes = [(*b.shape[:-2], 0, b.shape[-1]) if len(b.shape) > 1 else (0,) for b in self.bs[0]]
            empty_b = [self.library.ones(self.a[0], each) for each in shapes]
        else:
            empty_b = [b[..., :0, :] if len(b.shape) > 1 else b[:0] for b in self.bs[0]]
        if self.product.cuts_k:
            empty_a = [self.library.ones(self.a[0], (*shape[:2], 0))]
        return self._multiply(empty_a, empty_b, self.ragged_rows, args=args, epilogue=epilogue, out_dtype=types)

    def _unbroadcast(self, gradient: Any, argument: Any) -> Any:
        if self.ragged_rows and len(argument.shape) == 3 and argument.shape[0] != 1:
            if argument.shape[1] != 1:
                raise ConfigError(
                    f"an argument with rows for each group, of shape {tuple(argument.shape)}, has no gradient"
                )
            ((gradient,),) = self._multiply([self.library.ones(gradient, (1, gradient.shape[0]))], [gradient], True)
        total = self.library.sum_to(gradient, argument.shape)
        return self.library.cast(total if _is_complex(argument) else _real(total), argument.dtype)

    def _operand(self, index: int, arrays: Column, transposed: bool) -> Column:
        arrays = _transposed(arrays) if transposed else arrays
        program = self.signature.operands[index].function
        function = program and as_function(program, self.numbers)
        return [Mapped(array, function) for array in arrays] if function else arrays

    def _of_operand(
        self, index: int, terms: Sequence[tuple[Column, Column]], operand: Column, transposes: bool
    ) -> Column:
        """The sum of some products, taken back through the operand's function and its broadcasting.

        With `transposes`, the products give its transpose.
        """
        total: Column | None = None
        program, is_complex = self.signature.operands[index].function, _is_complex(operand[0])
        alpha, precision = self.signature.factor(ALPHA, self.numbers), self.signature.precision
        # A complex result of real operands has complex gradients, which the precisions of real types do not take.
        keywords: dict[str, Any] = {
            "alpha": alpha,
            "precision": None if self.linear.part and precision != EMULATED else precision,
        }
        takes_real = bool(self.linear.part) and not is_complex
        for position, (left, right) in enumerate(terms, 1):
            is_last = position == len(terms)
            keywords["out_dtype"] = operand[0].dtype if is_last else dtypes.accumulator_type(self.linear).name
            if is_last and program:
                keywords["epilogue"] = _through(program, self.numbers, self.epilogue.rules, is_complex, takes_real)
                keywords["args"] = [_transposed(operand) if transposes else operand]
            elif is_last and takes_real:
                keywords["epilogue"] = ops.real
            (total,) = self._multiply(left, right, self.ends is not None, total, **keywords)
        assert total
        return [
            self.library.sum_to(each.mT if transposes else each, matrix.shape).reshape(given.shape)
            for each, matrix, given in zip(total, operand, self.columns[index], strict=True)
        ]

    def _matrices(self, of_products: Column, b: Column) -> tuple[Column, Column, Column]:
        """A, B and the accumulators' gradient, with vectors as matrices."""
        shape = tuple(of_products[0].shape)
        if len(b[0].shape) == 1:
            b, shape = [b[0][:, None]], (*shape, 1)
        if len(self.a[0].shape) == 1:
            return [self.a[0][None]], b, [of_products[0].reshape((*shape[:-1], 1, shape[-1]))]
        return self.a, b, of_products if self.members > 1 else [of_products[0].reshape(shape)]

    def _for_a(self, of_product: Column, b: Column) -> tuple[Column, Column]:
        """A quantised B may have to hand its scales to the gradient."""
        if not self.is_frozen:
            return of_product, b
        b, factors = frozen.for_gradient(b, dtype_of(self.dtype, "a"), self.product.cuts_k)
        if factors:
            args = of_product, [each[..., 0, :] for each in factors] if len(self.a[0].shape) == 1 else factors
            (of_product,) = self.over_results(lambda _, g, s: g * s, args, of_product[0].shape, (self.dtype,))
        return of_product, b

    def _of_a(self, of_products: dict[int, Column]) -> Column:
        by_k, terms = self.product.cuts_k, []
        for p, of_product in of_products.items():
            a, b, gradient = self._matrices(*self._for_a(of_product, self.bs[p]))
            if by_k:  # Each slice of K is a group of rows of the transpose.
                terms.append((self._operand(1 + p, b, False), _transposed(gradient)))
            else:
                terms.append((gradient, self._operand(1 + p, b, True)))
        return self._of_operand(0, terms, a, by_k)

    def _of_b(self, p: int, of_product: Column) -> Column:
        a, b, gradient = self._matrices(of_product, self.bs[p])
        if self.ends is None and len(b[0].shape) == 2 and len(a[0].shape) > 2:  # One tall product sums over the batch.
            rows = math.prod(a[0].shape[:-1])
            a, gradient = ([column[0].reshape((rows, column[0].shape[-1]))] for column in (a, gradient))
        # A gradient in its weight's own layout saves the optimiser a copy.
        transposes = is_column_major(b[0]) and not self.product.cuts_k
        if transposes:
            term = _transposed(gradient), self._operand(0, a, False)
        else:
            term = self._operand(0, a, True), gradient
        return self._of_operand(1 + p, [term], b, transposes)


def _through(
    program: Program, numbers: Sequence[float], rules: Sequence[Rule], is_complex: bool, takes_real: bool
) -> Callable[[Any, Any], Any]:
    """For an operand that may be complex, or may be real and have a complex gradient."""
    inputs = (0,) * is_complex
    takes_real = takes_real or (is_complex and not complex_steps(program, inputs)[program.results[0]])

    def epilogue(gradient: Any, x: Any) -> Any:
        (found,) = pullback(
            program, values_of(numbers), [x], [gradient.real if takes_real else gradient], rules, inputs
        )
        return 0 if found is None else found

    return epilogue
