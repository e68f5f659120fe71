"""The backward pass of every product, as more products, for any library that can differentiate.

A forward pass that will be differentiated returns what its epilogue's derivative needs, as extra
outputs. backward.py has the pass itself, and plain_forms.py what gathers and reductions add to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ConfigError
from gemmery.expr.derivative import Rule, traced_rules
from gemmery.expr.program import INPUT, OPS, Program
from gemmery.interop import frozen, plain_forms
from gemmery.interop.backward import Backward, Library, columns_of
from gemmery.interop.epilogue_gradient import (
    Differentiated,
    forward_program,
    saved_count,
    with_least_saved,
)
from gemmery.ops import BUILT_IN
from gemmery.problem import dtypes
from gemmery.problem.complex_values import complex_inputs, linear_type
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.limits import MAX_ARRAYS
from gemmery.problem.signature import QUANTIZE, Places
from gemmery.runtime.call import Call, input_types

_DIFFERENTIABLE = (dtypes.F64, dtypes.F32, *dtypes.HALVES, *dtypes.COMPLEX)


class Tape(NamedTuple):
    """What the two passes must agree on, beside the call's Signature. It holds no array and no number."""

    rules: tuple[Rule, ...]
    needed: tuple[bool, ...]
    """For each of the call's inputs, whether it needs a gradient."""


def rules_of(call: Call, conventions: Mapping[str, Callable[..., Any]]) -> tuple[tuple[Rule, ...], list[float]]:
    """Traces the derivatives of users' ops, and those that a library defines in its own way.

    Also gives the call's numbers, followed by theirs.
    """
    programs = [call.signature.epilogue, *[operand.function for operand in call.signature.operands]]
    ops = [op for program in programs if program is not None for op, _ in program.steps if op in OPS]
    derivatives = {op: conventions.get(op) if op in BUILT_IN else OPS[op].derivative for op in ops}
    numbers = list(call.numbers)
    return traced_rules({op: each for op, each in derivatives.items() if each is not None}, numbers), numbers


def _differentiated(call: Call, tape: Tape) -> Differentiated:
    """Raises, in the forward pass, for what the backward pass could not do."""
    signature, products = call.signature, len(call.signature.operands) - 1
    places, is_frozen = Places.of(signature), frozen.has_frozen_bs(call)

    def needs(place: int | None) -> bool:
        return place is not None and any(tape.needed[place * call.members :][: call.members])

    if is_frozen:
        is_refused = any([needs(place) for place in (*places.operands[1:], *places.scales)])
    else:
        is_refused = signature.product == QUANTIZE or any(operand.is_scaled for operand in signature.operands)
    if is_refused:
        raise ConfigError("quantised operands have no gradient: detach them, or stop gradients around the call")
    if signature.quantizes:
        raise ConfigError("a quantised result has no gradient: detach the inputs, or stop gradients around the call")
    a, b = (call.inputs[index * call.members].dtype for index in (0, 0 if is_frozen else 1))
    types = [
        dtype_of(given, "a type") for given in (a, b, *(a if each is None else each for each in signature.out_dtypes))
    ]
    for dtype in types:
        if dtype not in _DIFFERENTIABLE:
            raise ConfigError(
                f"a product with {dtype} operands or outputs has no gradient: stop gradients around the call"
            )
    arrays = products + signature.args + len(signature.out_dtypes)  # The backward pass takes them all as args.
    if arrays > MAX_ARRAYS:
        raise ConfigError(f"with a gradient, the Bs, args and outputs may total {MAX_ARRAYS} arrays, not {arrays}")
    for operand in signature.operands:
        if operand.function:
            forward_program(Differentiated(operand.function, 1, (True,), tape.rules, len(call.numbers)))
    of_args = [needs(place) for place in places.args]
    identity = Program(tuple((INPUT, (index,)) for index in range(products)), tuple(range(products)))
    inputs, needed = input_types(call), (*[True] * products, *of_args)
    own = complex_inputs(signature, inputs)
    found = Differentiated(signature.epilogue or identity, products, needed, tape.rules, len(call.numbers), False, own)
    if own or signature.has_complex_steps:
        return found
    # The gradient of a wider result may be far outside the range of f16, and so may the partials that it meets.
    if (
        linear_type(signature, inputs) is dtypes.BF16 or set(types) == {dtypes.F16}
    ) and arrays + products <= MAX_ARRAYS:
        return with_least_saved(found, types[0] is dtypes.F16)
    return found


