"""The tuner, and the store that keeps its results."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import Backend, Keeping, assert_exact, holding, integers, job_of, wide

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.interop.numpy import ARRAYS
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import tuner
from gemmery.runtime.hosts import running_on
from gemmery.runtime.memo import MEMO, Memo
from gemmery.runtime.pipeline import look_up
from gemmery.selection import store
from gemmery.selection.select import emit, select

H100 = SimpleNamespace(name="NVIDIA H100 80GB HBM3", target=Target.named("sm_90"))
UNUSUAL = gm.Config(mainloop="mma", tile=(32, 64, 64), warps=(2, 2, 1), split_k=2)
VERSION_1 = Path(__file__).parent / "data" / "tuning-1"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "store_directory", lambda: tmp_path / "tuning")
    yield tmp_path / "tuning"
    MEMO.forget()


def job(m=256, dtype="f16", **keywords):
    a = holding(np.ones((m, 512)), dtype)
    return job_of(gm.matmul, a, holding(np.ones((512, 128)), dtype, "n"), **keywords)


def chosen(job, config=None, gpu=H100):
    return select(job, config, gpu.target, gpu.name)[0].config


def keep(job, config=UNUSUAL, asked=None):
    entry = store.Entry.of(H100.name, H100.target, job, asked or gm.Config())
    entry.write(config, 1.0, 2.0)
    settle(entry.path.parent)
    return entry.path


def settle(directory):
    """As if it had last changed a minute ago, and at another second for each new file."""
    status = directory.stat()
    os.utime(directory, (status.st_atime, status.st_mtime - 60 - len(list(directory.iterdir()))))


def test_a_result_serves_its_own_gpu_and_problem_only():
    keep(job())
    assert UNUSUAL.given().items() <= chosen(job()).given().items()
    others = [job(257), job(dtype="bf16"), job(out_dtype="f32"), job(epilogue=gm.ops.relu), job(batch_invariant=True)]
    assert {chosen(other).mainloop for other in others} == {"wgmma"}
    assert chosen(job(), gpu=SimpleNamespace(name="NVIDIA H200", target=H100.target)).mainloop == "wgmma"
    assert chosen(job(), gm.Config(stages=3)).mainloop == "wgmma"


def test_a_result_costs_other_shapes_nothing(monkeypatch):
    def launcher(*rows):
        a = x[: np.prod(rows)].reshape(*rows, 512)
        return look_up(ARRAYS, call_of("a test", gm.matmul, (a, w), {}), memo)[0]

    x, w, memo = holding(np.ones((400, 512)), "f16"), holding(np.ones((512, 128)), "f16", "n"), Memo()
    keep(job(300))
    keep(job_of(gm.matmul, x.reshape(2, 200, 512), w))
    with running_on(Keeping(H100)):
        assert [launcher(290).choices[0].config.mainloop, launcher(2, 190).choices[0].config.mainloop] == ["wgmma"] * 2
        assert launcher(300).choices[0].config.tile == launcher(2, 200).choices[0].config.tile == UNUSUAL.tile
        monkeypatch.delattr(store.Entry, "of")
        assert launcher(310).choices == launcher(2, 180).choices == []  # They were only resized.
        assert chosen(job_of(gm.grouped_matmul, [x, x[:8]], [w, w])).mainloop == "wgmma"


def test_a_result_is_found_though_the_directory_kept_its_time(directory):
    keep(job(100))
    directory.touch()
    before = directory.stat()
    assert chosen(job()).mainloop == "wgmma"
    keep(job())
    os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert chosen(job()).tile == UNUSUAL.tile


def test_a_result_is_found_by_its_name_whatever_its_problem_says():
    path = keep(job())
    path.write_text(path.read_text().replace("256", "255"))
    assert chosen(job()).tile == UNUSUAL.tile


def test_a_file_neither_overrules_the_caller_nor_lowers_the_precision():
    asked = gm.Config(split_k=1)
    path = keep(job(), asked=asked)
    stored = json.loads(path.read_text())
    stored["config"]["accumulator"] = "float16"
    path.write_text(json.dumps(stored))
    config = chosen(job(), asked)
    assert (config.tile, config.split_k, config.accumulator) == (UNUSUAL.tile, 1, "float32")


def test_what_version_1_stored_still_opens(monkeypatch):
    monkeypatch.setattr(store, "store_directory", lambda: VERSION_1)
    a = holding(np.ones((64, 64)), "bf16")
    jobs = [
        job(),
        job(epilogue=lambda acc, bias: gm.ops.gelu(acc + bias) * 2, args=(holding(np.ones(128), "f32", shift=1),)),
        job_of(gm.grouped_matmul, [a, a[:8]], [a, a]),
    ]
    assert [chosen(each).tile for each in jobs] == [UNUSUAL.tile] * len(list(VERSION_1.iterdir()))


def test_a_matrix_times_its_transpose_takes_the_whole_products_result_until_it_has_its_own():
    a = holding(np.ones((256, 512)), "f16")
    whole, seen = job_of(gm.matmul, a, holding(a, "f16").T), job_of(gm.matmul, a, a.T)
    keep(whole)
    assert chosen(seen).tile == UNUSUAL.tile != chosen(job_of(gm.matmul, a, a.T, symmetric=True)).tile
    keep(seen, gm.Config(tile=(64, 16, 64)))
    assert (chosen(seen).tile, chosen(whole).tile) == ((64, 16, 64), UNUSUAL.tile)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_is_read(encoding):
    path = keep(job())
    path.write_text(path.read_text().replace('"mma"', '" MMA"'), encoding, newline="\r\n")
    assert chosen(job()).tile == UNUSUAL.tile


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "line"),
        (lambda text: "", "Expecting value"),
        (lambda text: "[]", "cannot be used"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "its version is 2"),
        (lambda text: text.replace('"config"', '"other"'), "it has no 'config'"),
        (lambda text: text.replace('"split_k": 2', '"split_k": -2'), "at least 1"),
        (lambda text: text.replace('"split_k"', '"colour"'), "colour"),
    ],
)
def test_a_damaged_file_is_reported_and_left(damage, cause):
    path = keep(job())
    path.write_text(damaged := damage(path.read_text()))
    with pytest.warns(UserWarning, match=cause):
        assert chosen(job()).mainloop == "wgmma"
    with pytest.raises(gm.ConfigError, match=cause):
        keep(job())
    assert path.read_text() == damaged


def test_a_kernel_that_cannot_exist_is_reported():
    keep(job(), gm.Config(tile=(100, 100, 7)))
    with pytest.warns(UserWarning, match="no mainloop can run"):
        assert chosen(job()).mainloop == "wgmma"


def test_concurrent_writers_lose_no_entry(tmp_path, monkeypatch):
    program = """
