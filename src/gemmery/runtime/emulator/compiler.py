"""Builds kernels, and the runtime that runs them, with the host's C++ compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

from gemmery.errors import DeviceError
from gemmery.kernels.cache import binary_of
from gemmery.kernels.source import Source

_OPTIONS = ("-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_RUNTIME = (
    "machine.hpp",
    "fiber.hpp",
    "threads.hpp",
    "memory.hpp",
    "barriers.hpp",
    "copies.hpp",
    "formats.hpp",
    "tensor_cores.hpp",
    "runtime.cpp",
)


@cache
def _native(*names: str) -> str:
    return "\n".join(files(__package__).joinpath("native", name).read_text(encoding="utf-8") for name in names)


def _command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


@cache
def _version(command: tuple[str, ...]) -> str:
    try:
        printed = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(
            f"the emulator needs a C++ compiler, and {shlex.join(command)} does not run: install g++ or clang "
            "(apt install g++, dnf install gcc-c++, xcode-select --install), or name yours in CXX"
        ) from error
    return printed.partition("\n")[0]


def version() -> str:
    return _version(_command())


def _compile(text: str, options: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "kernel.cpp"), Path(directory, "kernel.so")
        source.write_text(text, encoding="utf-8")
        command = [*_command(), *options, str(source), "-o", str(library)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise DeviceError(f"{version()} could not compile a kernel for the emulator:\n{done.stderr[:4000]}")
        return library.read_bytes()


def _build(text: str, optimisation: str) -> ctypes.CDLL:
    compiler = f"{version()} {platform.system()} {platform.machine()} {_OPTIONS} {optimisation}"
    return _load(binary_of(text, compiler, partial(_compile, options=(*_OPTIONS, optimisation))))


@cache
def _load(binary: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        library.write_bytes(binary)
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise DeviceError(
                f"the emulator cannot load a kernel, which may use a function of CUDA's alone: {error}"
            ) from error


@cache
def runtime() -> ctypes.CDLL:
    return _build(_native(*_RUNTIME), "-O3")


def entry_of(source: Source) -> int:
    """The address of the function that each emulated thread runs."""
    library = _build(source.text(_native("machine.hpp", "device_math.hpp", "ptx.hpp")), "-O1")
    return ctypes.cast(library.gemmery_enter, ctypes.c_void_p).value or 0
