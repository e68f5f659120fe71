"""Compiling ahead, `gemmery cache`, and caches that are shared, moved or harmed. test_plan.py has the basics."""

import errno
import grp
import itertools
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from harness import NO_GPU, guarded, launches_of, needs_nvrtc

import gemmery as gm
from gemmery.cli.problems import parse_rows
from gemmery.kernels import cache
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler
from gemmery.runtime.cuda.compiler import compile_all, cubin_of

H100 = Target.named("sm_90")
TWICE = gm.ops.define("twice", cuda="x + x", numpy=lambda x: x + x)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, on disk and in memory."""
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_binaries", {})
    return tmp_path / "cache"


def compiles(source="source"):
    """Whether a new process would have to."""
    cache._binaries.clear()
    before = gm.cache_info().compiles
    assert cache.binary_of(source, "compiler", str.encode) == source.encode()
    return gm.cache_info().compiles > before


def sources(product, operands, keywords):
    return [launch.source for launch in launches_of(product, *operands, **keywords)]


def fused(m):
    x, weight, bias = guarded((m, 1024), "bf16"), guarded((1024, 512), "bf16", "n"), guarded((512,), "f32")
    args = bias, guarded((m, 512), "bf16"), 2.0
    return gm.matmul, (x, weight), {"epilogue": lambda acc, b, r, s: TWICE(acc + b) * s + r, "args": args}


def column_major(m):
    out = guarded((3, m, 64), "f32", "n")
    return gm.matmul, (guarded((3, m, 64), "f16", "n"), guarded((64, 64), "f16")), {"c": out, "out": out}


def sliced(m):
    return gm.matmul, (guarded((512, 64), "f16", "n")[:m], guarded((64, 300), "f16")), {"c": guarded((m, 1), "f32")}


def scaled(m):
    a = gm.Scaled(guarded((m, 256), "e4m3"), guarded((m, 2), "f32", "n"))
    return gm.matmul, (a, gm.Scaled(guarded((256, 300), "e4m3", "n"), guarded((2, 3), "f32"))), {}


def block_scaled(m):
    a = gm.Scaled(guarded((m, 256), "e4m3"), guarded((-(-m // 128), 2), "f32"))
    return gm.matmul, (a, (guarded((256, 64), "e4m3"),) * 2), {}


def by_vector(m):
    return gm.matmul, (guarded((m, 64), "f32"), guarded((64,), "f32")), {"c": guarded((m,), "f32")}


def experts(m):
    operands = guarded((m, 64), "bf16"), guarded((300, 64, 32), "bf16"), guarded((300,), "i32")
    return (
        gm.ragged_matmul,
        operands,
        {"epilogue": lambda acc, bias: acc + bias, "args": (guarded((300, 1, 32), "f32"),)},
    )


def precompiled(monkeypatch, product, operands, keywords, rows):
    """The texts that gm.precompile would compile."""
    texts = set()
    monkeypatch.setattr(compiler, "cubin_of", lambda source, target: texts.add(source.text()))
    gm.precompile(product, *operands, rows=rows, arch="sm_90", **keywords)
    return texts


@needs_nvrtc
@pytest.mark.parametrize("call", [fused, column_major, sliced, scaled, block_scaled, by_vector, experts])
def test_an_example_gets_the_kernels_of_the_real_call(call, monkeypatch):
    for m in (0, 1, 2, 7, 128, 129, 300, 500):
        assert precompiled(monkeypatch, *call(200), [m]) == {source.text() for source in sources(*call(m))}


@needs_nvrtc
def test_after_precompile_no_m_compiles(folder):
    product, operands, keywords = fused(2)
    count = gm.precompile(product, *operands, rows=range(1, 401), arch="sm_90", **keywords)
    assert count == len(cache.entries()) > 1
    cache._binaries.clear()
    before = gm.cache_info().compiles
    assert len({cubin_of(source, H100) for m in range(1, 401) for source in sources(*fused(m))}) == count
    assert gm.cache_info().compiles == before


@needs_nvrtc
@pytest.mark.parametrize("layout", ["tn", "tt"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1664, 768), (512, 16384)])
def test_twelve_kernels_serve_every_m(n, k, layout, monkeypatch):
    weight = np.empty((k, n), "f2") if layout == "tt" else np.empty((n, k), "f2").T
    rows = [*range(1, 130), *range(130, 8193, 29)]
    assert 3 < len(precompiled(monkeypatch, gm.matmul, (np.empty((2, k), "f2"), weight), {}, rows)) <= 12


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_calls_compile_nothing(folder, device):
    x, weight = np.ones((200, 72), np.float16)[:, 1:65], np.ones((64, 32), np.float16)
    with gm.device(device):
        gm.matmul(x[:1], weight)  # The emulator builds its runtime.
        assert gm.precompile(gm.matmul, x[:2], weight, rows=range(1, 201)) > 0
        before = gm.cache_info().compiles
        assert all((gm.matmul(x[:m], weight) == 64).all() for m in range(1, 201, 3))
    assert gm.cache_info().compiles == before


@pytest.mark.gpu
def test_tensors_on_a_gpu_compile_nothing(folder):
    torch = pytest.importorskip("torch")
    x, weight = torch.ones(2, 2048, 1024, dtype=torch.bfloat16, device="cuda")
    gm.precompile(gm.matmul, x[:2], weight.T, rows=range(1, 2049), epilogue=gm.ops.relu)
    before = gm.cache_info().compiles
    assert all((gm.matmul(x[:m], weight.T, epilogue=gm.ops.relu) == 1024).all() for m in range(1, 2049, 7))
    assert gm.cache_info().compiles == before


@needs_nvrtc
def test_a_script_needs_no_main_guard(folder, tmp_path):
    (tmp_path / "script.py").write_text(
        "import numpy as np, gemmery as gm\nprint('started')\na = np.ones((64, 64), 'f2')\n"
        "print(gm.precompile(gm.matmul, a, a, rows=range(300), arch='9.0', config=gm.Config(tile=(64, 64, 64))) > 0)"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "started\nTrue\n"


@needs_nvrtc
def test_compile_all_counts_each_kernel_once(folder):
    steps, some = [], sources(*fused(1))
    assert compile_all(some * 3, H100, lambda *step: steps.append(step)) == len(some) == len(cache.entries())
    assert steps == [(done + 1, len(some)) for done in range(len(some))]


@needs_nvrtc
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": 8192}, gm.ShapeError, r"range\(1, 8193\)"),
        ({"rows": "1-8192"}, gm.ShapeError, r"range\(1, 8193\)"),
        ({"rows": []}, gm.ShapeError, "has none"),
        ({"rows": itertools.count()}, gm.ShapeError, "262,144"),
        ({"rows": [1, -1]}, gm.ShapeError, "at least 0"),
        ({"rows": [1.5]}, gm.ShapeError, "whole number"),
        ({"rows": [1, 1 << 40]}, gm.ShapeError, "at most"),
        ({"a": np.ones((1, 8), "f2")}, gm.ShapeError, "at least 2 rows"),
        ({"a": np.ones(8, "f2")}, gm.ShapeError, "at least 2 rows"),
        ({"product": gm.grouped_matmul}, gm.ConfigError, "not 'grouped_matmul'"),
        ({"arch": "hopper"}, gm.ConfigError, "sm_90"),
        ({"arch": None, "sms": 100}, gm.ConfigError, "give arch"),
        ({"rows": range(999), "config": gm.Config(tile=(256, 256, 64))}, gm.ConfigError, "registers"),
        pytest.param(
            {"arch": None}, gm.DeviceError, "give its arch", marks=pytest.mark.skipif(not NO_GPU, reason="GPU")
        ),
    ],
)
def test_precompile_refuses(folder, changes, error, message):
    given = {"product": gm.matmul, "a": np.ones((4, 8), "f2"), "rows": [1], "arch": "sm_90"} | changes
    with pytest.raises(error, match=message):
        gm.precompile(given.pop("product"), given.pop("a"), np.ones((8, 8), "f2"), **given)
    assert not folder.exists()


@pytest.mark.parametrize(
    "text", ["1-4", "1..4", " 1 - 4 ", "1 TO 4", "1–4", "1:4", "1,2,3,4", "1 2, 3-4,", "[1, 2..4]"]
)
def test_rows_as_people_type_them(text):
    assert list(parse_rows(text)) == [1, 2, 3, 4]


@needs_nvrtc
def test_compile_then_list(folder, gemmery):
    words = ["cache", "compile", "512", "X", "1024", "--rows", "1..40", "--dtype", "FP16", "--arch", "SM_90", "--json"]
    first = json.loads(gemmery(*words)[1])
    cache._binaries.clear()
    assert first["compiled"] == first["kernels"] > 0 == json.loads(gemmery(*words)[1])["compiled"]
    weight, before = guarded((1024, 512), "f16", "n"), gm.cache_info().compiles
    compile_all(
        [each for m in range(1, 41) for each in sources(gm.matmul, (guarded((m, 1024), "f16"), weight), {})], H100
    )
    assert gm.cache_info().compiles == before
    listed = json.loads(gemmery("cache", "list", "--json")[1])["kernels"]
    assert len(listed) == first["kernels"]
    assert all(k["name"].startswith("gemmery_") and "sm_90a" in k["compiler"] and not k["ignored"] for k in listed)
    assert f"{len(listed)} kernels in {folder}" in gemmery("cache", "list")[1]


@needs_nvrtc
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("8x8x8 --rows 1", "NxK"),
        ("8x8 --rows 9-1", "write 1-9"),
        ("8x8 --rows 1-8,192", "thousands"),
        ("8x8 --rows 1-8k", "such as 1-8192"),
        ("8x8 --rows 1-999999999999", "262,144"),
        ("8x8 --rows 1 --dtype i8 --b-dtype f32", "convert one"),
        ("8x8 --rows 1 --tile 256x256x64", "registers"),
    ],
)
def test_compile_refuses(folder, gemmery, options, message):
    status, printed = gemmery("cache", "compile", "--arch", "sm_90", *options.split())
    assert (status, message in printed, folder.exists()) == (1, True, False), printed


@needs_nvrtc
@pytest.mark.parametrize("trouble", ["blocked", "full"])
def test_compile_fails_if_it_cannot_keep_its_kernels(folder, gemmery, monkeypatch, trouble):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr(os, "replace", full)
    else:
        folder.write_text("a file is in the way")
    status, printed = gemmery("cache", "compile", "64x64", "--rows", "1", "--arch", "sm_90")
    assert (status, "cannot write to the cache" in printed) == (1, True)


def test_clear_deletes_only_kernels(folder, gemmery):
    assert "Deleted 0" in gemmery("cache", "clear")[1]
    assert compiles() and compiles("other")
    kept = {folder / name for name in ("tuning.json", "tuning.json.lock", "kernels/mine.cu", "kernels/mine.bin")}
    for path in (*kept, folder / "kernels" / "tmpab_12xyz.partial"):
        path.write_text("text")
    assert "Deleted 2" in gemmery("cache", "clear")[1]
    assert {path for path in folder.rglob("*") if path.is_file() and path.read_text() == "text"} == kept
    assert len(list(folder.rglob("*"))) == len(kept) + 1
    assert compiles()


@pytest.mark.parametrize("mode", [0o600, 0o644, 0o755, 0o444])
def test_a_copy_hits(folder, tmp_path, monkeypatch, mode):
    assert compiles()
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    for path in (tmp_path / "copy").glob("kernels/*"):
        path.chmod(mode)
        os.utime(path, (0, 0))
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path / "copy"))
    assert not compiles()


@pytest.mark.parametrize(
    ("owner", "mode", "group", "ignored"),
    [
        (0, 0o644, ("root", []), None),  # As a container's COPY leaves it.
        (1000, 0o664, ("ada", []), None),  # A checkout with a umask of 002.
        (1000, 0o664, ("ada", ["bob"]), "writable by other users"),
        (1000, 0o664, ("users", []), "writable by other users"),
        (0, 0o646, ("root", []), "writable by other users"),
        (1001, 0o644, ("ada", []), "owned by another user"),
    ],
)
def test_only_what_no_other_user_can_change_is_loaded(folder, monkeypatch, owner, mode, group, ignored):
    assert compiles()
    status = SimpleNamespace(st_uid=owner, st_gid=owner, st_mode=mode)
    monkeypatch.setattr(cache, "os", SimpleNamespace(**vars(os) | {"geteuid": lambda: 1000, "fstat": lambda _: status}))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ada", pw_gid=1000))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=group[0], gr_mem=group[1]))
    assert [entry.ignored for entry in cache.entries()] == [ignored]
    assert compiles() == bool(ignored)


def test_an_export_is_readable_by_all_and_leaves_out_damage(folder, tmp_path, gemmery, monkeypatch):
    assert compiles("damaged")
    cache.entries()[0].path.write_bytes(b"short")
    assert compiles()
    assert "damaged" in gemmery("cache", "list")[1]
    assert "Exported 1" in gemmery("cache", "export", str(tmp_path / "image"))[1]
    modes = {
        (path.is_dir(), path.stat().st_mode & 0o777) for path in (tmp_path / "image", *tmp_path.glob("image/**/*"))
    }
    assert modes == {(True, 0o755), (False, 0o644)}
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path / "image"))
    assert (compiles(), compiles("damaged")) == (False, True)


def start(before=""):
    """A process that checks 20 entries, once its input is closed."""
    program = f"""
