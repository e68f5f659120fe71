"""Scaled operands and gm.quantize."""

import numpy as np
import pytest
from harness import Backend, assert_exact, holding, integers, numpy_type, wide
from test_ragged import by_k, by_rows

import gemmery as gm


def expanded(scaled):
    scale = wide(scaled.scale)
    for axis, (count, extent) in enumerate(zip(scale.shape, scaled.shape, strict=False)):
        if count not in (1, extent):
            scale = np.repeat(scale, 128, axis).take(range(extent), axis)
    return wide(scaled.values) * scale


def scaled(rng, shape, dtype, order, block, **layout):
    """Scales are powers of two, so results stay exact."""
    grid = (
        (*shape[:-2], *(-(-extent // (side or extent)) for side, extent in zip(block, shape[-2:], strict=True)))
        if block
        else ()
    )
    return gm.Scaled(integers(rng, shape, dtype, order, **layout), holding(2.0 ** rng.integers(-2, 3, grid), "f32"))


GRAINS = {
    "tensor": (None, None),
    "row": ((1, None), (None, 1)),
    "block": ((1, 128), (128, 128)),
    "transposed": ((128, 128), (128, 1)),
    "one": ((128, None), None),
}


@pytest.mark.parametrize("layout", ["tn", "nt"])
@pytest.mark.parametrize("grain", GRAINS)
def test_every_grain(backend, rng, grain, layout):
    a, b = (
        scaled(rng, shape, "e4m3", order, block)
        for shape, order, block in zip(((150, 300), (300, 270)), layout, GRAINS[grain], strict=True)
    )
    assert_exact(backend.matmul(a, b, out_dtype="f32"), expanded(a) @ expanded(b))


@pytest.mark.parametrize(
    "config",
    [
        gm.Config(tile=(256, 128, 128), cluster=(1, 2)),
        gm.Config(tile=(128, 192, 128), cluster=(2, 1), split_k=2),
        gm.Config(mainloop="mma", tile=(64, 96, 64), warps=(2, 2, 1)),
        gm.Config(mainloop="simt"),
    ],
    ids=str,
)
def test_block_scales_on_every_mainloop(kernels, rng, config):
    a, b = scaled(rng, (2, 270, 400), "e4m3", "t", (1, 128)), scaled(rng, (2, 400, 400), "e5m2", "n", (128, 128))
    assert_exact(kernels.matmul(a, b, out_dtype="f32", config=config), expanded(a) @ expanded(b))


@pytest.mark.parametrize("grain", ["row", "block"])
def test_scales_in_every_product(backend, rng, grain):
    ends, blocks = holding([37, 37, 290], "i32"), GRAINS[grain]
    x, w, dy = (
        scaled(rng, shape, "e4m3", order, blocks[i > 0])
        for i, (shape, order) in enumerate((((300, 304), "t"), ((3, 304, 144), "n"), ((304, 144), "n")))
    )
    assert_exact(backend.ragged_matmul(x, w, ends, out_dtype="f32"), by_rows(expanded(x), expanded(w), ends))
    assert_exact(backend.ragged_matmul(x, dy, ends, out_dtype="f32"), by_k(expanded(x), expanded(dy), ends))
    assert_exact(backend.grouped_matmul([x], [dy], out_dtype="f32")[0], expanded(x) @ expanded(dy))
    assert_exact(
        backend.matmul(x, (dy, dy), epilogue=lambda p, q: p + q, out_dtype="f32"), 2 * expanded(x) @ expanded(dy)
    )


def test_block_scales_may_be_misaligned_and_a_nan_one_stays_in_its_block(backend, rng):
    x, dy = scaled(rng, (130, 300), "e4m3", "t", (1, 128)), scaled(rng, (300, 144), "e4m3", "n", (128, 128))
    x.scale[:, 1] = dy.scale[1] = x.scale[7] = np.nan
    ends = holding([100, 128, 128, 256, 300], "i32")
    for shifts in ((0, 0), (1, 0), (0, 1)):
        a, b = (gm.Scaled(s.values, holding(s.scale, "f32", shift=i)) for s, i in zip((x, dy), shifts, strict=True))
        assert_exact(backend.ragged_matmul(a, b, ends, out_dtype="f32"), by_k(expanded(a), expanded(b), ends))


@pytest.mark.parametrize("m", [8, 200])
@pytest.mark.parametrize("block", [(None, 1), (128, 128)])
def test_16_bit_activations_with_fp8_weights(backend, rng, m, block):
    a, b = integers(rng, (m, 272), "bf16"), scaled(rng, (272, 144), "e4m3", "n", block)
    assert_exact(backend.matmul(a, b, out_dtype="f32"), wide(a) @ expanded(b))


def test_thin_products_convert_weights_inside_the_kernel(rng):
    weights = integers(rng, (2048, 2048), "e4m3", "n")
    with gm.device("emulator", sms=132):
        assert gm.plan(gm.matmul, integers(rng, (8, 2048), "bf16"), weights).workspace_bytes < weights.nbytes


def test_numbers_scale_any_type_and_transpose(backend, rng):
    a, b = gm.Scaled(integers(rng, (20, 32), "i8"), 0.5), scaled(rng, (24, 32), "i8", "t", (1, None))
    assert_exact(backend.matmul(a, b.T, out_dtype="f32"), expanded(a) @ expanded(b).T)


@pytest.mark.parametrize(
    ("scale", "message"),
    [((256,), "ambiguous"), ((3, 1), "does not fit"), ((1, 256), "does not fit"), ((1, 1, 1), "ambiguous")],
)
def test_scales_that_do_not_fit_are_refused(scale, message):
    values = np.ones((256, 256), numpy_type("e4m3"))
    with pytest.raises(gm.ShapeError, match=message):
        gm.matmul(gm.Scaled(values, np.ones(scale, np.float32)), values)


@pytest.mark.parametrize("block", [None, (1, None), (None, 1), (1, 128), (128, 1), (128, 128), (None, None)])
@pytest.mark.parametrize(
    ("shape", "source", "order", "target", "largest"),
    [((130, 264), "bf16", "t", "e4m3", 448), ((2, 131, 141), "f32", "n", "i8", 127)],
)
def test_quantize(backend, rng, block, shape, source, order, target, largest):
    x = holding(rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 3, (shape[-2], 1)), source, order)
    x[..., :128, :128] = x[..., 0, :] = 0
    result = backend.quantize(x, target, block=block)
    magnitudes = np.abs(x.astype(np.float32))
    for axis, side in zip((-2, -1), block or (), strict=False):
        magnitudes = np.stack(
            [part.max(axis) for part in np.split(magnitudes, range(side or 10**9, shape[axis], side or 1), axis)], axis
        )
    scale = (magnitudes if block else magnitudes.max()) / np.float32(largest)
    np.testing.assert_array_equal(result.scale, np.where(scale == 0, 1, scale), strict=True)
    quotient = x.astype(np.float32) / expanded(gm.Scaled(np.ones(shape), result.scale)).astype(np.float32)
    assert_exact(result.values, np.rint(quotient) if target == "i8" else quotient)


def test_quantize_with_a_fixed_scale(backend):
    x = holding([[1, -3, 1e6, np.inf], [8, np.nan, -1e6, 0]], "f32")
    assert_exact(
        backend.quantize(x, "e5m2", scale=0.5).values, np.array([[2, -6, 57344, np.inf], [16, np.nan, -57344, 0]])
    )
    assert_exact(
        backend.quantize(x, "e4m3", scale=holding([[1], [4]], "f32")).values,
        np.array([[1, -3, 448, np.nan], [2, np.nan, -448, 0]]),
    )


def test_quantize_ignores_nan_and_infinity_in_a_scale(backend):
    result = backend.quantize(holding([[np.nan, np.inf, -896, 2]], "f32"))
    assert result.scale == 2
    assert_exact(result.values, np.array([[np.nan, np.nan, -448, 1]]))


def test_quantize_keeps_column_major_order():
    assert Backend("cpu").quantize(np.ones((8, 16), np.float32).T).values.flags.f_contiguous


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"block": (1, 64)}, gm.ShapeError),
        ({"block": 128}, gm.ShapeError),
        ({"dtype": "f16"}, gm.DTypeError),
        ({"scale": 0}, gm.ConfigError),
        ({"scale": np.ones((3, 1), np.float32)}, gm.ShapeError),
    ],
)
def test_quantize_refuses(keywords, error):
    with pytest.raises(error):
        gm.quantize(np.ones((256, 256), np.float32), **keywords)


