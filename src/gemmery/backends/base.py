"""What every back end offers. Back ends work on addresses, and never allocate a caller's memory."""

from __future__ import annotations

from typing import Protocol

from gemmery.codegen.launch import Schedule
from gemmery.planning.config import Config
from gemmery.problem.build import Job


class Executable(Protocol):
    workspace_bytes: int

    @property
    def schedule(self) -> Schedule | None:
        """None where no kernel of ours runs."""

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        """`addresses` has one entry for each of the job's buffers, then one for the workspace."""


class Backend(Protocol):
    def prepare(self, job: Job, config: Config | None) -> Executable:
        """Plans and compiles. Every refusal comes from here."""
