"""The backward pass of every product, as more products, for any library that can differentiate.

A forward pass that will be differentiated returns what its epilogue's derivative needs, as extra
outputs. The backward pass runs that derivative as the epilogue of a product with K = 0, unless
it only passes a gradient on. Arrays are handled in columns: one of each member of a group, or just one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gemmery.call import Call, bind, bind_group
from gemmery.epilogue.derivative import Rule, as_function, pullback, replay, traced_rules, values_of
from gemmery.epilogue.program import INPUT, OPS, Program
from gemmery.epilogue_gradient import Differentiated, backward_program, forward_program, saved_count, with_least_saved
from gemmery.errors import ConfigError
from gemmery.frameworks import is_column_major
from gemmery.operands import Mapped
from gemmery.ops import BUILT_IN
from gemmery.problem import dtypes
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.form import ALPHA, BETA, Form
from gemmery.problem.limits import MAX_ARRAYS

Column = list[Any]
_DIFFERENTIABLE = (dtypes.F64, dtypes.F32, *dtypes.HALVES)


class Library(Protocol):
    """Beyond this, arrays need only shape, dtype, slicing, reshape and *."""

    def run(self, call: Call) -> list[Any]: ...

    def transposed(self, array: Any) -> Any:
        """With no copy. The result need only serve as an operand."""

    def cast(self, array: Any, dtype: Any) -> Any: ...

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        """Undoes broadcasting, with a fixed order of additions."""

    def ones(self, like: Any, shape: Sequence[int]) -> Any: ...

    def zeros_like(self, array: Any) -> Any: ...

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any: ...


class Tape(NamedTuple):
    """What the two passes must agree on, beside the call's Form. It holds no array and no number."""

    rules: tuple[Rule, ...]
    needed: tuple[bool, ...]
    """For each of the call's inputs, whether it needs a gradient."""


def rules_of(call: Call, conventions: Mapping[str, Callable[..., Any]]) -> tuple[tuple[Rule, ...], list[float]]:
    """Traces the derivatives of users' ops, and those that a library defines in its own way.

    Also gives the call's numbers, followed by theirs.
    """
    programs = [call.form.epilogue, *[operand.function for operand in call.form.operands]]
    ops = [op for program in programs if program is not None for op, _ in program.steps if op in OPS]
    derivatives = {op: conventions.get(op) if op in BUILT_IN else OPS[op].derivative for op in ops}
    numbers = list(call.numbers)
    return traced_rules({op: each for op, each in derivatives.items() if each is not None}, numbers), numbers


def _first_arg(form: Form) -> int:
    return len(form.operands) + (form.product == "ragged_matmul")


def _differentiated(call: Call, tape: Tape) -> Differentiated:
    """Raises, in the forward pass, for what the backward pass could not do."""
    form, products = call.form, len(call.form.operands) - 1
    if form.product == "quantize" or any(operand.is_scaled for operand in form.operands):
        raise ConfigError("quantised operands have no gradient: detach them, or stop gradients around the call")
    a, b = (call.inputs[index * call.members].dtype for index in (0, 1))
    types = [dtype_of(given, "a type") for given in (a, b, *(a if each is None else each for each in form.out_dtypes))]
    for dtype in types:
        if dtype not in _DIFFERENTIABLE:
            raise ConfigError(
                f"a product with {dtype} operands or outputs has no gradient: stop gradients around the call"
            )
    arrays = products + form.args + len(form.out_dtypes)  # The backward pass takes them all as args.
    if arrays > MAX_ARRAYS:
        raise ConfigError(f"with a gradient, the Bs, args and outputs may total {MAX_ARRAYS} arrays, not {arrays}")
    for operand in form.operands:
        if operand.function:
            forward_program(Differentiated(operand.function, 1, (True,), tape.rules, len(call.numbers)))
    of_args = map(any, _columns(tape.needed, call.members)[_first_arg(form) :][: form.args])
    identity = Program(tuple((INPUT, (index,)) for index in range(products)), tuple(range(products)))
    found = Differentiated(
        form.epilogue or identity, products, (*[True] * products, *of_args), tape.rules, len(call.numbers)
    )
    # The gradient of a wider result may be far outside the range of f16, and so may the partials that it meets.
    if (types[0] is dtypes.BF16 or set(types) == {dtypes.F16}) and arrays + products <= MAX_ARRAYS:
        return with_least_saved(found, types[0] is dtypes.F16)
    return found


def saving(call: Call, tape: Tape) -> Call:
    """The forward pass, with what the backward pass needs as further outputs."""
    epilogue, form = _differentiated(call, tape), call.form
    if not saved_count(epilogue):
        return call._replace(numbers=call.numbers[: form.numbers])
    (program, constants), operand = forward_program(epilogue), dtype_of(call.inputs[0].dtype, "a")
    saved = (operand if epilogue.saves_partials else dtypes.sum_type(operand)).name
    numbers, out_dtypes = [*call.numbers, *constants], form.out_dtypes + (saved,) * saved_count(epilogue)
    return call._replace(
        form=form._replace(epilogue=program, numbers=len(numbers), out_dtypes=out_dtypes), numbers=numbers
    )


