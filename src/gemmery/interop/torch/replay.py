"""The one short path for repeated work on tensors: a product, a layer, or either pass of their gradient.

The second time that a function meets tensors of some layouts, a recorder writes down its launches and its PyTorch
calls. Later calls replay those. So the function must depend only on its setting, the tensors' layouts and PyTorch's
modes. If it does anything that the recorder does not understand, it is called every time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gemmery.interop.torch import internals
from gemmery.interop.torch.script import RECORDING, Script
from gemmery.interop.torch.tensors import PLAIN, TENSORS
from gemmery.runtime import pipeline
from gemmery.runtime.call import Call
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import MEMO, Shortcut

_SHORTCUTS = MEMO.shortcuts
_DESCRIBING = frozenset(
    ("__get__", "__len__", "dim", "size", "stride", "numel", "is_floating_point", "is_contiguous", "promote_types")
)
"""Their answers are fixed by a tensor's guard."""


@internals.never_compiled
def repeated(function: Callable[..., Any], setting: Any, *tensors: Any) -> Any:
    """function(setting, *tensors), which is not None. The setting is kept as a key, so it must hold no tensor."""
    first, last = tensors[0], tensors[-1]
    if is_dynamo_compiling() or type(first) not in PLAIN or type(last) not in PLAIN:
        return function(setting, *tensors)
    key = function, setting, len(tensors), first.numel(), last.numel()
    for shortcut in _SHORTCUTS.get(key, ()):
        if (result := shortcut(tensors)) is not None:
            return result
    if len(distinct := {id(each): each for each in tensors}) < len(tensors):  # A guard takes each tensor once.
        places = tuple(map([*distinct].index, map(id, tensors)))
        return repeated(_with_repeats, (function, setting, places), *distinct.values())
    if not (MEMO.wants_shortcut(key) and not RECORDING and (alike := _guard_of(tensors))):
        result = function(setting, *tensors)
        MEMO.missed(key)
        return result
    RECORDING[get_ident()] = recorder = _Recorder(Script(tensors, alike))
    try:
        with recorder:
            result = function(setting, *tensors)
    finally:
        del RECORDING[get_ident()]
    if recorder.script and recorder.script.knows(result):
        MEMO.add_shortcut(key, recorder.script.shortcut(result))
    else:
        MEMO.add_shortcut(key, Script(tensors, alike).shortcut_to(partial(function, setting)))
    return result


@internals.never_compiled
def resumed(latest: list[Shortcut] | None, function: Callable[..., Any], setting: Any, tensors: Sequence[Any]) -> Any:
    """Like `repeated`, for a caller that has a list in which to keep its shortcuts. With None, it is never replayed."""
    if latest is None or is_dynamo_compiling():
        return function(setting, *tensors)
    for shortcut in latest:
        if (result := shortcut(tensors)) is not None:
            return result
    result, first, last = repeated(function, setting, *tensors), tensors[0], tensors[-1]
    if type(first) in PLAIN and type(last) in PLAIN:
        latest[:] = _SHORTCUTS.get((function, setting, len(tensors), first.numel(), last.numel()), ())
    return result


def _with_repeats(work: tuple[Callable[..., Any], Any, tuple[int, ...]], *distinct: Any) -> Any:
    function, setting, places = work
    return function(setting, *(distinct[place] for place in places))


def directly(function: Callable[..., Any], setting: Any, *tensors: Any) -> Any:
    """In the place of `repeated`, for a setting that cannot be a key."""
    return function(setting, *tensors)


def unrepeatable() -> None:
    """Tells a recorder that its function may do something else next time."""
    if not is_dynamo_compiling() and (recorder := RECORDING.get(get_ident())):
        recorder.script = None


def _guard_of(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """None unless they are ordinary tensors that nothing is watching."""
    if not all(type(each) in PLAIN for each in tensors):
        return None
    if internals.forward_level() >= 0 or not internals.is_unwatched(tensors) or any(each.is_neg() for each in tensors):
        return None
    return internals.tensor_guard(tensors)


@internals.never_compiled
def launch(call: Call) -> list[Any]:
    """Runs a call that PyTorch need not see."""
    recorder = RECORDING.get(get_ident()) if RECORDING else None
    results: list[Any] = recorder.aside(recorder.launch, call) if recorder else pipeline.run(TENSORS, call)
    return results


def as_one_step(function: Callable[..., Any], *args: Any) -> Any:
    """A recorder notes this call, and nothing inside it."""
    recorder = RECORDING.get(get_ident()) if RECORDING else None
    return recorder.aside(recorder.call, function, args, {}) if recorder else function(*args)


def planned_shortcut(call: Call, launcher: Launcher) -> Shortcut | None:
    """For a call with one result, which need not have run."""
    given, count = call.inputs + (call.outs or []), len(call.inputs)
    tensors = [each.detach() if any(each is other for other in given[:i]) else each for i, each in enumerate(given)]
    if not (alike := _guard_of(tensors)):
        return None
    call = call._replace(inputs=tensors[:count], outs=tensors[count:] or None)
    script, results = Script(tensors, alike), call.outs or [object()]
    script.launch(launcher, call, results)
    return script.shortcut(results[0])


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.script: Script | None = script

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if RECORDING.get(get_ident()) is not self:
            return function(*args, **keywords or {})
        return self.call(function, args, keywords or {})

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        del RECORDING[get_ident()]
        try:
            return function(*args)
        finally:
            RECORDING[get_ident()] = self

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        result = function(*args, **keywords)
        results = result if isinstance(result, tuple | list) else [result]
        if not (results and all(isinstance(each, Tensor) for each in results)):
            self.script = self.script if getattr(function, "__name__", "") in _DESCRIBING else None
        elif self.script and self.script.knows([args, [*keywords.values()]]):
            self.script.call(function, args, keywords, result)
        else:
            self.script = None
        return result

    def launch(self, call: Call) -> list[Any]:
        given = call.inputs + (call.outs or [])
        launcher, arrays, addresses = pipeline.look_up(TENSORS, call)
        is_copied = any(array is not own for array, own in zip(arrays, given, strict=True))
        is_copied |= call.outs is not None and launcher.overlaps.clobber_inputs(addresses)
        results = pipeline.launch(call, launcher, arrays, addresses)
        if self.script and self.script.knows(given) and not (is_copied or launcher.job.grouped):
            self.script.launch(launcher, call, results)
        else:
            self.script = None
        return results
