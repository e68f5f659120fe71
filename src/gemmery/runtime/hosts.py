"""Where host arrays run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gemmery.runtime.backend import Backend
from gemmery.runtime.numpy import NumPyBackend

NUMPY = NumPyBackend()
host_backend: ContextVar[Backend] = ContextVar("gemmery_host_backend", default=NUMPY)


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    token = host_backend.set(backend)
    try:
        yield
    finally:
        host_backend.reset(token)
