"""A batch of outputs, each the product over its own slice of K."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work, batch_work
from gemmery.kernels.schedulers.ends import ENDS, ends_values
from gemmery.kernels.spec import KernelSpec


class Sliced(Scheduler):
    name = "sliced"
    fields: ClassVar[Mapping[str, Any]] = {"ends": ENDS, "partition": "int", "length": "int"}
    cuts_k = True

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        problem, whole = assignment.problem, batch_work(spec, assignment, assignment.problem.batch)
        partition = 0 if problem.ends else problem.product.k_grain(problem.k)
        return Work(
            whole.values | {"ends": ends_values(problem), "partition": partition, "length": problem.k}, whole.items
        )
