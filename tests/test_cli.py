"""The command line."""

import itertools
import json
from types import SimpleNamespace

import pytest
from harness import NO_GPU

from gemmery.cli.benchmark import run
from gemmery.cli.benchmark.shapes import random_suite
from gemmery.cli.benchmark.suites import SUITES
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import driver
from gemmery.selection import store
from gemmery.selection.select import select


def test_info(gemmery):
    status, printed = gemmery("info", "--json")
    assert status == 0
    assert json.loads(printed)["GPU"].startswith("none: " if NO_GPU else "NVIDIA")
    assert "cache" in gemmery("info")[1]


@pytest.mark.parametrize(
    "words",
    [
        ["64x48x32"],
        ["64X48X32"],
        ["64,48,32"],
        [" 64 x 48 x 32 "],
        ["64", "48", "32"],
        ["64", "x", "48", "x", "32"],
        ["(64, 48, 32)"],
        ["64×48×32"],
        ["64*48*32"],
    ],
)
def test_shapes_as_people_type_them(gemmery, words):
    status, printed = gemmery("profile", *words, "--dtype", "BF16", "--layout", "TN", "--device", "CPU", "--json")
    (row,) = json.loads(printed)["problems"]
    assert (status, row["problem"], row["layout"], row["verdict"]) == (0, "64x48x32", "tn", "pass")
    assert row["tflops"] == pytest.approx(2 * 64 * 48 * 32 / row["microseconds"] / 1e6)
    assert row["gigabytes_per_second"] == pytest.approx(2 * (64 * 48 + 48 * 32 + 64 * 32) / row["microseconds"] / 1e3)


def test_profile_says_where_it_ran(gemmery):
    status, printed = gemmery("profile", "64x64x64", "0x8x8", "--layout", "all")
    assert (status, printed.count("pass")) == (0, 8)
    assert ("on the CPU" in printed) == bool(NO_GPU)
    (row,) = json.loads(gemmery("profile", "8x8x8", "--no-verify", "--no-time", "--json")[1])["problems"]
    assert (row["verdict"], row["microseconds"]) == ("unverified", None)


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("options", "config"),
    [
        (
            "--tile 128x64x64 --cluster 2,1 --stages 3 --band 2 --no-pingpong --split-k 2",
            {"tile": [128, 64, 64], "cluster": [2, 1], "stages": 3, "band": 2, "split_k": 2},
        ),
        (
            "--instruction 16x8x16 --warps 2x2x1 --dtype f16 --accumulator f16 --batch 2",
            {"mainloop": "mma", "accumulator": "float16"},
        ),
        ("24x32x40 --grouped --scheduler Host --no-sort-by-k", {"scheduler": "host", "sort_by_k": False}),
        ("--ragged-rows 3 --batch-invariant", {"mainloop": "wgmma"}),
        ("--ragged-k 3 --layout nt --out-dtype f32", {"mainloop": "wgmma"}),
        ("--partitions 3 --multiple 8 --dtype f32 --precision tf32", {"mainloop": "wgmma"}),
    ],
)
def test_profile_runs_every_product(gemmery, device, options, config):
    status, printed = gemmery("profile", "136x72x200", *options.split(), "--device", device, "--json")
    (row,) = json.loads(printed)["problems"]
    assert (status, row["verdict"]) == (0, "pass")
    assert row["config"].items() >= config.items()
    assert (row["microseconds"] is None) == (device == "emulator")


def test_a_wrong_result_fails(gemmery, monkeypatch):
    monkeypatch.setattr("gemmery.runtime.numpy.round_to", lambda values, dtype: values + 1)
    status, printed = gemmery("profile", "8x8x8", "--device", "cpu")
    assert (status, "FAIL" in printed) == (1, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("profile 4096x4096", "three whole numbers"),
        ("profile [red]x1x1", "[red]x1x1"),
        ("profile 9999999999x1x1", "at most"),
        ("profile 2000000000x2000000000x2000000000", "memory"),
        ("profile 8x8x8 --dtype f17", "f17"),
        ("profile 8x8x8 --layout xy", "layout"),
        ("profile 8x8x8 --tile 128x128", "tile must be"),
        ("profile 8x8x8 --device emulator --tile 256x256x64", "registers"),
        ("profile 8x8x8 --device cpu --stages 3", "gm.device"),
        ("profile 8x8x8 --grouped --batch 2", "choose one"),
        ("explain 8x8x8 --arch sm_52", "sm_70"),
        ("explain 0x8x8", "empty"),
        ("explain 8x8x8 --plot no/such/folder/plot.png", "cannot write"),
        ("bench huge", "no suite 'huge'"),
        ("tune 8x9x8 --gram", "M and N to be equal"),
        ("tune 8x8x8 --symmetric --epilogue sum", "needs every element"),
        ("explain 8x8x8 --weights mxfp4 --scales row", "the block of mxfp4"),
        ("explain 8x8x64 --weights int4 --ragged-k 2", "cannot be cut along K"),
        ("explain 2000000000x8x2000000000 --dtype f64", "too large"),
        ("cache compile 8x8 --rows 1 --grouped", "no one M"),
    ],
)
def test_errors_are_messages(gemmery, command, message):
    status, printed = gemmery(*command.split())
    assert (status, message in printed) == (1, True), printed


