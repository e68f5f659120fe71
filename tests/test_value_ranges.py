"""Values that are too wide for f32, extreme scales, and bad input in types that have no NaN."""

import numpy as np
import pytest
from harness import Backend, assert_exact, guarded, holding, integers, wide
from test_epilogues import MAINLOOPS

import gemmery as gm


@pytest.fixture(params=["wgmma", "split", "simt"])
def product(request, backend):
    """Runs an epilogue on 4x4 sums of 128."""
    dtype, config = MAINLOOPS[request.param]
    a, keywords = holding(np.ones((4, 128)), dtype), {} if backend.name == "cpu" else {"config": config}
    return lambda **more: backend.matmul(a, a.T, **keywords, **more)


@pytest.mark.parametrize(("dtype", "start"), [("i32", 1798761600), ("i64", 1798761600), ("i64", -(2**62) - 99)])
def test_integers_are_exact(product, dtype, start):
    times = holding(start + np.array([0, 30, 31, -7]), dtype)

    def epilogue(f, acc, i, j):
        later = f.where(i > j, i, j)
        return f.where(i == j, acc, 0), i - j, i % 7, i // 4 - j // 4, abs(-later) - abs(i), i == start + 31, i - start

    results = product(epilogue=lambda *values: epilogue(gm.ops, *values), args=(times[:, None], times), out_dtype="f32")
    for result, expected in zip(results, epilogue(np, 128, times[:, None], times), strict=True):
        assert_exact(result, np.broadcast_to(expected, (4, 4)))


def test_numbers_in_args_are_exact_among_themselves(product):
    numbers = 1798761600, np.int64(1798761630), 2**60 + 1, 2**60
    results = product(epilogue=lambda acc, i, j, k, m: (acc * (j - i), i == j, k - m), args=numbers, out_dtype="f32")
    assert [result[0, 0] for result in results] == [128 * 30, 0, 1]


def test_f64_arrays_and_wide_outputs_are_not_rounded_to_f32(product):
    c = holding(np.full((4, 4), 1_000_000_001), "f64")
    assert_exact(product(epilogue=lambda acc, x: x + acc - 1e9, args=(c,), out_dtype="f16"), np.full((4, 4), 129))
    for _ in range(10):
        product(c=c, out=c, alpha=1 / 128)
    assert (c == 1_000_000_011).all()
    assert (product(epilogue=lambda acc: acc + 1_000_000_001, out_dtype="i32") == 1_000_000_129).all()


def test_only_the_steps_that_a_wide_value_reaches_are_wide():
    a, ids = np.ones((8, 8), np.float16), np.arange(8)
    with gm.device("emulator"):
        source = gm.plan(gm.matmul, a, a, epilogue=lambda s, i: gm.ops.gelu(s * (i != 3)), args=(ids,)).source
    body = source[source.index(" epilogue(const ") :].partition("return")[0]
    assert (body.count("<i64>"), body.count("<double>")) == (1, 0)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
@pytest.mark.parametrize("block", [(1, 128), (1, None), None], ids=str)
def test_extreme_scales(backend, block, mainloop):
    keywords = {} if backend.name == "cpu" else {"config": gm.Config(mainloop=mainloop, split_k=1)}
    for x, y in ((1e-19, 1e-19), (1e37, 1e-32), (1e-32, 1e37), (1e17, 1e18), (1e-30, 1)):
        a, b = (gm.quantize(np.full((16, 256), value, np.float32), "e5m2", block=block) for value in (x, y))
        np.testing.assert_allclose(backend.matmul(a, b.T, out_dtype="f32", **keywords), 256 * x * y, rtol=1e-5)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_one_rows_extreme_scale_changes_no_other_row(kernels, rng, mainloop):
    """It comes in the middle of K."""
    a, b = (holding(rng.integers(-3, 4, (200, 512)), "e5m2") for _ in range(2))
    of_a, of_b = (holding(1e-12 * rng.uniform(1, 2, (200, 4)), "f32") for _ in range(2))
    keywords = {"out_dtype": "f32", "config": gm.Config(mainloop=mainloop), "batch_invariant": True}
    plain = kernels.matmul(gm.Scaled(a, of_a), gm.Scaled(b, of_b).T, **keywords)
    of_a[70, 2] = 1e-30
    result = kernels.matmul(gm.Scaled(a, of_a), gm.Scaled(b, of_b).T, **keywords)
    assert np.delete(result, 70, 0).tobytes() == np.delete(plain, 70, 0).tobytes()
    expected = wide(a) * wide(of_a).repeat(128, 1) @ (wide(b) * wide(of_b).repeat(128, 1)).T
    np.testing.assert_allclose(result, expected, atol=1e-27, rtol=0)


