"""Compiles kernels to cubins with NVRTC, which needs no GPU."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from gemmery.backends.cache import binary_of
from gemmery.codegen.source import Source
from gemmery.errors import DeviceError
from gemmery.planning.target import Target

INSTALL_HINT = (
    'install gemmery\'s extra for your driver, as in pip install ".[cu13]" (driver 580 or later) or ".[cu12]"'
)

# Without contraction, an epilogue gives the same bits in every kernel, and on the host.
_OPTIONS = ("-std=c++17", "-default-device", "-fmad=false", "-w")


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC is missing ({str(error).splitlines()[0]}): {INSTALL_HINT}") from error
    return nvrtc


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _loaded_version() -> str | None:
    """Of the copy that a framework has loaded, which cuda-bindings would take too, unless it already has one.

    Asking that copy saves a cached kernel the bindings' search for NVRTC, a third of a first call.
    """
    if sys.platform == "linux" and "cuda.bindings.nvrtc" not in sys.modules:
        for name in ("libnvrtc.so.13", "libnvrtc.so.12"):
            with suppress(OSError):
                major, minor = ctypes.c_int(), ctypes.c_int()
                ctypes.CDLL(name, os.RTLD_NOLOAD).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
                return f"{major.value}.{minor.value}"
    return None


def compile_text(text: str, target: Target, *more_options: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    nvrtc = _nvrtc()
    options = [option.encode() for option in (f"-arch={target.name}", *_OPTIONS, *more_options)]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            hint = ' (sm_70 needs NVRTC 12: install the extra "cu12")' if target.arch < 75 else ""
            raise DeviceError(f"NVRTC {version()} could not compile a kernel for {target.name}{hint}:\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_of(source: Source, target: Target) -> bytes:
    compiler = f"nvrtc {_loaded_version() or version()} {target.name} {_OPTIONS}"
    return binary_of(source.text(), compiler, lambda text: compile_text(text, target)[0])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(
    sources: Iterable[Source], target: Target, progress: Callable[[int, int], object] = lambda done, total: None
) -> int:
    """Brings the sources into the cache, on every core, and gives how many of them differ.

    Threads are enough: NVRTC runs in parallel, and cuda-bindings lets go of the GIL around it.
    """
    distinct = {(source.head, source.body): source for source in sources}.values()
    _nvrtc()
    with ThreadPoolExecutor(usable_cores()) as pool:
        for done, _ in enumerate(pool.map(lambda source: cubin_of(source, target), distinct), 1):
            progress(done, len(distinct))
    return len(distinct)
