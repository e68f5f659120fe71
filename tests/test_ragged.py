"""Ragged rows, ragged K and partitions."""

import itertools

import numpy as np
import pytest
from harness import LAYOUTS, Backend, assert_exact, assert_guards_intact, guarded, holding, integers, wide
from hypothesis import given, settings
from hypothesis import strategies as st
from pool import VOLTA
from weights import weight

import gemmery as gm

WGMMA = gm.Config(tile=(64, 64, 64), cluster=(1, 1), pingpong=True)
CONFIGS = {
    "cluster": ("f16", gm.Config(tile=(128, 64, 64), cluster=(2, 1), pingpong=False)),
    "pingpong": ("bf16", gm.Config(tile=(64, 64, 64), cluster=(1, 2), pingpong=True)),
    "mma": ("f16", gm.Config(mainloop="mma", tile=(64, 64, 32))),
    "fp8": ("e4m3", None),
    "int8": ("i8", None),
    "f64": ("f64", None),
    "f32": ("f32", None),
}


def ends_of(sizes, dtype="i32"):
    return holding(np.cumsum(sizes, dtype=np.int64), dtype)


def spans(ends):
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def by_rows(a, b, ends):
    expected = np.zeros((len(a), b.shape[-1]))
    for group, span in enumerate(spans(ends)):
        expected[span] = wide(a[span]) @ wide(b[group])
    return expected


def by_k(a, b, ends):
    return np.array([wide(a[:, span]) @ wide(b[span]) for span in spans(ends)]).reshape(len(ends), len(a), b.shape[1])


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [([32, 0, 32], 64), ([0, 0, 0], 40), ([16, 48], 96), ([3, 13, 48, 200, 1], 265), ([], 8), ([], 0)],
)
@pytest.mark.parametrize("index_type", ["i32", "i64"])
def test_groups_have_any_size(backend, rng, sizes, rows, index_type):
    keywords = {} if backend.name == "cpu" else {"config": WGMMA}
    x, w, dy = (integers(rng, shape, "f16") for shape in ((rows, 72), (len(sizes), 72, 80), (rows, 80)))
    ends, y, dw = ends_of(sizes, index_type), guarded((rows, 80), "f16"), guarded((len(sizes), 72, 80), "f16")
    backend.ragged_matmul(x, w, ends, out=y, **keywords)
    backend.ragged_matmul(x.T, dy, ends, out=dw, **keywords)
    assert_exact(y, by_rows(x, w, ends))
    assert_exact(dw, by_k(x.T, dy, ends))


@pytest.mark.parametrize("layout", ["tn", "nt"])
@pytest.mark.parametrize("name", CONFIGS)
def test_ragged_rows_on_every_mainloop(kernels, rng, name, layout):
    dtype, config = CONFIGS[name]
    ends = ends_of([3, 384, 0, 129, 13])  # 384 rows are 3 by 3 tiles, which a cluster of 2 does not divide.
    x = integers(rng, (544, 80), dtype, layout[0])
    w = integers(rng, (5, 80, 192), dtype, layout[1])
    out = guarded((544, 192), "f32")
    kernels.ragged_matmul(x, w, ends, out=out, config=config)
    assert_exact(out, by_rows(x, w, ends))
    assert_guards_intact(out)


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("name", CONFIGS)
def test_ragged_k_on_every_mainloop(kernels, rng, name, layout):
    dtype, config = CONFIGS[name]
    ends = ends_of([3, 13, 48, 0, 301, 128])
    a = integers(rng, (144, 512), dtype, layout[0])
    b = integers(rng, (512, 80), dtype, layout[1])
    out = guarded((6, 144, 80), "f32")
    if dtype != "i8":  # Neither a NaN group nor what lies past the last end may leak.
        a[:, 3:16], b[3:16], a[:, 493:], b[493:] = (np.nan,) * 4
    kernels.ragged_matmul(a, b, ends, out=out, config=config)
    assert_exact(out, by_k(a, b, ends))


@pytest.mark.parametrize(("dtype", "layout"), [("bf16", "nt"), ("f16", "tn"), ("e4m3", "tn")])
def test_groups_of_k_end_in_each_quarter_of_a_step(kernels, rng, dtype, layout):
    sizes = [1, 15, 16, 17, 32, 33, 48, 49, 64, 65, 80, 96, 97, 113, 0, 129, 145]
    a, b = integers(rng, (64, sum(sizes)), dtype, layout[0]), integers(rng, (sum(sizes), 64), dtype, layout[1])
    out = guarded((len(sizes), 64, 64), "f32")
    kernels.ragged_matmul(a, b, ends_of(sizes), out=out, config=gm.Config(mainloop="wgmma"))
    assert_exact(out, by_k(a, b, ends_of(sizes)))


