"""What calls on PyTorch tensors cost the host: repeated ones, and the first."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec

import torch

import gemmery as gm

_FIRST_CALL = """
import time, torch
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
b = a.clone().T
torch.cuda.synchronize()
import gemmery as gm
start = time.perf_counter()
gm.matmul(a, b)
print(time.perf_counter() - start)
"""
_FIRST_STEP = """
import time, torch
from gemmery.cli.benchmark import models
model, ids = models.build(models.MODELS["BERT-base"], "cuda"), torch.randint(1, 999, (32, 128), device="cuda")
step = models.job_of("train", model, ids, torch.optim.AdamW(model.parameters(), fused=True))
step()  # PyTorch's own first step is not ours to count.
torch.cuda.synchronize()
start = time.perf_counter()
models.convert(model)
step()
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
_IMPORT = "import time; start = time.perf_counter(); import gemmery; print(time.perf_counter() - start)"


def _microseconds(run: Callable[[int], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(calls):
        run(index % 8)
    return (time.perf_counter() - start) / calls * 1e6


def repeated_calls() -> dict[str, float]:
    """In microseconds, on matrices so small that the GPU keeps up. They take turns, so a noisy moment hits all."""
    a, b, out = (list(torch.randn(8, 128, 128, device="cuda", dtype=torch.bfloat16)) for _ in range(3))
    plan = gm.plan(gm.matmul, a[0], b[0], out=out[0])
    members = [torch.randn(24, 24, device="cuda", dtype=torch.float64) for _ in range(2000)]
    runs: dict[str, Callable[[int], object]] = {
        "torch.matmul": lambda i: torch.matmul(a[0], b[0]),
        "gm.matmul": lambda i: gm.matmul(a[0], b[0]),
        "gm.matmul, new operands on each call": lambda i: gm.matmul(a[i], b[i]),
        "gm.matmul, bias and gelu": lambda i: gm.matmul(
            a[0], b[0], epilogue=lambda x, y: gm.ops.gelu(x + y), args=(out[0],)
        ),
        "a Plan with out=": lambda i: plan(a[0], b[0], out=out[0]),
    }
    rounds = [
        {name: _microseconds(run, 500) for name, run in runs.items()}
        | {
            "gm.grouped_matmul, for each of 2000 members": _microseconds(
                lambda i: gm.grouped_matmul(members, members), 2
            )
            / 2000
        }
        for _ in range(15)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def first_calls() -> dict[str, float]:
    """In microseconds, each in a new process. NVRTC's own cache is off."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"GEMMERY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        programs = {"first call, empty cache": _FIRST_CALL, "first call, warm disk": _FIRST_CALL, "import": _IMPORT}
        if find_spec("transformers"):
            programs["convert BERT-base and train one step, empty cache"] = _FIRST_STEP
        return {
            name: 1e6 * float(subprocess.check_output([sys.executable, "-c", program], env=environment))
            for name, program in programs.items()
        }