def test_two_wide_bs_are_promoted_in_turn(kernels, rng):
    a, bs = integers(rng, (140, 384), "e4m3"), [integers(rng, (200, 384), "e4m3") for _ in range(2)]
    of_a, of_bs = 2.0 ** rng.integers(-2, 2, (140, 3)), 2.0 ** rng.integers(-2, 2, (2, 2, 3))
    operands = [gm.Scaled(b, scale.astype(np.float32)).T for b, scale in zip(bs, of_bs, strict=True)]
    config = gm.Config(tile=(128, 128, 128), cluster=(1, 1), pingpong=False, split_k=1)
    found = kernels.matmul(gm.Scaled(a, of_a.astype(np.float32)), tuple(operands), out_dtype="f32", config=config)
    for result, b, scale in zip(found, bs, of_bs, strict=True):
        assert_exact(result, wide(a) * of_a.repeat(128, 1) @ (wide(b) * scale.repeat(128, 0).repeat(128, 1)[:200]).T)


@pytest.mark.parametrize("order", ["t", "n"])
@pytest.mark.parametrize(("tile", "b_grain"), [((128, 256, 128), 128), ((256, 112, 128), 1), ((128, 256, 128), 1)])
def test_scales_of_many_steps_in_either_order(kernels, rng, tile, b_grain, order):
    """More steps than there are slots, and a late block whose scales multiply to more than a float holds."""
    a, b = scaled(rng, (300, 1400), "e4m3", "t", (1, 128)), scaled(rng, (1400, 272), "e4m3", "n", (128, b_grain))
    a, b = (gm.Scaled(each.values, holding(each.scale, "f32", order)) for each in (a, b))
    a.scale[150, 9] = b.scale[9, 0] = 2.0**70
    a.values[:, 9 * 128 : 10 * 128] = 0
    config = gm.Config(mainloop="wgmma", tile=tile, warps=(8, 1, 1), cluster=(1, 1), split_k=1)
    assert_exact(kernels.matmul(a, b, out_dtype="float32", config=config), expanded(a) @ expanded(b))
