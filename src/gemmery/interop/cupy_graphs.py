"""Keeps the memory that a captured call uses for as long as its CUDA graph lives.

CuPy's pool knows nothing of graphs, and would hand out memory that every replay still writes. So the graph is given
a CUDA user object. When the graph, its copies and their launches are all gone, the driver runs that object's
destructor, on a thread of its own. The destructor is a C function that unlocks a lock: Python code could wait
there for the GIL, or outlive the interpreter. Later calls find the lock open, and let the memory go.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gemmery.runtime.cuda.driver import api, check

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
_NO_WAIT = 0


@dataclass
class _Capture:
    lock: int
    memory: dict[int, Any] = field(default_factory=dict)


captures: dict[int, _Capture] = {}
"""By the driver's id. The one that was checked longest ago comes first."""
_changing = threading.Lock()


def keep(stream: int, arrays: Iterable[Any]) -> None:
    """For a stream that is being captured."""
    cuda = api()
    check(info := cuda.cuStreamGetCaptureInfo(stream), "to describe a capture")
    number, graph = int(info[2]), info[3]
    with _changing:
        if number not in captures:
            _acquire(lock := _new_lock(), _NO_WAIT)
            flags = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            owned = check(cuda.cuUserObjectCreate(lock, cuda.CUhostFn(_RELEASE), 1, flags), "to make a user object")
            move = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            check(cuda.cuGraphRetainUserObject(graph, owned, 1, move), "to tie memory to a graph")
            captures[number] = _Capture(lock)
        captures[number].memory.update((id(array.data.mem), array.data.mem) for array in arrays)


def release_finished() -> None:
    """Checks the graphs in turn up to one that is alive, so that a call pays little for many graphs."""
    with _changing:
        while captures:
            capture = captures.pop(number := next(iter(captures)))
            if not _acquire(capture.lock, _NO_WAIT):
                captures[number] = capture
                return
            _free_lock(capture.lock)
