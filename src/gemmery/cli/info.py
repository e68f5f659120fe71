"""`gemmery info`."""

from __future__ import annotations

from collections.abc import Callable
from importlib import metadata

import gemmery as gm
from gemmery.cli.output import JsonOption, print_json, print_table
from gemmery.kernels.cache import cache_directory
from gemmery.kernels.target import BLACKWELL, HOPPER
from gemmery.runtime.cuda import compiler, driver
from gemmery.runtime.emulator import compiler as host_compiler


def _caveat(arch: int) -> str:
    if arch == HOPPER:
        return ""
    slow = ". It gets the mma.sync kernels, which are reported to reach a third of cuBLAS's speed on a B200"
    return f"\ngemmery has not been run on sm_{arch}, so check it with gemmery verify{slow * (arch >= BLACKWELL)}"


def _gpus() -> str:
    gpus = map(driver.gpu, range(driver.device_count()))
    return "\n".join(
        f"{gpu.name}: sm_{gpu.target.arch}, {gpu.target.sms} multiprocessors, CUDA {driver.driver_version()} driver"
        + _caveat(gpu.target.arch)
        for gpu in gpus
    )


def _cache() -> str:
    entries = list(cache_directory().glob("kernels/*.bin"))
    return f"{cache_directory()} ({len(entries)} kernels; GEMMERY_CACHE_DIR moves it)"


def _frameworks() -> str:
    installed = metadata.packages_distributions()
    found = [
        f"{name} {metadata.version(installed[name][0])}"
        for name in ("numpy", "torch", "cupy", "jax")
        if name in installed
    ]
    return ", ".join(found) + ("" if "torch" in installed else " (install PyTorch to benchmark against cuBLAS)")


def _or_missing(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except gm.DeviceError as error:
        return f"none: {error}"


def info(json: JsonOption = False) -> None:
    """Show the device, the compilers and the cache, and how to get what is missing."""
    facts = {
        "gemmery": gm.__version__,
        "GPU": _or_missing(_gpus),
        "NVRTC": _or_missing(compiler.version),
        "emulator's compiler": _or_missing(host_compiler.version),
        "arrays": _frameworks(),
        "cache": _cache(),
    }
    if json:
        print_json(facts)
    else:
        print_table(("", ""), facts.items())
