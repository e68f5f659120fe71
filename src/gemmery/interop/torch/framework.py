"""The entry for calls on tensors. One that repeats takes a shortcut."""

from __future__ import annotations

from functools import partial
from typing import Any

from gemmery.interop import execute
from gemmery.interop.torch import dispatch, internals
from gemmery.interop.torch.autograd import needs_gradient
from gemmery.interop.torch.replay import planned_shortcut, repeated
from gemmery.interop.torch.tensors import PLAIN, TENSORS, WRAPPERS
from gemmery.problem.operands import LowBit
from gemmery.problem.signature import GROUPED
from gemmery.runtime import pipeline
from gemmery.runtime.arrays import ArrayLibrary
from gemmery.runtime.binding import bind_matmul
from gemmery.runtime.call import Call, FrozenCall, Options
from gemmery.runtime.frameworks import BARE_PRODUCTS, REGISTERED, Framework
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import Shortcut


def _run(call: FrozenCall, *tensors: Any) -> list[Any]:
    return dispatch.run(call.on(tensors))


def _low_bit_product(setting: tuple[Any, ...], a: Any, data: Any, *others: Any) -> Any:
    coding, rows, columns, transposed, has_scale, has_order = setting
    scale, order = others[0] if has_scale else None, others[-1] if has_order else None
    b = LowBit(data, coding, rows, columns, scale, order, transposed)
    return dispatch.run(bind_matmul(a, b, options=Options()))[0]


def _bare_product(_: None, a: Any, b: Any) -> Any:
    if type(b) is LowBit:
        has_scale, has_order = b.scale is not None, b.order is not None
        others = (b.scale,) * has_scale + (b.order,) * has_order
        setting = b.coding, b.rows, b.columns, b.transposed, has_scale, has_order
        return repeated(_low_bit_product, setting, a, b.data, *others)
    call = bind_matmul(a, b, options=Options())
    return dispatch.run(call)[0] if type(b) in PLAIN else execute(call)


class PyTorch(Framework):
    def run(self, call: Call) -> list[Any]:
        if call.signature.product == GROUPED:
            return dispatch.run_group(call)
        results: list[Any] = repeated(_run, FrozenCall.of(call), *call.inputs, *call.outs or ())
        return results

    def library_for(self, arrays: list[Any]) -> ArrayLibrary | str:
        for tensor in arrays:
            if type(tensor) not in PLAIN and type(tensor).__name__ in WRAPPERS:
                return f"takes plain tensors: a {type(tensor).__name__} works only in the products themselves"
        tensors = [tensor for tensor in arrays if type(tensor) in PLAIN]
        if needs_gradient(tensors) or internals.is_transformed(tensors):
            return "gives no gradient, and takes no part in torch.func: call the product itself, or use torch.no_grad()"
        return TENSORS

    def run_planned(self, call: Call, launcher: Launcher, arrays: list[Any], addresses: list[int]) -> list[Any]:
        """A tracer or a counter must see the product. A plan's types are fixed, so autocast must not."""
        return (
            dispatch.run_as_typed(call) if internals.is_traced() else pipeline.launch(call, launcher, arrays, addresses)
        )

    def shortcut(self, call: Call, launcher: Launcher) -> Shortcut | None:
        return planned_shortcut(call, launcher)


for _function in (pipeline.look_up, pipeline.launch):  # Plans call them directly.
    internals.never_compiled(_function)
REGISTERED[__name__] = PyTorch()
BARE_PRODUCTS.update(dict.fromkeys(PLAIN, partial(repeated, _bare_product, None)))