def test_huge_block_scales_on_small_values_and_numbers_past_f32(backend):
    small, scale = holding(np.full((16, 256), 2.0**-14), "e5m2"), holding(np.full((16, 2), 2.0**70), "f32")
    assert (backend.matmul(gm.Scaled(small, scale), gm.Scaled(small, scale).T, out_dtype="f32") == 2.0**120).all()
    result = backend.matmul(gm.Scaled(small, 2.0**160), gm.Scaled(small.T, 2.0**-170), out_dtype="f32")
    assert (result == 2.0**-30).all()


@pytest.mark.parametrize(("dtype", "largest"), [("e4m3", 448), ("e5m2", 57344), ("i8", 127)])
def test_a_fixed_scale_saturates_whatever_is_finite(backend, dtype, largest):
    assert (wide(backend.quantize(holding([[3e38, 1e30]], "f32"), dtype, scale=0.01).values) == largest).all()
    assert wide(backend.quantize(holding([[1e300, 4e39]], "f64"), dtype, scale=1e38).values).tolist() == [[largest, 40]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_int8_cannot_hold_gives_its_block_a_nan_scale(backend, bad):
    x = holding(np.ones((3, 256)), "f32")
    x[1, 200] = bad
    blocks = backend.quantize(x, "i8", block=(1, 128))
    assert np.isnan(blocks.scale).tolist() == [[False, False], [False, True], [False, False]]
    assert np.isnan(backend.quantize(x, "i8").scale)
    # Under a fixed scale infinity saturates, like any value past the range.
    np.testing.assert_array_equal(backend.quantize(x, "i8", scale=0.5).scale, np.nan if np.isnan(bad) else 0.5)
    rows = backend.quantize(x, "i8", scale=holding([[1], [2], [4]], "f32"))
    np.testing.assert_array_equal(rows.scale.ravel(), [1, np.nan if np.isnan(bad) else 2, 4])


@pytest.mark.parametrize("name", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ragged_k", [False, True])
def test_wrong_ends_give_integers_their_least_value(rng, name, ragged_k, monkeypatch):
    monkeypatch.setattr(
        "gemmery.problem.job.Job.check_ends", lambda *_: None
    )  # As on a GPU, where the host cannot see them.
    a, b = integers(rng, (48, 48), "i8"), integers(rng, (48, 16) if ragged_k else (3, 48, 16), "i8")
    outs = tuple(guarded((3, 48, 16) if ragged_k else (48, 16), dtype) for dtype in ("i32", "i8", "f32"))
    Backend(name).ragged_matmul(a, b, holding([24, 8, 16], "i32"), epilogue=lambda s: (s, s, s), out=outs)
    assert (outs[0] == -(2**31)).all()
    assert (outs[1] == -128).all()
    assert np.isnan(outs[2]).all()


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
@pytest.mark.parametrize("types", [("bf16", "bf16"), ("f16", "f32")], ids="-".join)
def test_block_scales_in_16_bits(backend, rng, types, mainloop):
    keywords = {} if backend.name == "cpu" else {"config": gm.Config(mainloop=mainloop, split_k=1)}
    a, b = integers(rng, (150, 1280), "e4m3", limit=1), integers(rng, (1280, 200), "e4m3", "n", limit=1)
    rows, tiles = (holding(2.0 ** rng.integers(-2, 3, s), t) for s, t in zip(((150, 10), (10, 2)), types, strict=True))
    expected = (wide(a) * wide(rows).repeat(128, 1)) @ (wide(b) * wide(tiles).repeat(128, 0).repeat(128, 1)[:, :200])
    assert_exact(backend.matmul(gm.Scaled(a, rows), gm.Scaled(b, tiles), out_dtype="f32", **keywords), expected)


def test_a_scale_of_one_element(backend, rng):
    a, scale = integers(rng, (2, 16, 16), "e4m3"), holding([0.5], "bf16")
    assert_exact(backend.matmul(gm.Scaled(a, scale), gm.Scaled(a, scale).T, out_dtype="f32"), wide(a) @ wide(a).mT / 4)
    assert_exact(backend.quantize(holding(wide(a), "f32"), scale=scale).values, 2 * wide(a))
