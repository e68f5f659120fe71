"""Arrays in any layout with guards around them, and one way to run a call on every back end."""

import functools
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pytest

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.interop import describe
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import dtype_of
from gemmery.runtime import backend
from gemmery.runtime.cuda import compiler, driver
from gemmery.runtime.request import validate
from gemmery.selection.select import emit, select

GUARD = 0xFF  # NaN in every float type but fnuz, where it is a large number.
FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
LAYOUTS = ("tn", "tt", "nn", "nt")


def _missing(probe):
    try:
        probe()
    except gm.DeviceError as error:
        return str(error)
    return None


NO_GPU, NO_NVRTC = _missing(lambda: driver.gpu(0)), _missing(compiler.version)
needs_nvrtc = pytest.mark.skipif(bool(NO_NVRTC), reason=str(NO_NVRTC))


def job_of(product, *operands, **keywords):
    return validate(describe(call_of("a test", product, operands, keywords), "a test"))


def choices_of(product, *operands, arch="sm_90", **keywords):
    """What a GPU that need not be here would run."""
    return select(job_of(product, *operands, **keywords), keywords.get("config"), Target.named(arch))


def launches_of(product, *operands, arch="sm_90", **keywords):
    choices = choices_of(product, *operands, arch=arch, **keywords)
    return list(emit(job_of(product, *operands, **keywords), choices))


class Keeping(backend.Backend):
    """Plans for Hopper, and gives the launches in place of an executable. With a `gpu`, tuning results count."""

    target = Target.named("sm_90")

    def __init__(self, gpu=None):
        self.gpu = gpu

    def load(self, job, launches):
        return launches


def wait_for_the_background():
    while threads := [thread for thread in threading.enumerate() if thread.name.startswith("gemmery")]:
        threads[0].join()


def numpy_type(name):
    return dtype_of(name, "dtype").numpy


def guarded(shape, dtype, order="t", pad=0, shift=0, align=False):
    """An array full of guard bytes, amid more of them. `order` "n" makes its matrices column-major.

    Lines are `pad` elements too long, or with `align`, rounded up to 16 bytes. It starts `shift` elements late.
    """
    dtype = numpy_type(dtype) if isinstance(dtype, str) else dtype
    transposes = order == "n" and len(shape) > 1
    *outer, line = ((*shape[:-2], shape[-1], shape[-2]) if transposes else shape) or (1,)
    pitch = line + pad + (-(line + pad) % (16 // dtype.itemsize) if align else 0)
    size = int(np.prod(outer, dtype=np.int64)) * pitch * dtype.itemsize
    memory = np.full(size + 1024, GUARD, np.uint8)
    start = 256 + -memory.ctypes.data % 256 + shift * dtype.itemsize
    array = memory[start : start + size].view(dtype).reshape(*outer, pitch)[..., :line]
    return array.swapaxes(-1, -2) if transposes else array.reshape(()) if shape == () else array


def holding(values, dtype, *layout, **options):
    array = guarded(np.shape(values), dtype, *layout, **options)
    array[...] = values
    return array


def integers(rng, shape, dtype, *layout, limit=3, **options):
    return holding(rng.integers(-limit, limit + 1, shape), dtype, *layout, **options)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_exact(result, reference):
    """`reference` is f64, and small enough that one plain cast rounds it rightly."""
    assert result.shape == np.shape(reference)
    np.testing.assert_array_equal(wide(result), wide(np.asarray(reference).astype(result.dtype)))


def assert_guards_intact(*outs):
    """Nothing around these arrays, which share one allocation, was written."""
    saved = [out.copy() for out in outs]
    for out in outs:
        out[...] = np.full(out.itemsize, GUARD, np.uint8).view(out.dtype)[0]
    assert (_owner(outs[0]) == GUARD).all()
    for out, values in zip(outs, saved, strict=True):
        out[...] = values


def _owner(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def map_arrays(function, value):
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, gm.Scaled):
        return gm.Scaled(map_arrays(function, value.values), map_arrays(function, value.scale))
    if isinstance(value, gm.LowBit):
        return replace(
            value, **{name: map_arrays(function, getattr(value, name)) for name in ("data", "scale", "order")}
        )
    if isinstance(value, gm.Gathered):
        return gm.Gathered(function(value.values), function(value.index), axis=value.axis)
    if isinstance(value, gm.Mapped):
        return gm.Mapped(map_arrays(function, value.values), value.function)
    return function(value) if hasattr(value, "shape") and not isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Backend:
    """`backend.matmul(...)` takes and gives NumPy arrays, wherever it runs."""

    name: str
    arch: str = "sm_90"
    sms: int = 4
    seed: int = 0

    def __getattr__(self, name):
        return functools.partial(self.run, getattr(gm, name))

    def run(self, function, *args, **keywords):
        if self.name == "cuda":
            return _run_on_gpu(function, args, keywords)
        with (
            gm.device("emulator", arch=self.arch, sms=self.sms, seed=self.seed)
            if self.name == "emulator"
            else nullcontext()
        ):
            return function(*args, **keywords)


def _run_on_gpu(function, args, keywords):
    """Mirrors whole allocations, so that strides, alignment, aliasing and guards carry over."""
    import torch

    arrays, mirrors = [], {}
    map_arrays(arrays.append, (args, keywords))
    # PyTorch has no negative strides.
    cupy = pytest.importorskip("cupy") if any(min(array.strides, default=0) < 0 for array in arrays) else None

    def to_gpu(array):
        owner = _owner(array)
        if id(owner) not in mirrors:
            host, lead = owner.ravel("K").view(np.uint8), owner.ctypes.data % 256
            memory = torch.empty(lead + host.size + 16 - (lead + host.size) % 16, dtype=torch.uint8, device="cuda")
            memory[lead : lead + host.size] = torch.from_numpy(host)
            mirrors[id(owner)] = host, lead, memory
        _, lead, memory = mirrors[id(owner)]
        offset = array.ctypes.data - owner.ctypes.data + lead if array.size else 0
        if cupy:
            return cupy.ndarray(array.shape, array.dtype, cupy.asarray(memory).data + offset, array.strides)
        strides = [stride // array.itemsize for stride in array.strides]
        return memory.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides, offset // array.itemsize)

    def to_host(array):
        if cupy:
            return array.get()
        raw = array.new_empty(array.numel()).copy_(array.reshape(-1)).view(torch.uint8).cpu().numpy()
        return raw.view(numpy_type(array.dtype)).reshape(array.shape)

    try:
        result = function(*map_arrays(to_gpu, args), **map_arrays(to_gpu, keywords))
    finally:
        for host, lead, memory in mirrors.values():
            host[...] = memory[lead : lead + host.size].cpu().numpy()
    return result if isinstance(result, gm.Plan) else map_arrays(to_host, result)
