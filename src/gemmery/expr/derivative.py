"""Differentiates a Program in reverse mode. What comes out is traced, so it too runs inside a kernel."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ConfigError
from gemmery.expr.complex_parts import complex_steps
from gemmery.expr.operators import ABSOLUTE, COMPLEX, CONJUGATE, GATE, IMAGINARY, MULTIPLY, POWER, REAL
from gemmery.expr.program import INPUT, INTEGER, OPS, Program
from gemmery.expr.recording import Recording
from gemmery.expr.trace import trace

Leaf = Callable[[str, int], Any]


class Rule(NamedTuple):
    """An op's derivative, traced when the op was called. It then follows a closure, and is plain data to a compiler."""

    op: str
    operands: tuple[int, ...]
    """Those that have a partial derivative."""
    partials: Program


def traced_rules(derivatives: Mapping[str, Callable[..., Any]], numbers: list[float]) -> tuple[Rule, ...]:
    """From ops' keys and their derivatives. Their numbers are appended to `numbers`."""
    return tuple(_traced_rule(op, derivative, numbers) for op, derivative in derivatives.items())


def _traced_rule(op: str, derivative: Callable[..., Any], numbers: list[float]) -> Rule:
    operands: list[int] = []

    def given_partials(*values: Any) -> tuple[Any, ...]:
        partials = _partials(op, derivative, values)
        operands.extend([index for index, partial in enumerate(partials) if partial is not None])
        return (*[partials[index] for index in operands], values[0])  # A traced function must return something.

    program, _ = trace(given_partials, f"the derivative of op {OPS[op].name!r}", [None] * OPS[op].arity, numbers)
    return Rule(op, tuple(operands), Program(program.steps, program.results[:-1]))


def _partials(op: str, derivative: Callable[..., Any] | None, values: Sequence[Any]) -> tuple[Any, ...]:
    name, arity = OPS[op].name, OPS[op].arity
    if derivative is None:
        raise ConfigError(f"op {name!r} has no derivative: give gm.ops.define a derivative=")
    partials = derivative(*values)
    partials = partials if isinstance(partials, tuple) else (partials,)
    if len(partials) != arity:
        raise ConfigError(f"the derivative of op {name!r} must give {arity} values, not {len(partials)}")
    return partials


def values_of(numbers: Sequence[float]) -> Leaf:
    """Gives a program's numbers to a new recording, as a user's function would."""
    return lambda kind, index: int(numbers[index]) if kind == INTEGER else numbers[index]


def replay(
    program: Program, recording: Recording, inputs: Sequence[Any] | Mapping[int, Any], number: Leaf
) -> list[Any]:
    """The value of every step, in another recording."""
    return program.values(
        lambda what, index: recording.stand_in(
            recording.step_of(inputs[index] if what == INPUT else number(what, index))
        ),
        lambda op, values: recording.call(op, *values),
    )


def as_function(program: Program, numbers: Sequence[float]) -> Callable[..., Any]:
    """A function that can be traced again. It gives a tuple if the program has several results."""

    def function(*inputs: Any) -> Any:
        values = replay(program, inputs[0].recording, inputs, values_of(numbers))
        results = tuple(values[result] for result in program.results)
        return results if len(results) > 1 else results[0]

    return function


def times(recording: Recording, gradient: Any, partial: Any, selects: bool) -> Any:
    """The int 1 stands for itself, and costs no step."""
    if type(partial) is int and partial == 1:
        return gradient
    if type(gradient) is int and gradient == 1:
        return partial
    return recording.call(GATE if selects else MULTIPLY, gradient, partial)


_NOT_ANALYTIC: dict[str, Callable[..., tuple[Any, ...]]] = {
    CONJUGATE: lambda g, z: (g.conj(),),
    REAL: lambda g, z: (g,),
    IMAGINARY: lambda g, z: (g.recording.call(COMPLEX, 0, -g),),
    ABSOLUTE: lambda g, z: (z.conj() / (abs(z) + (z == 0)) * g,),
    COMPLEX: lambda g, x, y: (g.real, -g.imag),
}
"""From the gradient of the result and the operands to the operands' gradients."""


def pullback(
    program: Program,
    number: Leaf,
    inputs: Sequence[Any],
    gradients: Sequence[Any],
    rules: Iterable[Rule] = (),
    complex_inputs: Container[int] = (),
) -> list[Any]:
    """From the gradient of each result to that of each input. None stands for none, which NaN cannot taint.

    A gradient g stands for the change real(g·dz), as in JAX. That of a real value is real.
    """
    recording, by_op = inputs[0].recording, {rule.op: rule for rule in rules}
    values = replay(program, recording, inputs, number)
    found: list[Any] = [None] * len(program.steps)
    is_complex = complex_steps(program, complex_inputs)

    def add(step: int, term: Any) -> None:
        found[step] = term if found[step] is None else found[step] + term

    for result, gradient in zip(program.results, gradients, strict=True):
        if gradient is not None:
            add(result, gradient)
    for step, (what, operands) in reversed(list(enumerate(program.steps))):
        if found[step] is None or what not in OPS:
            continue
        arguments = [values[operand] for operand in operands]
        if what in _NOT_ANALYTIC and (what == COMPLEX or is_complex[operands[0]]):
            for operand, term in zip(operands, _NOT_ANALYTIC[what](found[step], *arguments), strict=True):
                add(operand, term)
            continue
        if what == POWER and is_complex[step] and not is_complex[operands[0]]:  # A negative base has a logarithm.
            arguments[0] = recording.call(COMPLEX, arguments[0], 0)
        if what in by_op:
            steps = replay(by_op[what].partials, recording, arguments, number)
            partials = [
                (i, steps[at]) for i, at in zip(by_op[what].operands, by_op[what].partials.results, strict=True)
            ]
        else:
            partials = list(enumerate(_partials(what, OPS[what].derivative, arguments)))
        for index, partial in partials:
            if partial is not None:
                term = times(recording, found[step], partial, OPS[what].selects)
                add(operands[index], term.real if is_complex[step] and not is_complex[operands[index]] else term)
    by_input = {operands[0]: found[step] for step, (what, operands) in enumerate(program.steps) if what == INPUT}
    return [by_input.get(index) for index in range(len(inputs))]


def gradients_of(function: Callable[..., Any], inputs: Sequence[Any], of_result: Any) -> list[Any]:
    """For use inside an epilogue: from the gradient of a function's result to those of its inputs."""
    numbers: list[float] = []
    program, _ = trace(function, "the gate", [None] * len(inputs), numbers)
    return [0 if each is None else each for each in pullback(program, values_of(numbers), inputs, [of_result])]
