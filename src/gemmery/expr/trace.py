"""Runs a user's element-wise function on stand-ins, to record it as a Program.

This happens on every call. Each number that the function uses becomes a run-time argument, so a
changed closure is followed and compiles nothing.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gemmery.errors import ConfigError, GemmError
from gemmery.expr.program import INPUT, Program
from gemmery.expr.recording import Recording, TracedScaled

_is_dynamo_compiling: Any = None


def _pytorch_is_loaded() -> bool:
    global _is_dynamo_compiling
    if _is_dynamo_compiling is None and "torch" in sys.modules:
        _is_dynamo_compiling = sys.modules["torch"].compiler.is_dynamo_compiling
    return _is_dynamo_compiling is not None


# The mark of torch.compiler.assume_constant_result. Dynamo would walk sys.modules, and fail if that grew meanwhile.
_pytorch_is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def dynamo_is_tracing() -> bool:
    return _pytorch_is_loaded() and _is_dynamo_compiling()


def _compiled_recording(numbers: list[float]) -> Recording:
    from gemmery.expr.dynamo import TensorRecording

    return TensorRecording(numbers)


def trace(
    function: Callable[..., Any], role: str, parameters: Sequence[complex | None], numbers: list[float]
) -> tuple[Program, bool]:
    """Records `function`, and says whether it returned a tuple.

    Each of `parameters` is a number, or None for the program's next input. Numbers are appended to `numbers`.
    """
    if not callable(function):
        raise ConfigError(f"{role} must be a function, such as gm.ops.relu, not {function!r}")
    recording = _compiled_recording(numbers) if _pytorch_is_loaded() and _is_dynamo_compiling() else Recording(numbers)
    values, inputs = [], 0
    for parameter in parameters:
        values.append(
            recording.stand_in(recording.leaf(INPUT, inputs) if parameter is None else recording.step_of(parameter))
        )
        inputs += parameter is None
    try:
        result = recording.run(function, values)
    except GemmError:
        raise
    except (TypeError, AttributeError) as error:
        raise _explained(error, function, role, values) from error
    several = isinstance(result, tuple)
    if result is None or (several and not result):
        raise ConfigError(f"{role} returns nothing: return the result, or a tuple of results")
    steps = []
    for each in result if several else (result,):
        if type(each) is TracedScaled:
            steps += [recording.step_of(output) for output in each.outputs]
        else:
            steps.append(recording.step_of(each))
    return recording.program(steps), several


def _explained(error: Exception, function: Callable[..., Any], role: str, values: list[Any]) -> ConfigError:
    try:
        inspect.signature(function).bind(*values)
    except TypeError:
        return ConfigError(
            f"{role} must take {len(values)} parameter(s): one for each product or operand, then each of args"
        )
    except ValueError:
        pass  # A built-in with no signature.
    return ConfigError(
        f"{role} cannot be traced ({error}): functions and methods of math, NumPy and PyTorch do not work on traced "
        "values, so use Python's operators and gm.ops, or add an op with gm.ops.define"
    )
