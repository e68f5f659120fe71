"""A first call: on a cold cache, in a new thread, and in a forked child."""

import subprocess
import sys

import pytest
from harness import assert_exact, integers, needs_nvrtc, wide

import gemmery as gm

DEVICES = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
PRODUCT = """
import os, sys, numpy as np, gemmery as gm

def product():
    with gm.device(sys.argv[1]):
        return int(gm.matmul(np.ones((8, 7), "f2"), np.ones((7, 8), "f2"))[3, 3])
"""


def printed_by(program, device):
    command = [sys.executable, "-c", PRODUCT + program, device]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_adding_in_place_on_a_cold_cache_adds_once(backend, rng, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    unseen = gm.ops.define("unseen", cuda="x /* In no other test's kernel. */", numpy=lambda x: x)
    a, c = integers(rng, (16, 4096), "f16", limit=1), integers(rng, (16, 16), "f32")
    expected, compiles = wide(a) @ wide(a).T + wide(c), gm.cache_info().compiles
    backend.matmul(a, a.T, c=c, out=c, epilogue=unseen)
    assert_exact(c, expected)
    assert (gm.cache_info().compiles > compiles) == (backend.name != "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_import_then_fork_then_call(device):
    program = """
if os.fork() == 0:
    os._exit(product())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert printed_by(program, device) == ["7"]


@pytest.mark.parametrize("device", DEVICES)
def test_first_calls_from_new_threads_at_once(device):
    program = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    print(*pool.map(lambda _: product(), range(4)), product())
"""
    assert printed_by(program, device) == ["7"] * 5


@pytest.mark.gpu
def test_a_thread_without_a_context_is_left_without_one():
    program = """
from cuda.bindings import driver
print(product(), product(), int(driver.cuCtxGetCurrent()[1]))
"""
    assert printed_by(program, "cuda") == ["7", "7", "0"]


@needs_nvrtc
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can ask a loaded library")
def test_a_loaded_nvrtc_finds_the_same_cached_kernel_without_its_bindings(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    look_up = """
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.upload import Packed, upload
from gemmery.kernels.target import Target
from gemmery.runtime.cuda.compiler import cubin_of
upload(Packed(bytearray(16)), launches := LaunchList())
cubin_of(launches.in_order[0].source, Target.named("sm_90"))
print(gm.cache_info().compiles, "cuda.bindings.nvrtc" in sys.modules)
"""
    library = pytest.importorskip("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
    assert printed_by(look_up, "cpu") == ["1", "True"]
    assert printed_by(f"import ctypes; ctypes.CDLL({library!r})" + look_up, "cpu") == ["0", "False"]


def test_importing_loads_nothing_slow():
    program = "print(*{'torch', 'jax', 'cupy', 'cuda', 'ml_dtypes', 'rich', 'typer'} & set(sys.modules))"
    assert printed_by(program, "cpu") == []


def test_planning_a_plain_product_for_hopper_loads_no_rare_part():
    pytest.importorskip("torch")
    program = """
import torch
from gemmery.api.products import call_of
from gemmery.interop import describe
from gemmery.kernels.target import Target
from gemmery.runtime.request import validate
from gemmery.selection.select import emit, select
a, b = torch.empty(2, 256, 256, dtype=torch.bfloat16)
job = validate(describe(call_of("test", gm.matmul, (a, b), {}), "test"))
emit(job, select(job, None, Target.named("sm_90")))
print(*sys.modules)
"""
    rare = (
        *("blas", "formats", "reduce", "api.devices", "api.plans", "api.precompiling", "api.quantizing", "api.tuning"),
        *("interop.gradients", "expr.derivative", "runtime.numpy", "runtime.cuda.pool", "runtime.emulator"),
        *("kernels.mainloops.multistage", "kernels.mainloops.mixed.spec", "kernels.routines"),
        *("kernels.schedulers.grouped", "kernels.epilogue.fold_sink", "problem.products.ragged"),
        *("kernels.epilogue.quantize_sink", "problem.quantized", "runtime.scaled_results"),
    )
    assert not {f"gemmery.{name}" for name in rare} & set(printed_by(program, "cpu"))


def test_every_public_name_is_listed_before_its_first_use():
    program = "print(*set(gm.__all__) - set(dir(gm)), *(name for name in gm.__all__ if not hasattr(gm, name)))"
    assert printed_by(program, "cpu") == []
    assert not hasattr(gm, "matmult")


@pytest.mark.parametrize(
    "expression",
    [
        "gm.matmul(a, a, epilogue=lambda s: gm.reduce.sum(s))",
        "gm.matmul(gm.quantize(a.detach()), gm.quantize(a.detach()), out_dtype=a.dtype)",
        "gm.matmul(a.detach(), a.detach(), epilogue=lambda s: gm.quantize(s, block=(1, 128))).scale",
        "gm.ragged_matmul(a, a[None], torch.tensor([8]))",
        "gm.partitioned_matmul(a, a, 2)",
    ],
)
def test_a_first_use_may_be_inside_a_compiled_function(expression):
    pytest.importorskip("torch")
    program = f"""
import torch
function, a = lambda a: {expression}, torch.ones(8, 8, requires_grad=True)
print(torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(a), function(a)))
"""
    assert printed_by(program, "cpu") == ["True"]
