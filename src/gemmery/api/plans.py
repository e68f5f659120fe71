"""A product that is compiled now and called later."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple

from gemmery.api.products import binder_of, call_of
from gemmery.errors import ConfigError, DeviceError, DTypeError, ShapeError
from gemmery.expr.derivative import as_function
from gemmery.expr.program import INPUT, INTEGER, NUMBER, OPS, Program
from gemmery.expr.recording import TracedScaled
from gemmery.expr.trace import trace
from gemmery.interop import describe, framework_of, library_of, shaped
from gemmery.kernels.config import Config
from gemmery.kernels.emit import source_of
from gemmery.problem.signature import Places, Signature
from gemmery.runtime.arrays import layout_of
from gemmery.runtime.call import Call, Options
from gemmery.runtime.hosts import host_backend, running_on
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import Memo
from gemmery.runtime.pipeline import look_up, prepare
from gemmery.runtime.request import Request, validate
from gemmery.runtime.scaled_results import by_result

_FIXED = frozenset(("out_dtype", "epilogue", "precision", "batch_invariant", "symmetric", "config", "multiple"))
_DEFAULTED = ("alpha", "beta")
_FREE = frozenset(("c", "args", *_DEFAULTED))


class Plan:
    """Fixes types, shapes, layouts, options and the device, and holds no array.

    Call it with the product's arrays: its operands, and c, args and out. alpha and beta may change too.
    """

    def __init__(self, product: Callable[..., Any], *operands: Any, **keywords: Any) -> None:
        call = call_of("plan", product, operands, keywords)
        if not call.members:
            raise ShapeError("a plan needs at least one problem")
        self._product, self._args = product, len(keywords.get("args", ()))
        self._keywords = {name: value for name, value in keywords.items() if name in _FIXED or name in _DEFAULTED}
        if call.outs is not None:
            out_dtypes = tuple(view.dtype.name for view in validate(describe(call, "a plan")).members[0].outs)
            if call.signature.epilogue:
                out_dtypes = tuple(by_result(call.signature.epilogue, out_dtypes))
            self._keywords["out_dtype"] = out_dtypes if call.several else out_dtypes[0]
            call = call_of("plan", product, operands, keywords | self._keywords)
        self._adopt(look_up(library_of(call.inputs + (call.outs or []), "a plan"), call, Memo())[0])
        # A shortcut takes the operands as they are given, and has the numbers of this call.
        as_given = len(call.inputs) == len(operands) and all(map(operator.is_, call.inputs, operands))
        is_fixed = as_given and not (call.several or call.signature.epilogue)
        self._shortcut = framework_of(call.inputs[0]).shortcut(call, self._launcher) if is_fixed else None
        self._shortcut_takes = len(operands), call.outs is None

    def _adopt(self, launcher: Launcher) -> None:
        self._launcher, self._known = launcher, {launcher}
        self._bind = binder_of("plan", self._product)
        self._memo = Memo()  # Its own, so that its kernels stay whatever else is called or tuned.
        self._memo.remember(launcher)

    def __deepcopy__(self, memo: object) -> Plan:
        return self  # Nothing about a plan can be changed.

    def __getstate__(self) -> _Pickled:
        """The epilogue is saved as it now traces, so a lambda can be pickled too."""
        keywords, request = dict(self._keywords), self._launcher.request
        if keywords.get("epilogue"):
            parameters = len(request.signature.operands) - 1 + self._args
            keywords["epilogue"] = _Recorded.of(keywords["epilogue"], parameters)
        return _Pickled(
            self._product, self._args, keywords, request._replace(layouts=()), [*map(astuple, request.layouts)]
        )

    def __setstate__(self, state: _Pickled) -> None:
        """Plans again, for this process's GPU and tuning results."""
        self._product, self._args, self._keywords = state.product, state.args, state.keywords
        signature = state.request.signature
        for program in filter(None, (signature.epilogue, *(operand.function for operand in signature.operands))):
            for op in {op for op, _ in program.steps} - {*OPS, INPUT, NUMBER, INTEGER}:
                raise ConfigError(f"this plan uses the op {op.split(':')[0]!r}: define it before loading the plan")
        self._adopt(prepare(state.request._replace(layouts=tuple(layout_of(*each) for each in state.layouts))))
        self._shortcut = None

    def __call__(self, *operands: Any, out: Any = None, **keywords: Any) -> Any:
        if self._shortcut and not keywords and (len(operands), out is None) == self._shortcut_takes:
            result = self._shortcut(operands if out is None else (*operands, out))
            if result is not None:
                return result
        planned = self._launcher.request
        if host_backend.get() is not planned.host:
            with running_on(planned.host):
                return self(*operands, out=out, **keywords)
        if _FREE.issuperset(keywords) and not planned.signature.partitions:
            call = self._bind(*operands, options=Options(out=out, **self._keywords | keywords))
        else:
            call = self._bind_slowly(operands, keywords | {"out": out})
        if call.members != planned.members:
            raise ShapeError(f"the plan is for {planned.members} problems, not {call.members}")
        framework = framework_of(call.inputs[0])
        library = framework.library_for(call.inputs if call.outs is None else call.inputs + call.outs)
        if isinstance(library, str):
            raise ConfigError(f"a plan {library}")
        launcher, arrays, addresses = look_up(library, call, self._memo)
        if launcher not in self._known:
            self._check(launcher)
            self._known = {self._launcher, launcher}
        return shaped(call, framework.run_planned(call, launcher, arrays, addresses))

    def _bind_slowly(self, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        """For operands that are given by name, and for the count of partitions, which may be left out."""
        if fixed := _FIXED.intersection(keywords):
            raise ConfigError(f"a plan fixes {', '.join(sorted(fixed))}: make another plan")
        if (partitions := self._launcher.request.signature.partitions) and len(operands) < 3:
            keywords.setdefault("partitions", partitions[0])
        return call_of("plan", self._product, operands, self._keywords | keywords)

    def _check(self, other: Launcher) -> None:
        """Alignment, the layout of `out`, and whether B is A's transpose may differ. Each may need another kernel."""
        planned, given = self._launcher.job, other.job
        if other.gpu_index != self._launcher.gpu_index:
            raise DeviceError("these arrays are not on the device that the plan was made for")
        places = Places.of(planned.signature)
        if Places.of(given.signature) != places or given.signature.partitions != planned.signature.partitions:
            raise ShapeError(f"the plan is for {_inputs_of(planned.signature)}, but got {_inputs_of(given.signature)}")
        if [b.coded for b in given.signature.operands] != [b.coded for b in planned.signature.operands]:
            raise ShapeError("b is not of the format, group, shape or orientation that the plan is for")
        for ours, theirs in zip(planned.members, given.members, strict=True):
            for label, want, got in zip(places.labels, ours.views, theirs.views, strict=True):
                if got.dtype is not want.dtype:
                    raise DTypeError(f"{label} is {got.dtype}, but the plan is for {want.dtype}")
                if got.shape != want.shape or (got.strides != want.strides and want.buffer < places.inputs):
                    raise ShapeError(
                        f"{label} has shape {got.shape} and strides {got.strides}, "
                        f"but the plan is for {want.shape} and {want.strides}"
                    )

    @property
    def config(self) -> Config | None:
        """With every field that applies filled in. None where no mainloop runs. A group gives its first kernel's."""
        return next((choice.config for choice in self._launcher.choices), None)

    @property
    def source(self) -> str | None:
        """The CUDA source of that kernel."""
        return next((source_of(choice.spec).text() for choice in self._launcher.choices), None)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes."""
        return self._launcher.workspace_bytes

    def __repr__(self) -> str:
        return f"<Plan for {self._launcher.job.signature.product}: {self.config or 'no kernel'}>"


def _inputs_of(signature: Signature) -> str:
    places, partitions = (
        Places.of(signature),
        f" in {signature.partitions[0]} partitions" if signature.partitions else "",
    )
    return ", ".join(places.labels[: places.inputs]) + partitions


class _Recorded(NamedTuple):
    """A traced epilogue, which can be pickled and called in the function's place."""

    program: Program
    numbers: list[float]
    several: bool

    @staticmethod
    def of(function: Callable[..., Any], parameters: int) -> _Recorded:
        numbers: list[float] = []
        program, several = trace(function, "the epilogue", [None] * parameters, numbers)
        return _Recorded(program, numbers, several)

    def __call__(self, *values: Any) -> Any:
        results = as_function(self.program, self.numbers)(*values)
        outputs = results if len(self.program.results) > 1 else (results,)
        return outputs if self.several else TracedScaled(outputs) if len(outputs) > 1 else results


class _Pickled(NamedTuple):
    product: Callable[..., Any]
    args: int
    keywords: dict[str, Any]
    request: Request
    layouts: list[tuple[Any, ...]]


def plan(product: Callable[..., Any], *operands: Any, **keywords: Any) -> Plan:
    """Validates and compiles `product(*operands, **keywords)` without running it."""
    return Plan(product, *operands, **keywords)
