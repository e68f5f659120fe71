"""Checks and times one workload: beside its peers where PyTorch has CUDA, and otherwise alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

import gemmery as gm
from gemmery.api.tuning import on_gpu
from gemmery.cli.benchmark.workloads import Arguments, Workload, quantize_weight
from gemmery.cli.problems import config_summary
from gemmery.kernels.source import Source
from gemmery.problem.dtypes import dtype_of
from gemmery.runtime.cuda import tuner
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.cuda.timing import BURST, SUSTAINED, Contender, race, sets_for
from gemmery.selection.select import emit, select

OURS, CONTROL, TUNED = "gemmery", "control", "tuned"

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
    gigabytes_per_second: float | None = None
    """Counting each array once."""
    peak: str | None = None
    """The type whose highest rate bounds it."""
    peers: dict[str, float] = field(default_factory=dict)
    ratio: float | None = None
    """The best peer's time over ours."""
    control: float | None = None
    """The first peer's time over that of a second copy of it."""
    sustained_ratio: float | None = None
    sustained_control: float | None = None
    tuned_kernel: str | None = None
    over_tuned: float | None = None
    """Our time over that of the tuner's choice."""

    def compare(self, times: dict[str, float]) -> None:
        """With the first peer first in `times`."""
        self.peers = {name: time for name, time in times.items() if name not in (OURS, CONTROL, TUNED)}
        self.ratio = min(self.peers.values()) / times[OURS]
        self.control = next(iter(self.peers.values())) / times[CONTROL]


def has_peers() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())


def sources_of(workloads: Iterable[Workload], tunes: bool) -> list[Source]:
    """What they will need, so that it can be compiled in parallel first."""
    lists, target = [], gpu(0).target
    for workload in workloads:
        job, asked = workload.job(), workload.call().config or gm.Config()
        lists.append(emit(job, select(job, asked, target)))
        lists += [*tuner.candidates(job, asked, target).values(), tuner.reference(job, target)] if tunes else []
    return [launch.source for launches in lists for launch in launches]


def _bytes(workload: Workload) -> int:
    return sum(math.prod(view.shape) * view.dtype.size for view in workload.job().views())


def _result(workload: Workload, arguments: Arguments, error: float, microseconds: float) -> Result:
    call = workload.call(arguments)
    job, device = on_gpu(call)
    choice = select(job, call.config, device.target, device.name)[0]
    operands, out = choice.spec.operands, choice.spec.epilogue.outs[0]
    right = error <= (TF32_TOLERANCE if job.signature.precision == "tf32" else TOLERANCES[out.dtype.size])
    peak = "tf32" if operands.tf32 else {1: "fp8", 2: "bf16", 4: "f32", 8: "f64"}[operands.a.element.size]
    rates = workload.flops / microseconds / 1e6, _bytes(workload) / microseconds / 1e3
    return Result(workload.name, config_summary(choice.config), error, right, microseconds, *rates, peak)


def beside_peers(workload: Workload, sustained: bool, tunes: bool) -> Result:
    from gemmery.cli.benchmark import peers

    def ours(**more: Any) -> list[peers.Run]:
        return [functools.partial(workload.product, *operands, **keywords | more) for operands, keywords in sets]

    peers.release_memory()
    sets = [workload.make(peers.TorchArrays()) for _ in range(sets_for(_bytes(workload)))]
    runs = {
        name: [make(*operands, **keywords) for operands, keywords in sets]
        for name, make in peers.peers_of(workload.peers, sets[0][0]).items()
    }
    first = next(iter(runs))
    runs |= {CONTROL: runs[first], OURS: ours()}
    error = peers.relative_error(runs[OURS][0](), runs[first][0]())
    call = workload.call(sets[0])
    best = tuner.search(workload.job(sets[0]), call.config or gm.Config(), call.numbers, gpu(0)) if tunes else None
    if best and best.config != best.default:
        runs[TUNED] = ours(config=best.config)
    contenders: dict[str, Contender] = {name: peers.capture(calls) for name, calls in runs.items()}
    if workload.peers == "grouped":
        contenders["cuBLAS grouped"] = peers.CublasGrouped([operands for operands, _ in sets])

    times = race(contenders, BURST)
    found = _result(workload, sets[0], error, times[OURS])
    found.compare(times)
    if best:
        found.tuned_kernel, found.over_tuned = config_summary(best.config), times[OURS] / times.get(TUNED, times[OURS])
    if sustained:
        hot = race({name: contenders[name] for name in (OURS, first, CONTROL)}, SUSTAINED)
        found.sustained_ratio, found.sustained_control = hot[first] / hot[OURS], hot[first] / hot[CONTROL]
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

    def quantized(self, shape: tuple[int, ...], format: str) -> Any:
        return quantize_weight(self.normal(shape, "bf16"), format)


def alone(workload: Workload) -> Result:
    operands, keywords = arguments = workload.make(HostArrays())
    expected = workload.product(*operands, **keywords | {"config": None, "batch_invariant": False})
    with gm.device("cuda"):
        result = workload.product(*operands, **keywords)
        ours, theirs = (np.concatenate(r, axis=None).astype(np.float64) for r in (result, expected))
        error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        call = workload.call(arguments)
        return _result(workload, arguments, error, tuner.microseconds_of(*on_gpu(call), call.config, call.numbers))
