"""Takes a product's arguments apart, into a Call.

This runs on every call, so it does little. Checks that depend only on the Signature and the arrays'
layouts are in problem/validate.py, and run once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.expr.program import Program
from gemmery.expr.recording import ANY_NUMBER_TYPES, COMPLEX_TYPES, NUMBER_TYPES
from gemmery.expr.reductions import quantizes, reductions_of
from gemmery.expr.trace import trace
from gemmery.kernels.config import Config
from gemmery.problem.arithmetic import whole_number
from gemmery.problem.operands import Gathered, LowBit, Mapped, Scaled
from gemmery.problem.signature import (
    ALPHA,
    BETA,
    MATMUL,
    PARTITIONED,
    RAGGED,
    CodedSignature,
    OperandSignature,
    Signature,
    changed,
)
from gemmery.runtime.call import Call, Options

_PLAIN, _SCALED_BY_ARRAY = OperandSignature(), OperandSignature(scale_array=True)
_PLAIN_PAIR = _PLAIN, _PLAIN
COMPOUND = frozenset((tuple, Scaled, Mapped, Gathered, LowBit))
_new = tuple.__new__


class CodedColumn(NamedTuple):
    """Stands for the data of every member's 4-bit weight in a group, with each one's rows and columns."""

    arrays: Sequence[Any]
    shapes: tuple[tuple[int, int], ...]


def bind_matmul(a: Any, b: Any, *, options: Options) -> Call:
    return bind(MATMUL, a, b, options)


def bind_ragged(a: Any, b: Any, ends: Any, *, options: Options) -> Call:
    return bind(RAGGED, a, b, options, ends)


def bind_partitioned(a: Any, b: Any, partitions: int, *, multiple: int = 1, options: Options) -> Call:
    cut = whole_number("partitions", partitions, 1, ShapeError), whole_number("multiple", multiple, 1, ShapeError)
    return bind(PARTITIONED, a, b, options, None, cut)


def bind(
    product: str, a: Any, b: Any, options: Options, ends: Any = None, partitions: tuple[int, int] | None = None
) -> Call:
    c, alpha, beta, out, out_dtype, epilogue, args, precision, batch_invariant, symmetric, config = options
    if beta is None:
        beta = 0.0 if c is None else 1.0
    complex_factors: tuple[int, ...] = ()
    if isinstance(alpha, NUMBER_TYPES) and isinstance(beta, NUMBER_TYPES):
        numbers = [float(alpha), float(beta)]
    elif isinstance(alpha, ANY_NUMBER_TYPES) and isinstance(beta, ANY_NUMBER_TYPES):
        numbers, complex_factors = _parts_of_factors(alpha, beta)
    else:
        return bind(
            product, a, b, _factors_in_epilogue(options, beta, len(b) if type(b) is tuple else 0), ends, partitions
        )
    if c is None and beta:
        raise ConfigError(f"beta is {beta}, but there is no c to scale: pass c=, which may be out itself")
    if config is not None and type(config) is not Config:
        raise ConfigError(f"config must be a gm.Config, not {config!r}")
    if symmetric is not False and symmetric not in (False, True):
        raise ConfigError(f"symmetric must be True or False, not {symmetric!r}")
    if not (out_dtype is precision is None and batch_invariant is False):
        _check_plain(*out_dtype if type(out_dtype) in (tuple, list) else [out_dtype], precision, batch_invariant)
    inputs: list[Any]
    operands: tuple[OperandSignature, ...]
    if type(a) in COMPOUND or type(b) in COMPOUND:
        inputs = []
        operands = _operands(a, b, c, inputs, numbers)
    else:
        inputs, operands = [a, b], _PLAIN_PAIR
    if product == RAGGED:
        inputs.append(ends)

    program, several, outputs, arrays = None, type(b) is tuple, len(operands) - 1, 0
    if type(args) is not tuple or (args and epilogue is None):
        _check_args(options)
    if epilogue is not None:
        parameters = [arg if isinstance(arg, ANY_NUMBER_TYPES) else None for arg in args]
        program, several = trace(epilogue, "the epilogue", [None] * outputs + parameters, numbers)  # type: ignore[operator]
        inputs += [arg for arg, parameter in zip(args, parameters, strict=True) if parameter is None]
        outputs, arrays = len(program.results), parameters.count(None)
    if c is not None:
        inputs.append(c)

    if program is not None and quantizes(program):
        outs, out_dtypes = _scaled_outputs(program, len(operands) - 1, several, out, out_dtype)
    elif several or type(out) in (tuple, list) or type(out_dtype) in (tuple, list):
        outs = None if out is None else _for_each_output("out", out, outputs)
        out_dtypes = (
            tuple(_for_each_output("out_dtype", out_dtype, outputs))
            if type(out_dtype) in (tuple, list)
            else _shared(out_dtype, program, outputs)
        )
    else:
        outs, out_dtypes = None if out is None else [out], (out_dtype,)
    signature = (
        product,
        operands,
        program,
        arrays,
        c is not None,
        len(numbers),
        not alpha,
        not beta,
        out_dtypes,
        precision,
        batch_invariant,
        bool(symmetric),
        partitions,
        None,
        complex_factors,
    )
    return _new(Call, (_new(Signature, signature), config, inputs, outs, numbers, 1, several))


def _parts_of_factors(*factors: Any) -> tuple[list[float], tuple[int, ...]]:
    """The numbers of alpha and beta, and which of the two are complex."""
    which = tuple([place for place in (ALPHA, BETA) if isinstance(factors[place], COMPLEX_TYPES)])
    return [float(each.real) for each in factors] + [float(factors[place].imag) for place in which], which


def _factors_in_epilogue(options: Options, beta: Any, bs: int) -> Options:
    """For an alpha or a beta that is an array of shape (), such as a tracer. `bs` is the length of a tuple of Bs."""
    c, alpha, own = options.c, options.alpha, options.epilogue
    if not all([isinstance(each, ANY_NUMBER_TYPES) or getattr(each, "shape", None) == () for each in (alpha, beta)]):
        raise DTypeError(
            f"alpha and beta must be numbers, or arrays of shape (), not {alpha!r} and {beta!r}: "
            "other arrays go through epilogue= and args="
        )
    adds = not isinstance(beta, ANY_NUMBER_TYPES) or beta != 0
    if adds and (c is None or bs > 1):
        raise ConfigError("beta scales c, which needs a single B: pass c=, or leave beta out")
    _check_args(options)
    count, first = max(1, bs), (alpha, beta, c) if adds else (alpha,)

    def epilogue(*values: Any) -> Any:
        sums, (factor, *of_c) = values[:count], values[count:][: len(first)]
        results = [factor * each + of_c[0] * of_c[1] if adds else factor * each for each in sums]
        if own is not None:
            return own(*results, *values[count + len(first) :])
        return tuple(results) if bs else results[0]

    return changed(options, c=None, alpha=1.0, beta=None, epilogue=epilogue, args=(*first, *options.args))


def _check_args(options: Options) -> None:
    if type(options.args) not in (tuple, list):
        raise ConfigError(f"args must be a tuple, as in args=(bias,), not {type(options.args).__name__}")
    if options.args and options.epilogue is None:
        raise ConfigError("args are for an epilogue, and there is none: pass epilogue=, or c= to add an array")


def _check_plain(*options: Any) -> None:
    """A Signature is a key of several caches. A tensor can be hashed, and they would keep it alive."""
    for option in options:
        if isinstance(option, (list, tuple, dict, set)) or not (
            isinstance(option, (type, np.generic)) or not hasattr(option, "__array__")
        ):
            kind = type(option).__name__
            raise DTypeError(f"out_dtype, precision and batch_invariant each take one plain value, not a {kind}")


def _shared(out_dtype: Any, program: Program | None, outputs: int) -> tuple[Any, ...]:
    """One type for several outputs does not apply to indices."""
    if out_dtype is None or program is None:
        return (out_dtype,) * outputs
    return tuple([None if each and each.gives_index else out_dtype for each in reductions_of(program)])


def _scaled_outputs(
    program: Program, products: int, several: bool, out: Any, out_dtype: Any
) -> tuple[list[Any] | None, tuple[Any, ...]]:
    """One type for several results does not apply to quantised ones."""
    from gemmery.runtime import scaled_results

    scaled_results.check_scales(program, products)
    count, outs = len(scaled_results.by_result(program, program.results)), None
    if out is not None:
        given = _for_each_output("out", out, count) if several or type(out) in (tuple, list) else [out]
        outs = scaled_results.output_arrays(program, given)
    if type(out_dtype) in (tuple, list):
        asked, out_dtype = _for_each_output("out_dtype", out_dtype, count), None
    else:
        asked = [None if several else out_dtype] * count
    return outs, scaled_results.output_types(program, asked, _shared(out_dtype, program, len(program.results)))


def _for_each_output(name: str, given: Any, outputs: int) -> list[Any]:
    if type(given) not in (tuple, list) or len(given) != outputs:
        raise ShapeError(f"this call has {outputs} output(s), so {name} must be a tuple of {outputs}")
    return list(given)


def _operands(a: Any, b: Any, c: Any, inputs: list[Any], numbers: list[float]) -> tuple[OperandSignature, ...]:
    bs = b if type(b) is tuple else (b,)
    if type(a) is tuple or not bs:
        raise DTypeError("a is one array, and b is one array or a tuple of at least one")
    if len(bs) > 1:
        _check_alike(bs, c)
    signatures: list[OperandSignature] = []
    indices = []
    if type(a) is LowBit:
        raise DTypeError("a 4-bit weight can only be b: write matmul(x, w.T), and transpose the result if need be")
    for operand in (a, *bs):
        kind = type(operand)
        if kind is LowBit:
            shares_order = len(bs) == 1 or all([each.order is operand.order for each in bs])
            inputs += [operand.data] if operand.scale is None else [operand.data, operand.scale]
            if operand.order is not None and not (shares_order and len(signatures) > 1):
                indices.append(operand.order)
            signatures.append(_coded(operand, shares_order))
            continue
        inputs.append(operand.values if kind in COMPOUND and kind is not tuple else operand)
        if type(inputs[-1]) in COMPOUND and kind is not tuple:
            raise DTypeError(f"a {kind.__name__} holds a plain array, not a {type(inputs[-1]).__name__}")
        if kind is Scaled and isinstance(operand.scale, NUMBER_TYPES):
            signatures.append(OperandSignature(scale_number=len(numbers)))
            numbers.append(float(operand.scale))
        elif kind is Scaled:
            inputs.append(operand.scale)
            signatures.append(_SCALED_BY_ARRAY)
        elif kind is Gathered:
            indices.append(operand.index)
            signatures.append(OperandSignature(gathered=operand.axis))
        elif kind is Mapped:
            signatures.append(signatures[1] if len(signatures) > 1 else _mapped(operand, numbers))
        else:
            signatures.append(_PLAIN)
    inputs += indices
    return tuple(signatures)


def _check_alike(bs: tuple[Any, ...], c: Any) -> None:
    if c is not None:
        raise ConfigError("c needs a single B: pass it in args=, and add it in the epilogue")
    if len({operand.function if type(operand) is Mapped else None for operand in bs}) > 1:
        raise ConfigError("all Bs must be Mapped by one function, or none of them")
    if len({operand.axis if type(operand) is Gathered else None for operand in bs}) > 1:
        raise ConfigError("all Bs must be Gathered along one axis, or none of them")
    kinds = [kind_of(operand) if type(operand) is LowBit else None for operand in bs]
    if any([kind != kinds[0] for kind in kinds]):
        raise ConfigError(
            "all Bs must be 4-bit weights of one format, group, scale type and orientation, each with act-order or "
            "each without, or none may be: make a call for each"
        )


def kind_of(weight: LowBit) -> tuple[Any, ...]:
    """What the weights of one call have in common."""
    return weight.coding, weight.transposed, weight.order is None


def _coded(weight: LowBit, shares_order: bool) -> OperandSignature:
    data = weight.data
    shapes = data.shapes if type(data) is CodedColumn else ((weight.rows, weight.columns),)
    coded = _new(CodedSignature, (weight.coding, shapes, weight.transposed, weight.order is not None, shares_order))
    return _new(OperandSignature, (weight.scale is not None, None, None, 0, coded))


def _mapped(operand: Mapped, numbers: list[float]) -> OperandSignature:
    function, several = trace(operand.function, "Mapped's function", [None], numbers)
    if quantizes(function):
        raise ConfigError("Mapped's function cannot quantise: pass gm.quantize of the array as the operand")
    if several:
        raise ConfigError("Mapped's function must return one value, not a tuple")
    return OperandSignature(function=function)
