"""Where host arrays run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gemmery.errors import ConfigError
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend, Executable


class NumPyBackend(Backend):
    target = gpu = None

    def __reduce__(self) -> str:
        return "NUMPY"

    def admit(self, job: Job, config: Config | None) -> Job:
        if config is not None or job.signature.batch_invariant:
            option = "batch_invariant" if config is None else "config"
            raise ConfigError(
                f"host arrays run on NumPy's BLAS, which cannot obey {option}=: "
                'call it inside `with gm.device("cuda")` or `with gm.device("emulator")`'
            )
        return job

    def load(self, job: Job, launches: LaunchList) -> Executable:
        from gemmery.runtime.numpy import NumPyExecutable  # A program on the GPU never needs it.

        return NumPyExecutable(job)


NUMPY = NumPyBackend()
host_backend: ContextVar[Backend] = ContextVar("gemmery_host_backend", default=NUMPY)


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    token = host_backend.set(backend)
    try:
        yield
    finally:
        host_backend.reset(token)
