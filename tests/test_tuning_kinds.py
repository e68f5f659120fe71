"""The tuner on every kind of problem. Without a GPU, its scratch buffers lie on the host and the emulator runs them."""

import ctypes
import json
import math
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from harness import guarded, job_of
from kinds import KINDS, LARGE, SIZE, arguments_of, options_of, sizes_of

import gemmery as gm
from gemmery.cli.description import Arguments, Description
from gemmery.cli.problems import Size
from gemmery.kernels.target import Target
from gemmery.lowbit.packing import unpack
from gemmery.runtime import stand_ins
from gemmery.runtime.cuda import scratch, tuner
from gemmery.runtime.emulator.backend import EmulatorBackend
from gemmery.runtime.memo import MEMO
from gemmery.selection import induced, store
from gemmery.selection.select import emit, select

H100 = Target.named("sm_90")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "store_directory", lambda: tmp_path)
    yield tmp_path
    MEMO.forget()


@pytest.fixture
def few_candidates(monkeypatch):
    """Emulation is taken at any size, so that its problems can be small."""
    monkeypatch.setattr(tuner, "CANDIDATES", 1)
    monkeypatch.setattr(induced, "GAIN", math.inf)


def act_order():
    weight = gm.quantize(np.zeros((48, 256), np.float16), "int4")
    return Arguments(gm.matmul, (guarded((20, 256), "f16"), replace(weight, order=np.zeros(256, np.int32)).T), {})


def fixed_scale():
    def epilogue(s, scale):
        return gm.quantize(s, "int8", scale=scale, with_transpose=True)

    operands = guarded((40, 64), "f16"), guarded((64, 48), "f16", "n")
    return Arguments(gm.matmul, operands, {"epilogue": epilogue, "args": (guarded((40, 1), "f32"),)})


def hermitian():
    z = guarded((72, 80), "c64")
    return Arguments(gm.matmul, (z, gm.Mapped(z.T, gm.ops.conj)), {})


OTHERS = {
    "act-order": act_order,
    "fixed-scale": fixed_scale,
    "hermitian": hermitian,
    "streaming": lambda: arguments_of("unequal", Size(2, 144, 384), config=gm.Config(mainloop="streaming")),
    "cluster": lambda: arguments_of("gathered", config=gm.Config(combiner="cluster")),
}


def arguments_for(kind):
    return OTHERS[kind]() if kind in OTHERS else arguments_of(kind, Size(64, 64, 512) if "emulated" in kind else SIZE)


def filled(arguments, exact=True):
    stand_ins.fill(arguments.job(), [array.ctypes.data for array in arguments.call().inputs], exact)
    return arguments.operands


@pytest.fixture
def emulated_gpu(monkeypatch):
    """All kernels seem equally fast, so the default wins."""
    backend, memory, jobs = EmulatorBackend(Target.named("sm_90", 4), 0), [], []

    def copy(to, source, size, stream):
        ctypes.memmove(to, source, size)
        return (0,)

    def clear(to, byte, size, stream):
        ctypes.memset(to, byte, size)
        return (0,)

    def allocate(size):
        memory.append(guarded((size,), "i8"))
        return memory[-1].ctypes.data

    @contextmanager
    def scratch_for(job, gpu, workspace_bytes):
        yield scratch.Scratch(job, allocate, workspace_bytes, 2)

    copies = dict.fromkeys(("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"), copy)
    monkeypatch.setattr(scratch, "api", lambda: SimpleNamespace(**copies, cuMemsetD8Async=clear))
    monkeypatch.setattr(scratch, "check", lambda *_: None)
    monkeypatch.setattr(scratch, "drain", lambda: None)
    monkeypatch.setattr(scratch, "graph_of", lambda kernel, *_: nullcontext(kernel))
    monkeypatch.setattr(tuner, "scratch_for", scratch_for)
    monkeypatch.setattr(tuner, "compile_all", lambda *_: None)
    monkeypatch.setattr(tuner, "CudaExecutable", lambda _, launches: backend.load(jobs[-1], launches))
    monkeypatch.setattr(tuner, "race", lambda graphs, _: dict.fromkeys(graphs, 1.0))

    def search(arguments):
        call = arguments.call()
        jobs.append(arguments.job())
        return tuner.search(jobs[-1], call.config or gm.Config(), call.numbers, backend)

    return SimpleNamespace(search=search, target=backend.target)


@pytest.mark.parametrize("kind", [*KINDS, *OTHERS])
def test_candidates_agree_with_the_reference_on_the_emulator(request, emulated_gpu, few_candidates, kind):
    if kind not in ("gathered-k", "int4-group") and not request.config.getoption("--every-variant"):
        pytest.skip("needs --every-variant")
    arguments = arguments_for(kind)
    outcome, job, asked = emulated_gpu.search(arguments), arguments.job(), arguments.call().config
    default = select(job, asked, emulated_gpu.target)
    assert outcome.config == default[0].config
    assert [each.config for each in select(job, outcome.kept, emulated_gpu.target)] == [each.config for each in default]