def test_explain(gemmery, tmp_path):
    status, printed = gemmery("explain", "4096x4096x4096", "--arch", "SM_80", "--plot", str(tmp_path / "mma.png"))
    assert status == 0
    assert all(
        words in printed
        for words in ("mainloop='mma'", "needs a Hopper GPU", "shared memory", "iterations", "lowest estimate")
    )
    status, printed = gemmery(
        "explain", "512x512x512", "--arch", "9.0", "--source", "--plot", str(tmp_path / "wgmma.png")
    )
    assert "wgmma.mma_async" in printed
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("mma.png", "wgmma.png"))


def test_explain_marks_the_choice_and_says_when_it_is_not_the_lowest(gemmery):
    seen = set()
    for rows in range(1000, 4000, 300):
        _, printed = gemmery("explain", f"{rows}x904x2712", "--arch", "sm_90")
        table = printed.split("why:")[1].split("wgmma")[1:]  # A row may wrap.
        (chosen,) = (row for row in table if "(chosen)" in row)
        is_first = chosen == table[0]
        assert ("serve every M" not in printed) == is_first
        seen.add(is_first)
    assert seen == {True, False}


@pytest.mark.skipif(not NO_GPU, reason="there is a GPU")
def test_bench_needs_a_gpu(gemmery):
    assert gemmery("bench", "large") == (1, f"error: {NO_GPU}")


@pytest.mark.gpu
@pytest.mark.parametrize("with_peers", [True, False])
def test_bench(gemmery, monkeypatch, with_peers):
    if with_peers:
        pytest.importorskip("torch")
    monkeypatch.setattr(run, "has_peers", lambda: with_peers)
    monkeypatch.setitem(SUITES, "deep-k", SUITES["deep-k"][1:2])
    status, printed = gemmery("bench", "Deep_K", "--json")
    suite = json.loads(printed)["suites"]["deep-k"]
    assert (status, suite["cases"][0]["right"], suite["mean"] is not None) == (0, True, with_peers)
    assert "pass" in gemmery("bench", "deep-k")[1]


def test_the_random_suite_follows_its_seed():
    first, again, other = ([workload.name for workload in random_suite(seed)] for seed in (1, 1, 2))
    assert len(first) == 160
    assert first == again != other
    assert {name.split()[-1] for name in first} == {"nn", "nt", "tn", "tt", "scales", "relu"}


def test_every_workload_can_be_planned():
    for workload in (*itertools.chain(*SUITES.values()), *random_suite(0)):
        assert select(workload.job(), workload.call().config, Target.named("sm_90")), workload.name


@pytest.mark.parametrize(("name", "cause"), [("chart.docx", "must end in"), ("missing/chart.png", "no directory")])
def test_bench_refuses_a_plot_before_it_starts(gemmery, tmp_path, name, cause):
    pytest.importorskip("matplotlib")
    assert cause in gemmery("bench", "large", "--plot", str(tmp_path / name))[1]


@pytest.mark.gpu
def test_tune(gemmery, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "store_directory", lambda: tmp_path)
    status, printed = gemmery("tune", "96 X 64 X 128", "--dtype", "F64", "--json")
    assert status == 0
    (kept,), (tuned,) = tmp_path.iterdir(), json.loads(printed)["problems"]
    assert json.loads(kept.read_text())["config"]["tile"] == tuned["config"]["tile"]
    assert "fastest kernel" in gemmery("tune", "96,64,128", "--dtype", "f64")[1]


@pytest.mark.parametrize(("arch", "is_untried", "is_slow"), [(90, False, False), (80, True, False), (100, True, True)])
def test_info_says_which_cards_have_never_run_it(gemmery, monkeypatch, arch, is_untried, is_slow):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "driver_version", lambda: "13.0")
    monkeypatch.setattr(driver, "gpu", lambda _: SimpleNamespace(name="A card", target=Target.named(arch)))
    said = json.loads(gemmery("info", "--json")[1])["GPU"]
    assert ("has not been run" in said, "a third of cuBLAS" in said) == (is_untried, is_slow)
