"""A product that is compiled now and called later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple

from gemmery.api import binder_of, execute
from gemmery.backends.base import Backend
from gemmery.call import Call
from gemmery.codegen.launch import Schedule
from gemmery.devices import host_backend, running_on
from gemmery.dispatch import Prepared, Remembered, job_of, key_of, look_up, shaped
from gemmery.epilogue.derivative import as_function
from gemmery.epilogue.program import INPUT, INTEGER, NUMBER, OPS, Program
from gemmery.epilogue.trace import trace
from gemmery.errors import ConfigError, DeviceError, DTypeError, ShapeError
from gemmery.frameworks import pytorch_is_tracing
from gemmery.frameworks.base import Framework, layout_of
from gemmery.planning.config import Config
from gemmery.problem.form import Form
from gemmery.shortcuts import shortcut_of

_FIXED = frozenset(("out_dtype", "epilogue", "precision", "batch_invariant", "config", "multiple"))
_DEFAULTED = ("alpha", "beta")


class Plan:
    """Fixes types, shapes, layouts, options and the device, and holds no array.

    Call it with the product's arrays: its operands, and c, args and out. alpha and beta may change too.
    """

    def __init__(self, product: Callable[..., Any], *operands: Any, **keywords: Any) -> None:
        bind = binder_of(product, "plan")
        call = bind(*operands, **keywords)
        if not call.members:
            raise ShapeError("a plan needs at least one problem")
        self._product, self._backend, self._args = product, host_backend.get(), len(keywords.get("args", ()))
        self._keywords = {name: value for name, value in keywords.items() if name in _FIXED or name in _DEFAULTED}
        if call.outs is not None:
            out_dtypes = tuple(view.dtype.name for view in job_of(call).members[0].outs)
            self._keywords["out_dtype"] = out_dtypes if call.several else out_dtypes[0]
            call = bind(*operands, **keywords | self._keywords)
        self._adopt(call, look_up(call, Remembered())[0])
        self._shortcut = shortcut_of(call, self._prepared)

    def _adopt(self, call: Call, prepared: Prepared) -> None:
        self._call, self._prepared, self._known = call._replace(inputs=[], outs=None), prepared, {prepared}
        self._table = Remembered()  # Its own, so that its kernels stay whatever else is called or tuned.
        self._table.remember(key_of(call, prepared.framework, prepared.layouts), prepared)
        self._bind = binder_of(self._product, "plan")
        if call.form.partitions:
            self._bind = partial(_with_partitions, self._bind, call.form.partitions[0])

    def __deepcopy__(self, memo: object) -> Plan:
        return self  # Nothing about a plan can be changed.

    def __getstate__(self) -> _Pickled:
        """The epilogue is saved as it now traces, so a lambda can be pickled too."""
        keywords = dict(self._keywords)
        if keywords.get("epilogue"):
            parameters = len(self._call.form.operands) - 1 + self._args
            keywords["epilogue"] = _Recorded.of(keywords["epilogue"], parameters)
        framework, layouts = self._prepared.framework, [astuple(layout) for layout in self._prepared.layouts]
        return _Pickled(self._product, self._backend, self._args, keywords, self._call, framework, layouts)

    def __setstate__(self, state: _Pickled) -> None:
        """Plans again, for this process's GPU and tuning results."""
        self._product, self._backend, self._args, self._keywords = (
            state.product,
            state.backend,
            state.args,
            state.keywords,
        )
        form = state.call.form
        for program in filter(None, (form.epilogue, *(operand.function for operand in form.operands))):
            for op in {op for op, _ in program.steps} - {*OPS, INPUT, NUMBER, INTEGER}:
                raise ConfigError(f"this plan uses the op {op.split(':')[0]!r}: define it before loading the plan")
        with running_on(self._backend):
            self._adopt(state.call, Prepared(state.call, state.framework, [layout_of(*each) for each in state.layouts]))
        self._shortcut = None

    def __call__(self, *operands: Any, out: Any = None, **keywords: Any) -> Any:
        if self._shortcut and not keywords and len(operands) == 2:
            result = self._shortcut(*operands) if out is None else self._shortcut(*operands, out)
            if result is not None:
                return result
        keywords["out"] = out
        if not _FIXED.isdisjoint(keywords):
            raise ConfigError(f"a plan fixes {', '.join(sorted(_FIXED & set(keywords)))}: make another plan")
        if host_backend.get() is not self._backend:
            with running_on(self._backend):
                return self(*operands, **keywords)
        call = self._bind(*operands, **self._keywords | keywords)
        if call.members != len(self._prepared.job.members):
            raise ShapeError(f"the plan is for {len(self._prepared.job.members)} problems, not {call.members}")
        prepared, arrays, addresses = look_up(call, self._table)
        if prepared not in self._known:
            self._check(prepared)
            self._known = {self._prepared, prepared}
        if pytorch_is_tracing(arrays[0]):
            return _traced(call)
        return shaped(call, prepared.run(call, arrays, addresses))

    def _check(self, other: Prepared) -> None:
        """Only alignment, and the layout of `out`, may differ from the plan's. Either may need another kernel."""
        planned, given = self._prepared.job, other.job
        if other.gpu_index != self._prepared.gpu_index:
            raise DeviceError("these arrays are not on the device that the plan was made for")
        roles = planned.form.roles()
        inputs = len(roles) - len(planned.form.out_dtypes)
        if given.form.roles() != roles or given.form.partitions != planned.form.partitions:
            raise ShapeError(f"the plan is for {_inputs_of(planned.form)}, but got {_inputs_of(given.form)}")
        for ours, theirs in zip(planned.members, given.members, strict=True):
            for role, want, got in zip(roles, ours.views, theirs.views, strict=True):
                if got.dtype is not want.dtype:
                    raise DTypeError(f"{role} is {got.dtype}, but the plan is for {want.dtype}")
                if got.shape != want.shape or (got.strides != want.strides and want.buffer < inputs):
                    raise ShapeError(
                        f"{role} has shape {got.shape} and strides {got.strides}, "
                        f"but the plan is for {want.shape} and {want.strides}"
                    )

    @property
    def schedule(self) -> Schedule | None:
        """The launches. None on NumPy's BLAS."""
        return self._prepared.executable.schedule

    @property
    def config(self) -> Config | None:
        """With every field that applies filled in. None where no kernel runs. A group gives its first kernel's."""
        return self.schedule.products[0][0].config if self.schedule and self.schedule.products else None

    @property
    def source(self) -> str | None:
        """The CUDA source of that kernel."""
        return self.schedule.products[0][1].source.text() if self.schedule and self.schedule.products else None

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes."""
        return self.schedule.workspace_bytes if self.schedule else 0

    def __repr__(self) -> str:
        return f"<Plan for {self._prepared.job.form.product}: {self.config or 'no kernel'}>"


def _traced(call: Call) -> Any:
    """A tracer or a counter must see the product. A plan's types are fixed, so autocast must not."""
    import torch

    with torch.autocast(call.inputs[0].device.type, enabled=False):
        return execute(call)


def _inputs_of(form: Form) -> str:
    partitions = f" in {form.partitions[0]} partitions" if form.partitions else ""
    return ", ".join(form.roles()[: -len(form.out_dtypes)]) + partitions


def _with_partitions(bind: Callable[..., Call], planned: int, a: Any, b: Any, *given: int, **keywords: Any) -> Call:
    return bind(a, b, *given or [keywords.pop("partitions", planned)], **keywords)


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
        return (results,) if self.several and len(self.program.results) == 1 else results


class _Pickled(NamedTuple):
    product: Callable[..., Any]
    backend: Backend
    args: int
    keywords: dict[str, Any]
    call: Call
    framework: Framework
    layouts: list[tuple[Any, ...]]


def plan(product: Callable[..., Any], *operands: Any, **keywords: Any) -> Plan:
    """Validates and compiles `product(*operands, **keywords)` without running it."""
    return Plan(product, *operands, **keywords)