@pytest.mark.parametrize("kind", ["gram", "gathered-experts", "quantize", "mxfp4", "complex", "emulated-f64"])
def test_a_kept_candidate_runs_the_kernels_that_were_timed(monkeypatch, kind):
    monkeypatch.setattr(tuner, "CANDIDATES", 4)
    job = Description(**KINDS[kind]).arguments(sizes_of(kind, LARGE), "tn").job()
    found = tuner.candidates(job, gm.Config(), H100)
    assert len(found) >= 4
    for config, launches in found.items():
        store.Entry.of("GPU", H100, job, gm.Config()).write(config, 1, 1)
        kept = emit(job, select(job, None, H100, "GPU"))
        assert [each.source.text() for each in kept] == [each.source.text() for each in launches]


def test_each_kind_has_a_result_of_its_own():
    jobs = [arguments_for(kind).job() for kind in (*KINDS, "act-order", "fixed-scale", "hermitian")]
    assert len({store.Entry.of("GPU", H100, job, gm.Config()).path for job in jobs}) == len(jobs)


def test_an_emulated_product_is_checked_against_the_native_one():
    job = Description(**KINDS["emulated-f64"]).arguments([LARGE], "tn").job()
    assert [launch.source.name.split("_")[1:3] for launch in tuner.reference(job, H100)] == [["simt", "f64"]]


@pytest.mark.parametrize("exact", [True, False])
def test_stand_ins_are_values_that_a_call_could_have(exact):
    a, _, ends = filled(arguments_of("gathered-k"), exact)
    assert 0 <= a.index.min() < 10 and 90 < a.index.max() < 100
    assert (np.diff(ends, prepend=0) > 0).all() and ends[-1] == SIZE.k
    a, b, _ = filled(arguments_of("block-scales"), exact)
    assert set(a.scale.ravel()) == set(b.scale.ravel()) == {0.5, 1, 2}
    for kind in ("int4", "mxfp4", "nvfp4"):
        weight = filled(arguments_of(kind), exact)[1]
        assert len(np.unique(unpack(weight).codes)) == 16 and 4 < np.abs(gm.dequantize(weight)).max() < 16
    assert sorted(filled(act_order(), exact)[1].order) == list(range(256))
    filled(arguments := fixed_scale(), exact)
    assert (arguments.keywords["args"][0] > 0).all()


def test_stand_ins_follow_any_strides():
    index, x = guarded((60,), "i64")[::-3], guarded((7, 64), "f16")
    weight = gm.quantize(np.zeros((3, 40, 64), np.float16), "mxfp4")
    data = guarded((3, weight.data[0].size + 32), "i8")[:, :-32].reshape(weight.data.shape)
    operands = gm.Gathered(x, index), replace(weight, data=data).mT, guarded((6,), "i32")[::-2]
    _, weight, ends = filled(Arguments(gm.ragged_matmul, operands, {}))
    assert index.min() >= 0 and index.max() < 7
    assert (np.diff(ends) > 0).all() and ends[-1] == 20
    assert (unpack(weight).scales == 127).all()


@pytest.mark.parametrize(
    ("epilogue", "is_mapped", "tolerated"),
    [
        (lambda s: (s, gm.reduce.sum(s)), False, [False, True]),
        (lambda s: (gm.reduce.max(s), gm.reduce.argmax(s), gm.reduce.logsumexp(s)), False, [False, False, True]),
        (lambda s: (s, gm.reduce.argmax(s)), True, [True, True]),
    ],
)
def test_only_inexact_outputs_may_differ(epilogue, is_mapped, tolerated):
    x = np.ones((4, 4), np.float32)
    job = job_of(gm.matmul, gm.Mapped(x, gm.ops.tanh) if is_mapped else x, x.copy(), epilogue=epilogue)

    def outputs(changed=None, value=1000):
        arrays = (
            np.full(x.shape, value if i == changed else 1000, x.dtype.numpy) for i, x in enumerate(job.members[0].outs)
        )
        return [array.ravel().view(np.uint8) for array in arrays]

    assert [stand_ins.agree(job, outputs(i, 1001), outputs()) for i in range(job.outputs)] == tolerated
    assert not stand_ins.agree(job, outputs(0, 1100), outputs())


ON_GPU = [
    "gram-scaled",
    "gathered-experts",
    "logsumexp",
    "swiglu-quantize",
    "int4",
    "mxfp4",
    "nvfp4",
    "int8-weights",
    "fp8-weights",
    "block-scales",
    "complex",
    "streaming",
    "cluster",
    "emulated-f64",
]
WITH_A_RIVAL = ("gathered-experts", "swiglu-quantize", "nvfp4", "complex", "cluster", "emulated-f64")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_GPU)
def test_each_kind_is_tuned(few_candidates, monkeypatch, directory, kind):
    """Each candidate costs a compile, so only some kinds have a rival to their default."""
    monkeypatch.setattr(tuner, "CANDIDATES", 2 if kind in WITH_A_RIVAL else 1)
    product, operands, keywords = arguments_for(kind)
    with gm.device("cuda"):
        best = gm.tune(product, *operands, **keywords)
        assert gm.plan(product, *operands, **keywords).config == best
    assert len(list(directory.iterdir())) == 1


@pytest.mark.gpu
def test_the_commands_tune_and_time_a_4_bit_weight(gemmery, few_candidates, directory):
    words = [str(SIZE), *options_of("int4"), "--json"]
    (tuned,) = json.loads(gemmery("tune", *words)[1])["problems"]
    (row,) = json.loads(gemmery("profile", *words)[1])["problems"]
    assert (row["verdict"], row["config"], row["microseconds"] > 0) == ("pass", tuned["config"], True)
