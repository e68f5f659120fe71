"""Compiles kernels in the background, before their calls come.

It only fills the cache. A call that needs a kernel waits for it or compiles it itself, and never takes another.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from gemmery.errors import DeviceError
from gemmery.kernels.source import Source
from gemmery.kernels.target import Target
from gemmery.runtime.cuda.compiler import cubin_of, usable_cores

_waiting: deque[tuple[Source, Target]] = deque()
_workers: set[threading.Thread] = set()
_lock = threading.Lock()


def compile_ahead(sources: Iterable[Source], target: Target) -> None:
    with _lock:
        for source in sources:
            _waiting.append((source, target))
            if len(_workers) < usable_cores():
                # Not a daemon: a process that ends inside NVRTC may crash.
                _workers.add(worker := threading.Thread(target=_work, name="gemmery compiler", daemon=False))
                worker.start()


def _work() -> None:
    while True:
        with _lock:
            if not (_waiting and threading.main_thread().is_alive()):
                _workers.discard(threading.current_thread())
                return
            source, target = _waiting.popleft()
        with suppress(DeviceError):  # The call that needs this kernel will raise it.
            cubin_of(source, target)


def _forget() -> None:
    global _lock
    _waiting.clear()
    _workers.clear()
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
