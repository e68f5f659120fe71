"""Every kind of problem in every command, and in gm.precompile."""

import json

import numpy as np
import pytest
from harness import NO_GPU, job_of, needs_nvrtc
from kinds import KINDS, LARGE, SIZE, options_of, sizes_of

import gemmery as gm
from gemmery.api.precompiling import sources_of, sources_over
from gemmery.cli import cache, explain
from gemmery.cli.description import Arguments, Description
from gemmery.cli.problems import Size
from gemmery.kernels.target import Target
from gemmery.selection import store

H100 = Target.named("sm_90")


def words_of(kind, size=SIZE):
    return [*map(str, sizes_of(kind, size)), *options_of(kind)]


@pytest.mark.parametrize("kind", KINDS)
def test_profile(gemmery, kind):
    status, printed = gemmery("profile", *words_of(kind), "--layout", "tn,nt", "--device", "cpu", "--json")
    assert status == 0, printed
    assert [(row["verdict"], row["tflops"] > 0) for row in json.loads(printed)["problems"]] == [("pass", True)] * 2


@pytest.mark.parametrize("kind", ["symmetric", "gathered-experts", "argmax", "quantize", "int4", "complex"])
def test_profile_fails_on_a_wrong_result(gemmery, monkeypatch, kind):
    def negated(self):
        return self.product(*self.operands, **self.keywords, alpha=-1.0)

    monkeypatch.setattr(Arguments, "run", negated)
    status, printed = gemmery("profile", *words_of(kind), "--device", "cpu", "--no-time")
    assert (status, "FAIL" in printed) == (1, True)


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("gram", "triangular"),
        ("gathered-experts", "ragged_rows"),
        ("logsumexp", "gemmery_finish"),
        ("nvfp4", "mainloop='mixed'"),
        ("complex", "4096x4096x8192 float64 with 2 Bs"),
        ("int4-group", "2 product kernels"),
        ("emulated-f64", "gemmery_residues"),
    ],
)
def test_explain(gemmery, monkeypatch, kind, shown):
    monkeypatch.setattr(explain, "_registers", lambda *_: "not compiled")
    status, printed = gemmery("explain", *words_of(kind, LARGE), "--arch", "sm_90")
    assert (status, shown in printed) == (0, True), printed


def test_explain_allocates_no_array(gemmery):
    status, printed = gemmery("explain", "1000000x1000000x1000000", "--weights", "int4", "--arch", "sm_90", "--source")
    assert (status, "gemmery_mixed" in printed) == (0, True)


@pytest.mark.parametrize("kind", ["gram-scaled", "gathered-experts", "swiglu-quantize", "nvfp4", "emulated-f32"])
def test_precompile_finds_the_kernels_of_each_m(kind):
    description, rows = Description(**KINDS[kind]), [1, 129, 4096]

    def job(m):
        return description.arguments([Size(m, m if description.is_square else 1024, 2048)], "tn").job()

    assert sources_over(job(1024), rows, None, H100) >= sources_of(map(job, rows), None, H100)


def test_precompile_varies_the_index_of_a_gathered_b_with_a_symmetric_result():
    x = np.empty((50, 256), np.float16)

    def job(m):
        picked = gm.Gathered(x, np.empty(m, np.int32))
        return job_of(gm.matmul, picked, picked.T, symmetric=True)

    assert sources_over(job(8), [300], None, H100) == sources_of([job(300)], None, H100)
    with pytest.raises(gm.ConfigError, match="a 4-bit b fixes it"):
        sources_over(job_of(gm.matmul, x, gm.quantize(x, "int4").T, symmetric=True), [300], None, H100)


@needs_nvrtc
def test_the_cache_is_filled_for_what_a_program_calls(gemmery, monkeypatch, tmp_path):
    compiled = set()
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compile_all", lambda sources, *_: compiled.update(sources) or len(compiled))
    options = "--rows 1,300 --arch sm_90 --dtype f16 --weights int4 --epilogue bias"
    assert gemmery("cache", "compile", "256x512", *options.split())[0] == 0
    weight, bias = gm.quantize(np.zeros((256, 512), np.float16), "int4"), np.zeros(256, np.float16)
    xs = np.zeros((1, 512), np.float16), np.zeros((300, 512), np.float16)
    jobs = [job_of(gm.matmul, x, weight.T, epilogue=lambda s, bias: s + bias, args=(bias,)) for x in xs]
    assert compiled == sources_of(jobs, None, H100)


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({"dtype": "e4m3", "scales": "1x128,128x128"}, ("e4m3", (1, 128)), ("e4m3", (128, 128))),
        ({"dtype": "e4m3", "scales": "tensor,row"}, ("e4m3", None), ("e4m3", (1, None))),
        ({"dtype": "f16", "weights": "int8"}, None, ("int8", (1, None))),
        ({"dtype": "f16", "weights": "int4", "scales": "1x32"}, None, ("int4", (1, 32))),
        ({"dtype": "f16", "weights": "nvfp4"}, None, ("nvfp4", None)),
    ],
)
def test_what_the_command_tunes_serves_operands_from_quantize(options, a, b):
    x, w = np.ones((200, 384), np.float16), np.ones((144, 384), np.float16)
    x, w = (gm.quantize(array, how[0], block=how[1]) if how else array for array, how in ((x, a), (w, b)))
    jobs = Description(**options).arguments([Size(200, 144, 384)], "tn").job(), job_of(gm.matmul, x, w.T)
    described, real = (store.Entry.of("GPU", H100, job, gm.Config()).problem for job in jobs)
    assert described == real


@pytest.mark.parametrize("command", ["explain 8x8x8", "profile 8x8x8", "tune 8x8x8", "cache compile 8x8 --rows 8"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epilogue print(1)", "must be one of none, add"),
        ("--weights int3", "int4, mxfp4, nvfp4"),
        ("--weights int4 --dtype f32", "f16 or bf16"),
        ("--weights int4 --b-dtype f16", "leave --b-dtype out"),
        ("--weights int8 --scales row,row", "which is B's"),
        ("--scales 1x64", "tensor, row, 1x128"),
        ("--gathered --scales row", "scale B alone"),
        ("--gathered --batch 2", "one matrix"),
        ("--gram --weights int8", "makes B of A"),
        ("--multiple 8", "--partitions"),
    ],
)
def test_every_command_refuses_alike(gemmery, command, options, message):
    status, printed = gemmery(*command.split(), *options.split())
    assert (status, message in printed) == (1, True), printed


@pytest.mark.skipif(not NO_GPU, reason="there is a GPU")
def test_tune_needs_a_gpu(gemmery):
    assert gemmery("tune", *words_of("complex")) == (1, f"error: {NO_GPU}")
