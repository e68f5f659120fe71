"""What a back end needs to run a call: launches in order, and the size of their scratch memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from gemmery.arithmetic import round_up
from gemmery.codegen.schema import Address, Packed
from gemmery.codegen.source import Source
from gemmery.planning.select import Choice
from gemmery.problem.view import WORKSPACE

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Launch:
    source: Source
    params: Packed
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@dataclass
class Schedule:
    launches: list[Launch] = field(default_factory=list)
    workspace_bytes: int = 0
    products: list[tuple[Choice, Launch]] = field(default_factory=list)
    """The launches that multiply, as opposed to those that pack, upload or reduce."""

    def reserve(self, size: int) -> Address:
        address = Address(WORKSPACE, self.workspace_bytes)
        self.workspace_bytes += round_up(size, _WORKSPACE_ALIGNMENT)
        return address