import os, resource, signal, sys
from gemmery.kernels import cache
build = lambda text: text.encode() * 50_000
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
{before}
print(flush=True)
sys.stdin.read()
assert all(cache.binary_of(str(n), "compiler", build) == str(n).encode() * 50_000 for n in range(20))
print(cache.cache_info().compiles)
"""
    return subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    return process.communicate()[0].strip(), process.returncode


def test_16_processes_on_one_empty_cache(folder):
    processes = [start() for _ in range(16)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            assert process.wait() == 0
    assert len(list(folder.glob("kernels/*"))) == 40
    assert finish(start()) == ("0", 0)


@pytest.mark.parametrize("moment", ["build = die", "os.replace = die"])
def test_killed_while_compiling_or_writing(folder, moment):
    assert finish(start(moment)) == ("", -signal.SIGKILL)
    assert [finish(start()), finish(start())] == [("20", 0), ("0", 0)]


def test_a_full_disk_leaves_no_broken_entry(folder):
    assert finish(start("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")) == ("20", 0)
    assert {path.suffix for path in folder.glob("kernels/*")} == {".cu"}


def test_a_read_only_cache_still_hits(folder, monkeypatch):
    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    assert compiles()
    monkeypatch.setattr("tempfile.mkstemp", read_only)
    assert [compiles(), compiles("new"), compiles("new")] == [False, True, True]
