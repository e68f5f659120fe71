"""All of a call but its addresses and numbers. Equal requests run the same launches."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from gemmery.errors import DeviceError, ShapeError
from gemmery.kernels.config import Config
from gemmery.problem.dtypes import ALL_TYPES, ARRAY_TYPES, FACTOR_TYPES, INDEX_TYPES, dtype_of
from gemmery.problem.job import Job
from gemmery.problem.products.symmetric import is_own_transpose
from gemmery.problem.signature import QUANTIZE, ROUTINE, Signature, places_of
from gemmery.problem.validate import build_job
from gemmery.problem.view import View
from gemmery.runtime.arrays import ArrayLibrary, Layout, LayoutRules
from gemmery.runtime.backend import Backend
from gemmery.runtime.call import Call
from gemmery.runtime.cuda.backend import CudaBackend
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.hosts import host_backend

_new, _device_of = tuple.__new__, attrgetter("device")


class Request(NamedTuple):
    signature: Signature
    config: Config | None
    members: int
    library: LayoutRules
    layouts: tuple[Layout, ...]
    """Of the inputs, and of any outputs that the caller gave."""
    host: Backend
    own_transpose: bool = False
    """Whether B is A's transpose in the same memory."""

    def gpu_index(self) -> int | None:
        """None for host arrays."""
        devices = set(map(_device_of, self.layouts))
        if len(devices) > 1:
            names = ", ".join(sorted(map(str, devices)))
            raise DeviceError(f"the arrays are on different devices ({names}): move them to one")
        return self.library.gpu_index(devices.pop())

    def backend(self) -> Backend:
        index = self.gpu_index()
        return self.host if index is None else CudaBackend(gpu(index))


def request_of(library: ArrayLibrary, call: Call) -> tuple[Request, list[Any], list[int]]:
    """Also gives the call's arrays and their addresses."""
    inputs = call.inputs
    arrays = inputs if call.outs is None else inputs + call.outs
    layouts, addresses = library.inspect(arrays, len(inputs))
    own_transpose = addresses[0] in addresses[1:3] and is_own_transpose(call.signature, layouts, addresses)
    fields = call.signature, call.config, call.members, library, tuple(layouts), host_backend.get(), own_transpose
    return _new(Request, fields), arrays, addresses


def validate(request: Request) -> Job:
    signature, _, members, library, layouts, _, own_transpose = request
    views_of = partial(_views, signature, library)
    return build_job(signature, layouts, members, views_of, library.strides_in_bytes, own_transpose)


@lru_cache(maxsize=16384)
def _views(signature: Signature, library: LayoutRules, layouts: tuple[Layout, ...]) -> tuple[View, ...]:
    views, places = [], places_of(signature)
    is_product = signature.product not in (QUANTIZE, ROUTINE)
    others = ARRAY_TYPES if is_product else ALL_TYPES
    for buffer, (label, layout) in enumerate(zip(places.labels, layouts, strict=False)):
        is_factor = is_product and buffer in places.operands
        allowed = FACTOR_TYPES if is_factor else INDEX_TYPES if buffer in places.indices else others
        element = dtype_of(layout.dtype, label, allowed)
        shape, strides, misalignment = layout.shape, layout.strides, layout.misalignment
        unit = element.size if library.strides_in_bytes else 1
        steps = [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1 and stride % unit]
        if (steps or misalignment % element.size) and 0 not in shape:
            raise ShapeError(f"{label} is not aligned to its own elements: pass a copy")
        views.append(View.of(buffer, element, shape, tuple([stride // unit for stride in strides]), misalignment))
    return tuple(views)
