"""gm.quantize's bits in every grain and layout, and its transposed copy."""

import numpy as np
import pytest
from harness import holding, numpy_type, wide

import gemmery as gm

LARGEST = {"e4m3": 448, "e5m2": 57344, "e4m3fnuz": 240, "i8": 127}


@np.errstate(all="ignore")
def by_the_rule(x, dtype, block=None, scale=None):
    """The values and the scales, a block at a time."""
    x, largest = np.asarray(x).astype(np.float32), np.float32(LARGEST[dtype])
    sides = [side or extent for side, extent in zip(block or (None, None), x.shape[-2:], strict=True)]
    scales = np.ones((*x.shape[:-2], *(-(-n // side) for n, side in zip(x.shape[-2:], sides, strict=True))), np.float32)
    quotients = np.empty_like(x)
    for at in np.ndindex(scales.shape):
        part = (*at[:-2], *(slice(i * side, (i + 1) * side) for i, side in zip(at[-2:], sides, strict=True)))
        shared = x[part] if block else x
        top = np.abs(shared[np.isfinite(shared)]).max(initial=0)
        scales[at] = max(top / largest, np.finfo(np.float32).tiny) if top else 1
        if scale is not None:
            scales[at] = scale
        if dtype == "i8" and (np.isnan(shared) | (np.isinf(shared) & (scale is None))).any():
            scales[at] = np.nan
        quotients[part] = x[part] / scales[at]
    if dtype == "i8":
        values = np.rint(np.clip(np.nan_to_num(quotients), -128, 127))
    else:
        values = np.where(np.isfinite(x), np.clip(quotients, -largest, largest), quotients)
    return values.astype(numpy_type(dtype)), scales if block else scales.flat[0]


def assert_same(found, values, scales):
    assert found.values.dtype == values.dtype
    np.testing.assert_array_equal(np.float32(found.scale), scales, strict=True)
    np.testing.assert_array_equal(wide(found.values), wide(values), strict=True)
    zeros = wide(values) == 0
    np.testing.assert_array_equal(np.signbit(wide(found.values))[zeros], np.signbit(wide(values))[zeros])


def awkward(rng, shape):
    """With rows of many sizes, a block of zeros, and some values that the quick division does not serve."""
    x = rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, (shape[-2], 1))
    x[..., :128, :128] = 0
    x[..., 1, :] *= 1e-33
    x[..., 2, :] *= 1e-40
    x[..., -1, -4:], x[..., -2, -1] = (np.nan, np.inf, -np.inf, -0.0), -0.0
    x[..., 0, -9] = -0.0
    return x


@pytest.mark.parametrize(
    ("shape", "source", "dtype", "keywords"),
    [
        ((2, 131, 264), "bf16", "e4m3", {"block": (1, 128)}),
        ((2, 131, 264), "bf16", "e4m3", {"block": (128, 128)}),
        ((2, 131, 264), "f32", "i8", {"block": (128, 1)}),
        ((131, 264), "f16", "e5m2", {"block": (1, None)}),
        ((131, 264), "f32", "e5m2", {"scale": 1e-3}),
        ((131, 141), "f32", "e4m3fnuz", {"block": (1, 128)}),
    ],
    ids=str,
)
def test_both_copies_follow_the_rule(backend, rng, shape, source, dtype, keywords):
    x = holding(awkward(rng, shape), source, pad=8)
    q, qt = backend.quantize(x, dtype, with_transpose=True, **keywords)
    assert_same(q, *by_the_rule(x, dtype, **keywords))
    assert_same(qt, *by_the_rule(x.mT, dtype, **keywords))


@pytest.mark.parametrize("columns", [4104, 40000])
def test_long_rows(backend, rng, columns):
    x = holding(awkward(rng, (5, columns)), "bf16")
    assert_same(backend.quantize(x, block=(1, None)), *by_the_rule(x, "e4m3", (1, None)))


@pytest.mark.parametrize(("keywords", "scale"), [({"block": None}, 1), ({"scale": 0.25}, 0.25)], ids=str)
def test_an_empty_batch_still_gets_its_one_scale(backend, keywords, scale):
    q, qt = backend.quantize(holding(np.zeros((0, 3, 4, 5)), "f32"), "i8", with_transpose=True, **keywords)
    assert [(each.values.shape, float(each.scale)) for each in (q, qt)] == [
        ((0, 3, 4, 5), scale),
        ((0, 3, 5, 4), scale),
    ]


def test_quotients_next_to_a_tie_round_as_a_division_does(backend, rng):
    steps = np.arange(127, dtype=np.uint8).view(numpy_type("e4m3")).astype(np.float32)
    tops = np.float32(448 * 2.0 ** rng.uniform(-90, 110, (256, 1)))
    tops[0] = 448 * np.nextafter(np.float32(1), np.float32(0))
    near = ((steps[1:] + steps[:-1]) / 2 * (tops / np.float32(448))).view(np.int32)
    x = np.hstack([part for i in (-1, 0, 1) for part in (tops, -tops, (near + i).view(np.float32))])
    assert_same(backend.quantize(holding(x, "f32"), block=(1, 128)), *by_the_rule(x, "e4m3", (1, 128)))


def test_the_transposed_copy_is_row_major_and_padded(rng):
    x = rng.standard_normal((21, 40), np.float32)
    assert gm.quantize(x, block=(1, 128), with_transpose=True)[1].values.strides == (32, 1)
    q, qt = gm.quantize(np.asfortranarray(x), block=(1, 128), with_transpose=True)
    assert q.values.flags.f_contiguous and qt.values.flags.c_contiguous
    assert_same(qt, *by_the_rule(x.T, "e4m3", (1, 128)))
    scale = rng.uniform(1, 2, (21, 1)).astype(np.float32)
    q, qt = gm.quantize(x, scale=scale, with_transpose=True)
    assert_same(qt, q.values.T, scale.T)
    with pytest.raises(gm.ConfigError, match="fp8 and int8"):
        gm.quantize(x, "int4", with_transpose=True)


def both_copies(x):
    return [(each.values, each.scale) for each in gm.quantize(x, block=(1, 128), with_transpose=True)]


def test_the_transposed_copy_under_torch_compile(device):
    torch = pytest.importorskip("torch")
    compiled = torch.compile(both_copies, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (21, 160):
        x = torch.randn(rows, 136, device=device)
        torch.testing.assert_close(compiled(x), both_copies(x), rtol=0, atol=0)


def test_the_transposed_copy_in_jax(rng):
    jax = pytest.importorskip("jax")
    x = rng.standard_normal((21, 136), np.float32)
    for found, own in zip(jax.jit(both_copies)(x), (x, x.T), strict=True):
        assert_same(gm.Scaled(*map(np.asarray, found)), *by_the_rule(own, "e4m3", (1, 128)))
