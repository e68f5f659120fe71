"""Checks and times one workload: beside its peers where PyTorch has CUDA, and otherwise alone."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

import gemmery as gm
from gemmery.cli.benchmark.timing import BURST, SUSTAINED, Contender, race, resident_graph, sets_for
from gemmery.cli.benchmark.workloads import Arguments, Workload
from gemmery.cli.problems import kernel_summary
from gemmery.problem.dtypes import dtype_of

OURS, CONTROL = "gemmery", "control"

# Of the norm of the difference, by the output's size. Each is a few roundings' worth, in the peer or in us.
TOLERANCES = {2: 1e-2, 4: 1e-5, 8: 1e-13}
TF32_TOLERANCE = 2e-3


@dataclass
class Result:
    case: str
    kernel: str
    error: float
    right: bool
    microseconds: float
    tflops: float
    peers: dict[str, float] = field(default_factory=dict)
    ratio: float | None = None
    """The best peer's time over ours."""
    control: float | None = None
    """The first peer's time over that of a second copy of it."""
    sustained_ratio: float | None = None

    def compare(self, times: dict[str, float]) -> None:
        """With the first peer first in `times`."""
        self.peers = {name: time for name, time in times.items() if name not in (OURS, CONTROL)}
        self.ratio = min(self.peers.values()) / times[OURS]
        self.control = next(iter(self.peers.values())) / times[CONTROL]


def has_peers() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())


def _result(
    workload: Workload, plan: gm.Plan, keywords: dict[str, Any], result: Any, error: float, microseconds: float
) -> Result:
    size = (result[0] if isinstance(result, list) else result).itemsize
    tolerance = TF32_TOLERANCE if keywords.get("precision") == "tf32" else TOLERANCES[size]
    return Result(
        workload.name,
        kernel_summary(plan),
        error,
        error <= tolerance,
        microseconds,
        workload.flops / microseconds / 1e6,
    )


def operand_sets(workload: Workload) -> list[Arguments]:
    from gemmery.cli.benchmark.peers import TorchArrays

    first = workload.make(TorchArrays())
    call = workload.product.__wrapped__(*first[0], **first[1])  # type: ignore[attr-defined]
    result = workload.product(*first[0], **first[1])
    size = sum(array.nbytes for array in (*call.inputs, *(result if isinstance(result, list | tuple) else [result])))
    return [first, *(workload.make(TorchArrays()) for _ in range(sets_for(size) - 1))]


def beside_peers(workload: Workload, sustained: bool) -> Result:
    from gemmery.cli.benchmark import peers

    peers.release_memory()
    sets = operand_sets(workload)
    runs = {
        name: [make(*operands, **keywords) for operands, keywords in sets]
        for name, make in peers.PEERS[workload.peers].items()
    }
    first = next(iter(runs))
    runs |= {
        CONTROL: runs[first],
        OURS: [functools.partial(workload.product, *operands, **keywords) for operands, keywords in sets],
    }
    result = runs[OURS][0]()
    error = peers.relative_error(result, runs[first][0]())
    contenders: dict[str, Contender] = {name: peers.capture(calls) for name, calls in runs.items()}
    if workload.peers == "grouped":
        contenders["cuBLAS grouped"] = peers.CublasGrouped([operands for operands, _ in sets])

    times = race(contenders, BURST)
    found = _result(
        workload, gm.plan(workload.product, *sets[0][0], **sets[0][1]), sets[0][1], result, error, times[OURS]
    )
    found.compare(times)
    if sustained:
        hot = race({name: contenders[name] for name in (OURS, first)}, SUSTAINED)
        found.sustained_ratio = hot[first] / hot[OURS]
    return found


class HostArrays:
    """Repeats one block of random numbers, since drawing a billion of them takes the host a while."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        block = self._random.standard_normal(min(1_000_003, int(np.prod(shape))), np.float32)
        return np.resize(block.astype(dtype_of(dtype, "dtype").numpy), shape)

    def holding(self, values: Any) -> Any:
        return values


def alone(workload: Workload) -> Result:
    operands, keywords = workload.make(HostArrays())
    with gm.device("cuda"):
        plan, result = gm.plan(workload.product, *operands, **keywords), workload.product(*operands, **keywords)
        with resident_graph(workload.product.__wrapped__(*operands, **keywords)) as graph:  # type: ignore[attr-defined]
            microseconds = race({OURS: graph})[OURS]
    expected = workload.product(*operands, **keywords | {"config": None})
    ours, theirs = (np.concatenate(r, axis=None).astype(np.float64) for r in (result, expected))
    return _result(
        workload, plan, keywords, result, float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)), microseconds
    )


def host_costs() -> dict[str, float]:
    """The host's microseconds for a repeated call, on matrices so small that the GPU keeps up."""
    import torch

    def cost(run: Callable[[int], object], calls: int = 1000) -> float:
        rounds = []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for index in range(calls):
                run(index % 8)
            rounds.append((time.perf_counter() - start) / calls * 1e6)
        return float(np.median(rounds))

    a, b, out = (list(torch.randn(8, 128, 128, device="cuda", dtype=torch.bfloat16)) for _ in range(3))
    plan = gm.plan(gm.matmul, a[0], b[0], out=out[0])
    members = [torch.randn(24, 24, device="cuda", dtype=torch.float64) for _ in range(2000)]
    return {
        "torch.matmul": cost(lambda i: torch.matmul(a[i], b[i])),
        "gm.matmul": cost(lambda i: gm.matmul(a[0], b[0])),
        "gm.matmul, new operands on each call": cost(lambda i: gm.matmul(a[i], b[i])),
        "gm.matmul, bias and gelu": cost(
            lambda i: gm.matmul(a[0], b[0], epilogue=lambda x, y: gm.ops.gelu(x + y), args=(out[0],))
        ),
        "a Plan with out=": cost(lambda i: plan(a[0], b[0], out=out[0])),
        "gm.grouped_matmul, for each of 2000 members": cost(lambda i: gm.grouped_matmul(members, members), 3)
        / len(members),
    }
