"""Dense and batched products."""

from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work, batch_work
from gemmery.kernels.spec import KernelSpec


class Dense(Scheduler):
    name = "dense"
    options = frozenset({"prefetch"})
    knows_first_tile = True

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        return batch_work(spec, assignment, assignment.problem.batch)
