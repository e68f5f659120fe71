"""What every back end offers. Back ends are given launches and addresses, and never plan or allocate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol

from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import Target
from gemmery.problem.job import Job

if TYPE_CHECKING:
    from gemmery.runtime.cuda.driver import Gpu


class Executable(Protocol):
    workspace_bytes: int

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        """`addresses` has one entry for each of the job's buffers, then one for the workspace."""


class Backend(ABC):
    if TYPE_CHECKING:

        @property
        def target(self) -> Target | None:
            """None where no kernel of ours runs."""

        @property
        def gpu(self) -> Gpu | None: ...

    def admit(self, job: Job, config: Config | None) -> Job:
        """The job as its kernels will see it. Raises for what this back end cannot do."""
        return job

    def foresee(self, launches: LaunchList) -> None:  # noqa: B027
        """It may start compiling these, in the background."""

    @abstractmethod
    def load(self, job: Job, launches: LaunchList) -> Executable:
        """Compiles what is not in the cache."""
