"""Compiles kernels to cubins with NVRTC, which needs no GPU."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from gemmery.errors import DeviceError
from gemmery.kernels.cache import binary_of, holds
from gemmery.kernels.source import Source
from gemmery.kernels.target import HOPPER, Target

INSTALL_HINT = (
    'install gemmery\'s extra for your driver, as in pip install ".[cu13]" (driver 580 or later) or ".[cu12]"'
)

# Without contraction, an epilogue gives the same bits in every kernel, and on the host.
_OPTIONS = ("-std=c++17", "-default-device", "-fmad=false", "-w")
_TEGRA = (72, 87, 88, 101, 110)
"""Their cubins run on no other GPU."""
_starting = threading.Lock()


@cache
def _nvrtc() -> Any:
    try:
        with _starting:  # The bindings find NVRTC at their first call, and a second thread must wait for that.
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC is missing ({str(error).splitlines()[0]}): {INSTALL_HINT}") from error
    return nvrtc


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _loaded_version() -> str | None:
    """Of the copy that a framework has loaded. cuda-bindings usually takes the same, but may find another.

    Asking that copy saves a cached kernel the bindings' search for NVRTC, a third of a first call.
    """
    if sys.platform == "linux" and "cuda.bindings.nvrtc" not in sys.modules:
        for name in ("libnvrtc.so.13", "libnvrtc.so.12"):
            with suppress(OSError):
                major, minor = ctypes.c_int(), ctypes.c_int()
                ctypes.CDLL(name, os.RTLD_NOLOAD).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
                return f"{major.value}.{minor.value}"
    return None


def architecture_for(target: Target) -> str:
    """An NVRTC that is older than the GPU compiles for the GPU's family, or else to PTX, which the driver finishes."""
    known = _nvrtc().nvrtcGetSupportedArchs()[1]
    if target.arch in known:
        return target.name
    if target.arch < min(known):
        raise DeviceError(f'NVRTC {version()} has no target {target.name}: install the extra "cu12", which has')
    older = max(arch for arch in known if arch < target.arch and arch not in _TEGRA)
    return f"sm_{older}" if older // 10 == target.arch // 10 else f"compute_{min(older, HOPPER)}"


def compile_text(text: str, target: Target, *more_options: str) -> tuple[bytes, str]:
    """The cubin or PTX, and the compiler's log."""
    nvrtc, architecture = _nvrtc(), architecture_for(target)
    options = [option.encode() for option in (f"-arch={architecture}", *_OPTIONS, *more_options)]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC {version()} could not compile a kernel for {target.name}:\n{report}")
        kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
        binary = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, binary)
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_of(source: Source, target: Target) -> bytes:
    def key(release: str) -> str:
        return f"nvrtc {release} {target.name} {_OPTIONS}"

    def compile_source(text: str) -> bytes:
        binary, log = compile_text(text, target)
        if "Performance Loss" in log:
            warnings.warn(f"NVRTC {version()} made {source.name} slow: install a newer one.\n{log}", stacklevel=1)
        return binary

    # A loaded copy may name what is found, but only the one that compiles may name what is kept.
    text, loaded = source.text(), _loaded_version()
    return binary_of(text, key(loaded if loaded and holds(text, key(loaded)) else version()), compile_source)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(
    sources: Iterable[Source], target: Target, progress: Callable[[int, int], object] = lambda done, total: None
) -> int:
    """Brings the sources into the cache, on every core, and gives how many of them differ.

    Threads are enough: NVRTC runs in parallel, and cuda-bindings lets go of the GIL around it.
    """
    from concurrent.futures import ThreadPoolExecutor  # It imports logging, which would slow every program's start.

    distinct = {(source.head, source.body): source for source in sources}.values()
    _nvrtc()
    with ThreadPoolExecutor(usable_cores()) as pool:
        for done, _ in enumerate(pool.map(lambda source: cubin_of(source, target), distinct), 1):
            progress(done, len(distinct))
    return len(distinct)