def saving(call: Call, tape: Tape) -> Call:
    """The forward pass, with what the backward pass needs as further outputs."""
    if call.signature.reduces:  # The backward pass computes the matrix again.
        _differentiated(plain_forms.without_reductions(call), tape)
        return call._replace(numbers=call.numbers[: call.signature.numbers])
    epilogue, signature = _differentiated(call, tape), call.signature
    if not saved_count(epilogue) or signature.symmetric:  # A promise is about the results alone: see `backward`.
        return call._replace(numbers=call.numbers[: signature.numbers])
    (program, constants), operand = forward_program(epilogue), linear_type(signature, input_types(call))
    saved = (operand if epilogue.saves_partials else dtypes.accumulator_type(operand)).name
    numbers, out_dtypes = [*call.numbers, *constants], signature.out_dtypes + (saved,) * saved_count(epilogue)
    return call._replace(
        signature=signature._replace(epilogue=program, numbers=len(numbers), out_dtypes=out_dtypes), numbers=numbers
    )


def reads_a(call: Call, tape: Tape) -> bool:
    """Whether a derivative of any order needs more of A than its shape."""
    if call.signature.reduces or call.signature.gathers:
        return True
    of_bs = tape.needed[call.members : len(call.signature.operands) * call.members]
    return bool(any(of_bs) or call.signature.operands[0].function or saved_count(_differentiated(call, tape)))


def backward(
    library: Library, call: Call, tape: Tape, saved: Sequence[Any] | None, of_results: Sequence[Any]
) -> list[Any]:
    """The gradient of each input that needs one. In `of_results`, None stands for a result that was not used.

    Without `saved`, that is computed again from the inputs, so that this pass can be differentiated too.
    """

    def converted(gradients: Sequence[Any]) -> list[Any]:
        return [None if each is None else library.in_convention(each) for each in gradients]

    return converted(_backward(library, call, tape, saved, converted(of_results)))


def _backward(
    library: Library, call: Call, tape: Tape, saved: Sequence[Any] | None, of_results: Sequence[Any]
) -> list[Any]:
    if call.signature.gathers:
        return _with_gathers(library, call, tape, saved, of_results)
    if call.signature.reduces:
        given = plain_forms.before_reductions(library, call, of_results)
        return _backward(library, plain_forms.without_reductions(call), tape, None, given)
    epilogue, count = _differentiated(call, tape), call.members
    if not saved_count(epilogue):
        saved = ()
    elif saved is None or call.signature.symmetric:  # What would be saved need not be symmetric.
        whole = saving(call._replace(signature=call.signature._replace(symmetric=False)), tape)
        saved = library.run(whole)[len(of_results) :]
    alike = defaultdict(list)
    for member in range(count):
        alike[tuple(each is not None for each in of_results[member::count])].append(member)
    needs = list(map(any, columns_of(tape.needed, count)))
    found: dict[int, Any] = {}
    for members in alike.values():
        inputs, own_saved, given = (
            [[column[member] for member in members] for column in columns_of(arrays, count)]
            for arrays in (call.inputs, saved, of_results)
        )
        own = call._replace(signature=call.signature.of_members(members))
        for index, column in Backward(library, own, inputs).gradients(epilogue, own_saved, given, needs).items():
            found.update(zip((index * count + member for member in members), column, strict=True))
    return [
        None if not needed else found[index] if index in found else library.zeros_like(call.inputs[index])
        for index, needed in enumerate(tape.needed)
    ]


def _with_gathers(
    library: Library, call: Call, tape: Tape, saved: Sequence[Any] | None, of_results: Sequence[Any]
) -> list[Any]:
    gathered, inputs = plain_forms.gathered_places(call), list(call.inputs)
    for at, (index, axis) in gathered.items():
        inputs[at] = plain_forms.along(axis, library.take_rows, inputs[at], inputs[index])
    kept = sorted(set(range(len(inputs))) - {index for index, _ in gathered.values()})
    plain = call._replace(signature=plain_forms.without_gathers(call.signature), inputs=[inputs[at] for at in kept])
    own = _backward(library, plain, Tape(tape.rules, tuple(tape.needed[at] for at in kept)), saved, of_results)
    found = dict(zip(kept, own, strict=True))
    for at, (index, axis) in gathered.items():
        if found[at] is not None:
            found[at] = plain_forms.along(axis, library.add_rows, found[at], inputs[index], call.inputs[at].shape[axis])
    return [found.get(at) for at in range(len(inputs))]


def for_every_result(of_floats: Iterable[Any], are_floats: Iterable[bool]) -> list[Any]:
    """Tangents or gradients, with None in the place of each result that is an index and so has none."""
    own = iter(of_floats)
    return [next(own) if is_float else None for is_float in are_floats]