def test_nan_stays_in_its_own_group(backend, rng):
    ends, clean = ends_of([3, 13, 48]), slice(3, 16)
    x, w, dy = guarded((72, 40), "f16"), guarded((3, 40, 40), "f16"), guarded((72, 40), "f16")
    x[clean], w[1], dy[clean] = (rng.integers(-3, 4, shape) for shape in ((13, 40), (40, 40), (13, 40)))
    assert_exact(backend.ragged_matmul(x, w, ends), by_rows(x, w, ends))
    assert_exact(backend.ragged_matmul(x.T, dy, ends), by_k(x.T, dy, ends))
    assert_exact(backend.partitioned_matmul(x[3:].T, dy[3:], 5), by_k(x[3:].T, dy[3:], ends_of([13] * 4 + [17])))


def test_ends_may_lie_anywhere(backend, rng):
    x, w, keywords = integers(rng, (64, 72), "f16"), integers(rng, (3, 72, 80), "f16"), {}
    if backend.name != "cpu":
        keywords["config"] = WGMMA
    for ends in (
        holding([3, 16, 64], "i32", shift=1),
        holding([3, -1, 16, -1, 64], "i64")[::2],
        holding([64, 16, 3], "i32")[::-1],
        np.broadcast_to(holding([40], "i32"), (3,)),
    ):
        assert_exact(backend.ragged_matmul(x, w, ends, **keywords), by_rows(x, w, ends))


def test_c_and_epilogues(backend, rng):
    ends, x, w = ends_of([20, 0, 50]), integers(rng, (96, 32), "f16"), integers(rng, (3, 32, 40), "f16")
    c, bias = integers(rng, (96, 40), "f16"), integers(rng, (3, 1, 40), "f32")
    expected = by_rows(x, w, ends) + wide(c) + np.repeat(wide(bias[[0, 2, 2], 0]), [20, 50, 26], axis=0) + 1
    expected[70:] = 0
    assert_exact(
        backend.ragged_matmul(x, w, ends, c=c, epilogue=lambda acc, bias: acc + bias + 1, args=(bias,)), expected
    )
    assert_exact(backend.ragged_matmul(x.T, c, ends, c=w, beta=2), by_k(x.T, c, ends) + 2 * wide(w))


@pytest.mark.parametrize("ends", [[40, 16, 8], [-1, 8, 64], [8, 16, 65], [2**40, 2**41, 2**42]])
def test_wrong_ends(backend, rng, ends, monkeypatch):
    x, w, ends = integers(rng, (64, 32), "f16"), integers(rng, (3, 32, 32), "f16"), holding(ends, "i64")
    for a, b, shape in ((x, w, (64, 32)), (x.T, x, (3, 32, 32))):
        out = holding(np.ones(shape), "f16")
        if backend.name != "cuda":
            with pytest.raises(gm.ShapeError, match=r"ends\[\d\] is .* cumulative"):
                backend.ragged_matmul(a, b, ends, out=out)
            assert (out == 1).all()
        if backend.name != "cpu":  # As on a GPU, where the host cannot look.
            with monkeypatch.context() as patch:
                patch.setattr("gemmery.problem.job.Job.check_ends", lambda *_: None)
                backend.ragged_matmul(a, b, ends, out=out, config=WGMMA)
            assert np.isnan(out).all()
            assert_guards_intact(out)


@pytest.mark.parametrize("family", ["gathered", "reduced", "complex", "int4", "streaming", "symmetric"])
def test_wrong_ends_give_nan_in_every_family(kernels, rng, family, monkeypatch):
    monkeypatch.setattr("gemmery.problem.job.Job.check_ends", lambda *_: None)
    dtype = "c64" if family == "complex" else "f16"
    x, w = integers(rng, (64, 32), dtype), integers(rng, (3, 32, 32), dtype)
    a, b, shape, keywords = {
        "gathered": (gm.Gathered(x, np.arange(64)), w, (64, 32), {}),
        "reduced": (x, w, (64,), {"epilogue": gm.reduce.max}),
        "complex": (x.T, x, (3, 32, 32), {}),
        "int4": (x, weight(rng, "int4-32", (3, 32, 32), "f16")[0].mT, (64, 32), {}),
        "streaming": (x, w, (64, 32), {"config": gm.Config(mainloop="streaming")}),
        "symmetric": (x.T, x, (3, 32, 32), {"symmetric": True}),
    }[family]
    for ends in ([40, 16, 8], [8, 16, 2**31 - 1]):
        out = holding(np.ones(shape), dtype)
        kernels.ragged_matmul(a, b, holding(ends, "i32"), out=out, **keywords)
        assert np.isnan(out).all()
        assert_guards_intact(out)


