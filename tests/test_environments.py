"""Other compilers, GPUs, drivers and versions of PyTorch than the ones at hand."""

import subprocess
import sys

import numpy as np
import pytest
from harness import assert_exact, integers, needs_nvrtc, wide

import gemmery as gm
from gemmery.kernels import cache
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler, driver

A = np.ones((2, 64), np.float16)


def precompiled(arch, **keywords):
    return gm.precompile(gm.matmul, A, np.ones((64, 64), np.float16), rows=[64], arch=arch, **keywords)


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_88", "sm_103", "sm_110", "sm_121", "sm_122"])
def test_every_gpu_plans_and_compiles_whatever_nvrtc_knows(arch):
    assert precompiled(arch) == 1
    with gm.device("emulator", arch=arch):
        assert (gm.matmul(A, A.T) == 64).all()


@needs_nvrtc
def test_an_older_nvrtc_compiles_for_the_family_or_to_ptx(monkeypatch):
    from cuda.bindings import nvrtc

    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 87, 90, 100]))
    found = {arch: compiler.architecture_for(Target.named(f"sm_{arch}")) for arch in (88, 90, 103, 110, 121)}
    assert found == {88: "sm_86", 90: "sm_90a", 103: "sm_100", 110: "compute_90", 121: "compute_90"}
    assert b".target sm_90" in compiler.compile_text("__global__ void f() {}", Target.named("sm_121"))[0]
    with pytest.raises(gm.DeviceError, match="cu12"):
        compiler.architecture_for(Target.named("sm_70"))


@needs_nvrtc
def test_the_cache_names_the_nvrtc_that_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_loaded_version", lambda: "99.0")
    precompiled("sm_80", epilogue=gm.ops.define("new", cuda="x /* Compiled by another. */", numpy=lambda x: x))
    assert [entry.compiler.split()[1] for entry in cache.entries()] == [compiler.version()]


@needs_nvrtc
def test_a_compiler_that_serialises_wgmma_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_text", lambda *_: (b"cubin", "(C7515) Potential Performance Loss: wgmma"))
    with pytest.warns(UserWarning, match="C7515"):
        precompiled("sm_90", epilogue=gm.ops.define("new", cuda="x /* Serialised. */", numpy=lambda x: x))


def with_torch(program):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", f"import torch, gemmery as gm\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_an_old_pytorch_gets_a_clear_error():
    done = with_torch('torch.__version__ = type(torch.__version__)("2.8.0")\ngm.matmul(torch.ones(2), torch.ones(2))')
    assert "needs PyTorch 2.9 or later, and this is 2.8.0" in done.stderr


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_without_its_private_names(place):
    """PyTorch needs them itself, so they are gone only while gemmery looks for them."""
    program = f"""
import pytest
with pytest.MonkeyPatch.context() as patch:
    for name in ("_cuda_getCurrentRawStream", "_increment_version", "_is_any_autocast_enabled",
                 "_len_torch_dispatch_stack", "_is_tracing"):
        patch.delattr(torch._C, name, raising=False)
    patch.delattr(torch._C._dynamo.guards, "TensorGuards")
    patch.setattr(torch, "Tensor", object)
    import gemmery.interop.torch.internals
a = torch.ones(8, 8, device="{place}", requires_grad=True)
for _ in range(2):
    assert (gm.matmul(a.detach(), a.detach()) == 8).all()
    out = torch.empty_like(a)
    assert (gm.plan(gm.matmul, a.detach(), a.detach())(a.detach(), a.detach(), out=out) == 8).all() and out._version
assert (torch.autograd.grad(gm.matmul(a, a).sum(), a)[0] == 16).all()
assert not torch.autograd.grad(gm.matmul(a, a).sgn().sum(), a)[0].any()
with torch.autocast("{place}", torch.bfloat16):
    assert gm.matmul(a, a).dtype == torch.bfloat16
"""
    done = with_torch(program)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_gpu_without_memory_pools(rng, monkeypatch):
    monkeypatch.setattr(driver.gpu(0), "has_memory_pools", False)
    a = integers(rng, (100, 100), "f16")
    with monkeypatch.context() as patch, gm.device("cuda"):
        patch.setattr(driver.api(), "cuMemPoolCreate", None)
        pool = gm.memory_pool(initial_bytes=1 << 20, max_bytes=1 << 21)
        assert_exact(gm.matmul(a, a), wide(a) @ wide(a))
        with pytest.raises(gm.DeviceError, match="max_bytes"):
            gm.matmul(np.ones((2048, 8), np.float16), np.ones((8, 2048), np.float16))
        assert (pool.live_bytes, pool.reserved_bytes) == (0, 0)
    monkeypatch.undo()
    gm.memory_pool(initial_bytes=0)


@pytest.mark.gpu
def test_a_green_contexts_default_stream_is_the_callers():
    program = """
from cuda.bindings import driver as cuda
from gemmery.runtime.cuda.driver import check
a, b = torch.zeros(512, 512, device="cuda").half(), torch.ones(512, 512, device="cuda").half()
gm.matmul(a, b), torch.cuda._sleep(1), a.add_(0), torch.cuda.synchronize()
everything = check(cuda.cuDeviceGetDevResource(0, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM), "")
part = check(cuda.cuDevSmResourceSplitByCount(1, everything, 0, 32), "")
description = check(cuda.cuDevResourceGenerateDesc(part, 1), "")
green = check(cuda.cuGreenCtxCreate(description, 0, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM), "")
check(cuda.cuCtxPushCurrent(context := check(cuda.cuCtxFromGreenCtx(green), "")), "")
for expected in (512, 1024, 1536):
    torch.cuda._sleep(200_000_000)
    a += 1
    assert (gm.matmul(a, b) == expected).all()
assert int(cuda.cuCtxGetCurrent()[1]) == int(context)
"""
    done = with_torch(program)
    assert done.returncode == 0, done.stderr