def backward(library: Library, call: Call, tape: Tape, saved: Sequence[Any], of_results: Sequence[Any]) -> list[Any]:
    """The gradient of each input that needs one. In `of_results`, None stands for a result that was not used."""
    epilogue, count = _differentiated(call, tape), call.members
    alike = defaultdict(list)
    for member in range(count):
        alike[tuple(each is not None for each in of_results[member::count])].append(member)
    needs = list(map(any, _columns(tape.needed, count)))
    found: dict[int, Any] = {}
    for members in alike.values():
        inputs, own_saved, given = (
            [[column[member] for member in members] for column in _columns(arrays, count)]
            for arrays in (call.inputs, saved, of_results)
        )
        for index, column in _Backward(library, call, epilogue, inputs).gradients(own_saved, given, needs).items():
            found.update(zip((index * count + member for member in members), column, strict=True))
    return [
        None if not needed else found[index] if index in found else library.zeros_like(call.inputs[index])
        for index, needed in enumerate(tape.needed)
    ]


def _columns(arrays: Sequence[Any], members: int) -> list[Column]:
    return [list(arrays[start : start + members]) for start in range(0, len(arrays), members)]


class _Gradient(NamedTuple):
    step: int
    dtype: Any


class _Backward:
    """For members whose results were used alike."""

    def __init__(self, library: Library, call: Call, epilogue: Differentiated, columns: list[Column]) -> None:
        self.library, self.form, self.numbers, self.epilogue = library, call.form, call.numbers, epilogue
        self.columns, self.members = columns, len(columns[0])
        self.products = len(self.form.operands) - 1
        self.a, self.bs = self.columns[0], self.columns[1 : 1 + self.products]
        self.dtype, self.ends = self.a[0].dtype, None
        self.first_arg = _first_arg(self.form)
        if self.form.product == "ragged_matmul":
            self.ends = self.columns[1 + self.products][0]
        elif self.form.partitions:
            (count, multiple), k = self.form.partitions, self.a[0].shape[-1]
            self.ends = library.partition_ends(self.a[0], count, k // count // multiple * multiple, k)
        self.ragged_rows = self.ends is not None and len(self.bs[0][0].shape) == 3

    def gradients(self, saved: list[Column], of_results: list[Column], needs: list[bool]) -> dict[int, Column]:
        """By the index of the input's column. Those that no gradient reaches are left out."""
        of_sums, found = self._through_epilogue(saved, of_results, needs)
        found = {index: list(map(self._unbroadcast, column, self.columns[index])) for index, column in found.items()}
        of_sums = {p: [self.library.cast(each, self.dtype) for each in column] for p, column in of_sums.items()}
        if needs[0] and of_sums:
            found[0] = self._of_a(of_sums)
        return found | {1 + p: self._of_b(p, column) for p, column in of_sums.items() if needs[1 + p]}

    def _multiply(
        self, a: Column, b: Column, ragged: bool, c: Column | None = None, args: Sequence[Any] = (), **keywords: Any
    ) -> list[Column]:
        if self.form.product == "grouped_matmul":
            return _columns(self.library.run(bind_group(a, b, {"c": c, "args": args, **keywords})), self.members)
        args = [arg[0] if isinstance(arg, list) else arg for arg in args]
        product = "ragged_matmul" if ragged else "matmul"
        return _columns(self.library.run(bind(product, a[0], b[0], self.ends, c=c and c[0], args=args, **keywords)), 1)

    def _through_epilogue(
        self, saved: list[Column], of_results: list[Column], needs: list[bool]
    ) -> tuple[dict[int, Column], dict[int, Column]]:
        """The gradients of the accumulators, and those of the args and of c by column, all in the results' shape."""
        used = tuple(column[0] is not None for column in of_results)
        (program, constants), reached = backward_program(self.epilogue, used)
        args = self.columns[self.first_arg : self.first_arg + self.form.args]
        inputs = [*[[None]] * self.products, *args, *of_results, *saved]
        steps = dict(zip(reached, program.results, strict=True))
        wanted = [_Gradient(steps[p], self.dtype) for p in reached if p < self.products]
        places = [self.first_arg + index - self.products for index in reached if index >= self.products]
        wanted += [_Gradient(steps[index], inputs[index][0].dtype) for index in reached if index >= self.products]
        if self.form.has_c and needs[-1] and not self.form.zero_beta and 0 in steps:
            places.append(len(needs) - 1)
            wanted.append(_Gradient(steps[0], self.columns[-1][0].dtype))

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
        if self.form.has_c and len(needs) - 1 in of_others:
            of_others[len(needs) - 1] = [each * self.numbers[BETA] for each in columns[-1]]
        return dict(zip(accumulators, columns, strict=False)), of_others

    def _elementwise(
        self, program: Program, numbers: list[float], inputs: list[Column], shape: Any, results: list[_Gradient]
    ) -> list[Column]:
        """Runs a program as the epilogue of a product with K = 0."""
        read = sorted(program.inputs)

        def epilogue(zero: Any, *values: Any) -> tuple[Any, ...]:
            steps = replay(program, zero.recording, dict(zip(read, values, strict=True)), values_of(numbers))
            return tuple(steps[result] for result in program.results)

        empty_a = [a[..., :0] for a in self.a]
        empty_b = [b[..., :0, :] if len(b.shape) > 1 else b[:0] for b in self.bs[0]]
        if self.ends is not None and not self.ragged_rows:
            empty_a = [self.library.ones(self.a[0], (*shape[:2], 0))]
        args, types = [inputs[index] for index in read], tuple(each.dtype for each in results)
        return self._multiply(empty_a, empty_b, self.ragged_rows, args=args, epilogue=epilogue, out_dtype=types)

    def _unbroadcast(self, gradient: Any, argument: Any) -> Any:
        if self.ragged_rows and len(argument.shape) == 3 and argument.shape[0] != 1:
            if argument.shape[1] != 1:
                raise ConfigError(
                    f"an argument with rows for each group, of shape {tuple(argument.shape)}, has no gradient"
                )
            ((gradient,),) = self._multiply([self.library.ones(gradient, (1, gradient.shape[0]))], [gradient], True)
        return self.library.cast(self.library.sum_to(gradient, argument.shape), argument.dtype)

    def _operand(self, index: int, arrays: Column, transposed: bool) -> Column:
        arrays = list(map(self.library.transposed, arrays)) if transposed else arrays
        program = self.form.operands[index].function
        function = program and as_function(program, self.numbers)
        return [Mapped(array, function) for array in arrays] if function else arrays

    def _of_operand(self, index: int, terms: Sequence[tuple[Column, Column]], operand: Column, turn: bool) -> Column:
        """The sum of some products, taken back through the operand's function and its broadcasting.

        With `turn`, the products give its transpose.
        """
        total: Column | None = None
        keywords: dict[str, Any] = {"alpha": self.numbers[ALPHA], "precision": self.form.precision}
        for position, (left, right) in enumerate(terms, 1):
            is_last = position == len(terms)
            keywords["out_dtype"] = self.dtype if is_last else dtypes.sum_type(dtype_of(self.dtype, "a")).name
            if is_last and (program := self.form.operands[index].function):
                keywords["epilogue"] = _through(program, self.numbers, self.epilogue.rules)
                keywords["args"] = [list(map(self.library.transposed, operand)) if turn else operand]
            (total,) = self._multiply(left, right, self.ends is not None, total, **keywords)
        assert total
        return [
            self.library.sum_to(each.mT if turn else each, matrix.shape).reshape(given.shape)
            for each, matrix, given in zip(total, operand, self.columns[index], strict=True)
        ]

    def _matrices(self, of_sums: Column, b: Column) -> tuple[Column, Column, Column]:
        """A, B and the sums' gradient, with vectors as matrices."""
        shape = tuple(of_sums[0].shape)
        if len(b[0].shape) == 1:
            b, shape = [b[0][:, None]], (*shape, 1)
        if len(self.a[0].shape) == 1:
            return [self.a[0][None]], b, [of_sums[0].reshape((*shape[:-1], 1, shape[-1]))]
        return self.a, b, of_sums if self.members > 1 else [of_sums[0].reshape(shape)]

    def _of_a(self, of_sums: dict[int, Column]) -> Column:
        by_k, terms = self.ends is not None and not self.ragged_rows, []
        for p, of_sum in of_sums.items():
            a, b, gradient = self._matrices(of_sum, self.bs[p])
            if by_k:  # Each slice of K is a group of rows of the transpose.
                terms.append((self._operand(1 + p, b, False), list(map(self.library.transposed, gradient))))
            else:
                terms.append((gradient, self._operand(1 + p, b, True)))
        return self._of_operand(0, terms, a, by_k)

    def _of_b(self, p: int, of_sum: Column) -> Column:
        a, b, gradient = self._matrices(of_sum, self.bs[p])
        if self.ends is None and len(b[0].shape) == 2 and len(a[0].shape) > 2:  # One tall product sums over the batch.
            rows = math.prod(a[0].shape[:-1])
            a, gradient = ([column[0].reshape((rows, column[0].shape[-1]))] for column in (a, gradient))
        # A gradient in its weight's own layout saves the optimiser a copy.
        turn = is_column_major(b[0]) and (self.ends is None or self.ragged_rows)
        if turn:
            term = list(map(self.library.transposed, gradient)), self._operand(0, a, False)
        else:
            term = self._operand(0, a, True), gradient
        return self._of_operand(1 + p, [term], b, turn)


def _through(program: Program, numbers: Sequence[float], rules: Sequence[Rule]) -> Callable[[Any, Any], Any]:
    def epilogue(gradient: Any, x: Any) -> Any:
        (found,) = pullback(program, values_of(numbers), [x], [gradient], rules)
        return 0 if found is None else found

    return epilogue