@settings(max_examples=25)
@given(sizes=st.lists(st.integers(0, 150), min_size=1, max_size=40), rest=st.integers(0, 70), sms=st.integers(1, 9))
def test_each_tile_and_each_k_is_visited_once(sizes, rest, sms):
    """Adding in place counts the visits, and each element of K has its own weight."""
    backend, ends, total = Backend("emulator", sms=sms, seed=rest), ends_of(sizes), sum(sizes) + rest + 2
    x = holding(np.arange(total)[:, None] % 251 + np.ones(72), "f16")
    w = np.ones((len(sizes), 72, 72), np.float16)
    y = np.ones((total, 72), np.float32)
    dw = np.ones((len(sizes), 72, 72), np.float32)
    backend.ragged_matmul(x, w, ends, c=y, out=y, config=WGMMA)
    assert_exact(y, by_rows(x, w, ends) + (np.arange(total) < sum(sizes))[:, None])
    backend.ragged_matmul(x.T, np.ones_like(x), ends, c=dw, out=dw, config=WGMMA)
    assert_exact(dw, by_k(x.T, np.ones_like(x), ends) + 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "multiple", "sizes"), [(88, 1, [8] * 9 + [16]), (128, 8, [8] * 9 + [56])])
def test_partitioned_acceptance(kernels, rng, layout, k, multiple, sizes):
    a = integers(rng, (128, k), "f16", layout[0], limit=6)
    b = integers(rng, (k, 256), "f16", layout[1], limit=6)
    out = guarded((10, 128, 256), "f16")
    Backend(kernels.name, "sm_70").partitioned_matmul(a, b, 10, multiple=multiple, out=out, config=gm.Config(**VOLTA))
    assert_exact(out, by_k(a, b, ends_of(sizes)))


@pytest.mark.parametrize(
    ("k", "count", "multiple", "sizes"),
    [(500, 3, 1, [166, 166, 168]), (296, 2, 64, [128, 168]), (8, 1, 1, [8]), (8, 8, 1, [1] * 8)],
)
@pytest.mark.parametrize("dtype", ["bf16", "f64"])
def test_partitions(backend, rng, dtype, k, count, multiple, sizes):
    a = integers(rng, (70, k), dtype, align=True)
    b = integers(rng, (k, 40), dtype)
    c = integers(rng, (count, 70, 40), dtype)
    assert_exact(
        backend.partitioned_matmul(a, b, count, multiple=multiple, c=c, alpha=2),
        2 * by_k(a, b, ends_of(sizes)) + wide(c),
    )


@pytest.mark.parametrize(("count", "multiple"), [(0, 1), (2, 0), (9, 1), (2, 8), (1.5, 1)])
def test_impossible_partitions_are_refused(count, multiple):
    with pytest.raises(gm.ShapeError, match=r"partitions|multiple"):
        gm.partitioned_matmul(np.ones((4, 8)), np.ones((8, 4)), count, multiple=multiple)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_slices_of_k_with_alpha_0_read_no_operand(backend, rng, dtype):
    a, b, c = guarded((24, 64), dtype), guarded((64, 16), dtype), integers(rng, (2, 24, 16), dtype)
    assert_exact(backend.ragged_matmul(a, b, holding([30, 64], "i32"), c=c, alpha=0), wide(c))
    assert_exact(backend.partitioned_matmul(a, b, 2, c=c, alpha=0), wide(c))


@pytest.mark.parametrize(
    ("dtype", "layout", "config"),
    [
        ("bf16", "nt", gm.Config(tile=(128, 192, 64), cluster=(2, 1), pingpong=True)),
        ("f16", "tn", gm.Config(tile=(128, 104, 128), cluster=(1, 1), pingpong=False)),
        ("e4m3", "tn", gm.Config(tile=(128, 256, 128), cluster=(1, 2), pingpong=False)),
    ],
)
def test_nan_in_one_group_of_k_reaches_no_other(kernels, rng, dtype, layout, config):
    """TMA loads whole steps, so each group's first and last hold its neighbours' values."""
    ends = [3, 70, 70, 77, 300, 309, 512, 640]
    a, b = integers(rng, (144, 656), dtype, layout[0]), integers(rng, (656, 208), dtype, layout[1])
    for spoiled in (slice(70, 77), slice(300, 309), slice(640, None)):
        a[:, spoiled] = b[spoiled] = np.nan
    expected = [wide(a[:, first:end]) @ wide(b[first:end]) for first, end in zip([0, *ends], ends, strict=False)]
    assert_exact(kernels.ragged_matmul(a, b, np.array(ends), out_dtype="float32", config=config), expected)
