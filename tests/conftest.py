import os
import sys

import numpy as np
import pytest
from harness import NO_GPU, Backend
from hypothesis import HealthCheck, settings
from libraries import Library

from gemmery.cli.main import main
from gemmery.lowbit import array_ops

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=["emulator", CUDA])
def kernels(request):
    """The back ends that run kernels."""
    return Backend(request.param)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Of PyTorch's tensors."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


@pytest.fixture(
    params=["numpy", "torch-cpu", "jax", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("torch-cuda", "cupy"))]
)
def library(request):
    return Library(request.param)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(array_ops.ArrayOps, "slab", 1)
    monkeypatch.setattr(array_ops, "HOST_SLAB", 1)


@pytest.fixture
def gemmery(monkeypatch, capsys):
    """Gives the exit status, and what was printed."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["gemmery", *words])
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed, code = capsys.readouterr(), exit_info.value.code
        return (1, code) if isinstance(code, str) else (code, printed.out + (printed.err if code else ""))

    return call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if NO_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=NO_GPU))


def pytest_addoption(parser):
    parser.addoption("--large-models", action="store_true", help="Convert and load models of ten times the usual size.")
    parser.addoption("--every-variant", action="store_true", help="Run every candidate kernel on the emulator.")