import sys, gemmery as gm
from gemmery.selection.store import Entry
for m in [*range(20 * int(sys.argv[1]), 20 * int(sys.argv[1]) + 20), -1]:
    Entry("GPU", {"m": m}, gm.Config()).write(gm.Config(band=m + 2), 1, 1)
"""
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    writers = [subprocess.Popen([sys.executable, "-c", program, str(index)]) for index in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert [store.Entry("GPU", {"m": m}, gm.Config()).read().band for m in range(-1, 80)] == list(range(1, 82))


def test_candidates_start_with_the_default_and_obey_the_config():
    asked = gm.Config(cluster=(1, 1))
    configs = list(tuner.candidates(job(), asked, H100.target))
    assert configs[0] == chosen(job(), asked)
    assert len(configs) >= tuner.CANDIDATES
    assert {config.cluster for config in configs} == {(1, 1)}


def test_refusals(directory):
    a = np.ones((8, 8), np.float32)
    for call, error, message in [
        (lambda: gm.tune(gm.matmul, a, a), gm.DeviceError, "on a GPU"),
        (lambda: gm.tune(np.matmul, a, a), gm.ConfigError, r"tune takes one of gm\.matmul"),
        (lambda: gm.tune(gm.matmul, a, a[:4]), gm.ShapeError, "K"),
        (lambda: gm.tune(gm.matmul, a, a, batch_invariant=True), gm.ConfigError, "ignores tuning"),
        (lambda: gm.tune(gm.grouped_matmul, [], []), gm.ShapeError, "empty group"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not directory.exists()


@pytest.mark.gpu
def test_tuning_touches_no_array_and_is_used_from_then_on(rng, directory):
    a, b, c = integers(rng, (200, 1024), "bf16"), integers(rng, (1024, 264), "bf16"), integers(rng, (200, 264), "f32")
    cuda, before = Backend("cuda"), wide(c)
    plan = cuda.plan(gm.matmul, a, b, c=c, out=c)
    assert not directory.exists()  # Nothing is tuned unasked.
    best = cuda.tune(gm.matmul, a, b, c=c, out=c, config=None)
    assert_exact(c, before)
    assert cuda.plan(gm.matmul, a, b, c=c, out=c).config == best
    (path,) = directory.iterdir()
    stored = json.loads(path.read_text())
    assert 0 < stored["microseconds"] <= stored["default_microseconds"]
    path.write_text(json.dumps(stored | {"config": UNUSUAL.given()}))
    MEMO.forget()
    assert cuda.plan(gm.matmul, a, b, c=c, out=c).config.tile == UNUSUAL.tile != plan.config.tile
    cuda.matmul(a, b, c=c, out=c)
    assert_exact(c, before + wide(a) @ wide(b))


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["grouped", "ragged", "mapped"])
def test_every_product_is_tuned_from_host_arrays(rng, product):
    a, w = integers(rng, (96, 64), "f16"), integers(rng, (2, 64, 64), "f16")
    function, *operands = {
        "grouped": (gm.grouped_matmul, [a, a[:40]], list(w)),
        "ragged": (gm.ragged_matmul, a, w, holding([9, 96], "i32")),
        "mapped": (gm.matmul, gm.Mapped(a, gm.ops.tanh), w[0]),
    }[product]
    asked = gm.Config(mainloop="mma")
    with gm.device("cuda"):
        assert gm.tune(function, *operands, config=asked) == gm.plan(function, *operands, config=asked).config


@pytest.mark.gpu
def test_a_wrong_candidate_stops_the_tuner(rng, directory, monkeypatch):
    a = integers(rng, (64, 64), "f16")
    other = job_of(gm.matmul, a.T, a.copy())
    monkeypatch.setattr(tuner, "reference", lambda _, target: emit(other, select(other, None, target)))
    with gm.device("cuda"), pytest.raises(gm.DeviceError, match="wrong result"):
        gm.tune(gm.matmul, a, a, config=gm.Config(mainloop="mma"))
    assert not directory.exists()
