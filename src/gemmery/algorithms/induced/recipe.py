"""The launches of an induced algorithm, with their cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from gemmery.algorithms.induced.workspace import Slot, bytes_of
from gemmery.kernels.cost import Constants
from gemmery.kernels.gate import gated
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.problem import Problem
from gemmery.problem.view import View

MAX_WORKSPACE = 4 << 30
_LEFT_FOR_PRODUCTS = 32
"""The partial sums of split tiles may take one part in so many."""


class Chosen(Protocol):
    cycles: float

    @property
    def spec(self) -> KernelSpec: ...

    def emit(self, launches: LaunchList) -> None: ...


Kernel = TypeVar("Kernel", bound=Chosen)


@dataclass
class Recipe(Generic[Kernel]):
    choose: Callable[[Problem], Kernel]
    constants: Constants
    launches: LaunchList = field(default_factory=LaunchList)
    products: list[Kernel] = field(default_factory=list)
    cycles: float = 0

    @property
    def room(self) -> int:
        """The bytes that may still be reserved."""
        return MAX_WORKSPACE - MAX_WORKSPACE // _LEFT_FOR_PRODUCTS - self.launches.in_use

    def placed(self, view: View) -> View:
        """Reserves the workspace for a view of it."""
        return self.slot(view).place(view)

    def slot(self, largest: View) -> Slot:
        return Slot(self.launches.reserve(bytes_of(largest)).offset)

    def run(self, launch: Launch, traffic: float = 0) -> None:
        """A helper kernel that reads and writes so many bytes."""
        self.launches.append(launch)
        self.cycles += self.constants.packing.launch + traffic / self.constants.packing.rate

    def multiply(self, problem: Problem) -> None:
        for part in problem.simplified():
            self.products.append(chosen := self.choose(part))
            self.cycles += chosen.cycles
            with self.launches.reusing():
                chosen.emit(self.launches)

    @contextmanager
    def only_if(self, flag: Address, wanted: bool) -> Iterator[None]:
        """The GPU cancels the launches that are added inside, unless the flag is as wanted."""
        in_order, first = self.launches.in_order, len(self.launches.in_order)
        with self.launches.reusing():
            yield
        in_order[first:] = [gated(launch, flag, wanted) for launch in in_order[first:]]
