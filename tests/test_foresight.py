"""A converted model starts on a whole step's kernels at its first layer, and each is compiled once."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from harness import launches_of, needs_nvrtc, wait_for_the_background

import gemmery as gm
from gemmery.kernels.target import Target
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend
from gemmery.runtime.cuda.ahead import compile_ahead
from gemmery.runtime.cuda.compiler import cubin_of
from gemmery.runtime.hosts import running_on

HOPPER = Target.named("sm_90")


class Listing(Backend):
    """Notes the kernels that it is told of, and runs none."""

    target, gpu = HOPPER, None

    def __init__(self):
        self.foreseen, self.loaded = set(), set()

    def foresee(self, launches):
        self.foreseen |= {launch.source.text() for launch in launches}

    def load(self, job, launches):
        self.loaded |= {launch.source.text() for launch in launches}
        return SimpleNamespace(workspace_bytes=0, run=lambda *_: None)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("mode", ["training", "inference", "autocast"])
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2", "phi3", "qwen3_moe"])
def test_a_steps_kernels_are_foreseen(family, mode, monkeypatch):
    monkeypatch.setattr(Job, "check_ends", lambda *_: None)  # No kernel runs, so none routes.
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from test_convert import tiny

    from gemmery.torch import convert

    model, ids, backend = convert(tiny(family)), torch.randint(2, 64, (4, 50)), Listing()
    model = model if mode == "autocast" else model.bfloat16()
    with running_on(backend), torch.inference_mode(mode == "inference"):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            loss = model(ids, labels=ids).loss
        if mode != "inference":
            loss.backward()
    wait_for_the_background()
    assert backend.loaded and backend.loaded <= backend.foreseen


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_quantised_models_kernels_are_foreseen(family, monkeypatch):
    monkeypatch.setattr(Job, "check_ends", lambda *_: None)
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from checkpoint_files import logits, tiny

    from gemmery.torch import convert

    model, backend = convert(tiny(family), quantize_to="int4"), Listing()
    with running_on(backend):
        logits(model)
    wait_for_the_background()
    assert backend.loaded and backend.loaded <= backend.foreseen


@needs_nvrtc
def test_a_kernel_that_several_threads_want_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    a, op = np.ones((64, 64), np.float16), gm.ops.define("new", cuda="x /* Wanted by many. */", numpy=lambda x: x)
    (launch,), before = launches_of(gm.matmul, a, a.copy(), epilogue=op), gm.cache_info().compiles
    compile_ahead([launch.source] * 2, HOPPER)
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(cubin_of, [launch.source] * 2, [HOPPER] * 2))) == 1
    wait_for_the_background()
    assert gm.cache_info().compiles == before + 1


def test_a_process_that_ends_leaves_its_queue():
    program = """
import time
from gemmery.runtime.cuda import ahead
ahead.cubin_of = lambda source, target: (time.sleep(0.2), print(source))
ahead.compile_ahead(range(10_000), None)
time.sleep(0.5)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=100)
    assert 0 < len(done.stdout.split()) < 5000
