"""gm.quantize of a traced value has the bits of quantising the f32 result."""

import pickle

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, guarded, holding, integers, launches_of, numpy_type, wide
from test_quantize import assert_same, by_the_rule
from test_ragged import by_k, by_rows
from weights import weight

import gemmery as gm

ROWS = (1, 128)


def times(dtype="e4m3", **keywords):
    return lambda s, factor: gm.quantize(s * factor, dtype, **keywords)


def factors(rng, m, n):
    """Of many sizes. Some rows are zero, extreme, or not finite."""
    found = np.float32(rng.standard_normal((m, n)) * 10.0 ** rng.integers(-3, 4, (m, 1)))
    found[0], found[1], found[2, -3:] = 0, 1e-38, (np.nan, np.inf, -np.inf)
    return holding(found, "f32")


@np.errstate(all="ignore")
def in_f32(sums, factor):
    return np.float32(sums + 0.0) * factor


def outputs(shape, dtype, block=ROWS, **layout):
    grid = (*shape[:-2], *(-(-extent // side) for extent, side in zip(shape[-2:], block, strict=True)))
    return gm.Scaled(guarded(shape, dtype, **layout), guarded(grid, "f32", "n", pad=1))


def assert_written(out, values, scales):
    assert_same(out, values, scales)
    assert_guards_intact(out.values)
    assert_guards_intact(out.scale)


def kernels_of(*call, **keywords):
    return [launch.source.name.split("_")[1] for launch in launches_of(*call, **keywords)]


@pytest.mark.parametrize(
    ("config", "dtype", "launches"),
    [
        (gm.Config(tile=(128, 256, 64), split_k=1), "e4m3", 1),
        (gm.Config(tile=(128, 128, 64), pingpong=True, split_k=1), "i8", 1),
        (gm.Config(tile=(64, 128, 64), split_k=2, combiner="cluster"), "e5m2", 1),
        (gm.Config(tile=(128, 96, 64), split_k=1), "e4m3", 2),
        (gm.Config(mainloop="wgmma", split_k=2), "e4m3", 3),
        (gm.Config(mainloop="mma", split_k=1), "e4m3", 2),
        (gm.Config(mainloop="simt", split_k=1), "e4m3", 3),
    ],
    ids=str,
)
def test_rows_of_128_on_every_mainloop(kernels, rng, config, dtype, launches):
    a, b, factor = (
        integers(rng, (2, 139, 128), "bf16"),
        integers(rng, (2, 128, 304), "bf16", "n"),
        factors(rng, 139, 304),
    )
    keywords = {"epilogue": times(dtype, block=ROWS), "args": (factor,), "config": config}
    out = outputs((2, 139, 304), dtype, pad=16)
    kernels.matmul(a, b, out=out, **keywords)
    assert_written(out, *by_the_rule(in_f32(wide(a) @ wide(b), factor), dtype, ROWS))
    assert len(launches_of(gm.matmul, a, b, **keywords)) == launches


def test_several_bs_of_ragged_rows_beside_other_outputs(backend, rng):
    x, ends = integers(rng, (200, 64), "bf16"), holding([37, 37, 190], "i32")
    ws = tuple(integers(rng, (3, 64, 272), "bf16", "n") for _ in range(2))
    keywords = {"epilogue": lambda g, u: (g, gm.quantize(g * u + 0, block=ROWS), u, gm.reduce.max(g * u))}
    g, u = (by_rows(wide(x), wide(w), ends) for w in ws)
    out = guarded(g.shape, "bf16"), outputs(g.shape, "e4m3"), guarded(g.shape, "bf16"), guarded((200,), "f32")
    backend.ragged_matmul(x, ws, ends, out=out, **keywords)
    assert_written(out[1], *by_the_rule(g * u + 0, "e4m3", ROWS))
    for found, expected in zip((out[0], *out[2:]), (g, u, (g * u).max(-1)), strict=True):
        assert_exact(found, expected)
    assert kernels_of(gm.ragged_matmul, x, ws, ends, **keywords) == ["wgmma", "finish"]


@pytest.mark.parametrize("keywords", [{"block": ROWS}, {"scale": 0.5}], ids=str)
def test_a_large_layer_is_one_kernel(keywords):
    def gated(g, u):
        return gm.quantize(gm.ops.silu(g) * u, **keywords)

    x, w = (np.empty((rows, 4096), numpy_type("bf16")) for rows in (4096, 14336))
    assert kernels_of(gm.matmul, x, (w.T, w.T), epilogue=gated) == ["wgmma"]
    x = gm.Scaled(np.empty(x.shape, numpy_type("e4m3")), np.empty((4096, 32), np.float32))
    w = gm.Scaled(np.empty(w.shape, numpy_type("e4m3")), np.empty((112, 32), np.float32))
    assert kernels_of(gm.matmul, x, w.T, epilogue=lambda s: gated(s, s)) == ["wgmma"]


@pytest.mark.parametrize("block", [ROWS, (128, 1), (128, 128)])
def test_every_block_with_its_transposed_copy(backend, rng, block):
    a, b, factor = integers(rng, (139, 32), "bf16"), integers(rng, (32, 144), "bf16", "n"), factors(rng, 139, 144)
    q, qt = backend.matmul(a, b, epilogue=times(block=block, with_transpose=True), args=(factor,))
    result = in_f32(wide(a) @ wide(b), factor)
    assert_same(q, *by_the_rule(result, "e4m3", block))
    assert_same(qt, *by_the_rule(result.T, "e4m3", block))


@pytest.mark.parametrize(("dtype", "mainloop"), [("e4m3", "wgmma"), ("e5m2", "mma"), ("i8", "wgmma")])
def test_a_fixed_scale(kernels, rng, dtype, mainloop):
    a, b, factor = integers(rng, (70, 32), "bf16"), integers(rng, (32, 144), "bf16", "n"), factors(rng, 70, 144)
    result, keywords = in_f32(wide(a) @ wide(b), factor), {"config": gm.Config(mainloop=mainloop)}
    for scale in (0.3, -7.0, 1e-42, 3e38):
        found = kernels.matmul(a, b, epilogue=times(dtype, scale=scale), args=(factor,), **keywords)
        assert_same(found, *by_the_rule(result, dtype, scale=scale))


@pytest.mark.parametrize("dtype", ["e4m3", "i8"])
def test_a_fixed_scale_among_the_args(backend, rng, dtype):
    a, b = integers(rng, (20, 32), "bf16"), integers(rng, (32, 64), "bf16", "n")
    scale = holding([[0], [np.inf], [np.nan], *rng.uniform(0.01, 1, (17, 1))], "f32")
    found = backend.matmul(
        a, b, epilogue=lambda s, scale: gm.quantize(s + 0, dtype, scale=scale, with_transpose=True), args=(scale,)
    )
    expected = gm.quantize(np.float32(wide(a) @ wide(b) + 0), dtype, scale=scale)
    assert_same(found[0], expected.values, scale)
    assert_same(found[1], expected.values.T, scale.T)


def by_rows_of_128(s):
    return gm.quantize(s + 0, block=ROWS)


def test_the_other_products(backend, rng):
    a, b = integers(rng, (24, 64), "bf16"), integers(rng, (64, 144), "bf16", "n")
    ends, exact = holding([16, 16, 64], "i32"), wide(a) @ wide(b)
    slices = backend.ragged_matmul(a, b, ends, epilogue=by_rows_of_128)
    assert_same(slices, *by_the_rule(by_k(wide(a), wide(b), ends) + 0, "e4m3", ROWS))
    whole, part = backend.grouped_matmul([a, a[:5]], [b, b[:, :141]], epilogue=by_rows_of_128)
    assert_same(whole, *by_the_rule(exact + 0, "e4m3", ROWS))
    assert_same(part, *by_the_rule(exact[:5, :141] + 0, "e4m3", ROWS))
    (fixed,) = backend.grouped_matmul([a], [b], epilogue=lambda s: gm.quantize(s + 0, scale=3))
    assert_same(fixed, *by_the_rule(exact + 0, "e4m3", scale=3))
    stacked = backend.matmul(a.reshape(2, 3, 4, 64), b, epilogue=by_rows_of_128)
    assert_same(stacked, *by_the_rule(exact.reshape(2, 3, 4, 144) + 0, "e4m3", ROWS))
    assert_same(backend.matmul(a, a.T, epilogue=by_rows_of_128), *by_the_rule(wide(a) @ wide(a).T + 0, "e4m3", ROWS))


def test_four_bit_weights(kernels, rng):
    x, (w, dense) = integers(rng, (8, 256), "bf16"), weight(rng, "int4-128", (144, 256), "bf16")
    found = kernels.matmul(x, w.T, epilogue=by_rows_of_128, config=gm.Config(mainloop="mixed", split_k=1))
    assert_same(found, *by_the_rule(wide(x) @ wide(dense).T + 0, "e4m3", ROWS))


def test_no_rows_and_no_k(backend, rng):
    a, b = integers(rng, (24, 64), "bf16"), integers(rng, (64, 144), "bf16", "n")
    empty = backend.matmul(a[:0], b, epilogue=by_rows_of_128)
    assert (
        empty.values.shape == (0, 144)
        and empty.scale.tolist() == gm.quantize(np.ones((0, 144)), block=ROWS).scale.tolist()
    )
    assert_same(
        backend.matmul(a[:, :0], b[:0], epilogue=by_rows_of_128), *by_the_rule(np.zeros((24, 144)), "e4m3", ROWS)
    )


@pytest.mark.parametrize("shape", [None, (), (0, 2, 1, 1)], ids=str)
def test_an_empty_batch_keeps_a_fixed_scale(backend, rng, shape):
    scale = 0.25 if shape is None else holding(np.full(shape, 0.25), "f32")
    a, b = integers(rng, (0, 2, 8, 16), "bf16"), integers(rng, (16, 24), "bf16")
    epilogue = lambda s, scale: gm.quantize(s, "i8", scale=scale, with_transpose=True)  # noqa: E731
    for found in backend.matmul(a, b, epilogue=epilogue, args=(scale,)):
        np.testing.assert_array_equal(found.scale, np.float32(scale), strict=True)


@pytest.mark.parametrize(("batch", "m"), [(0, 8), (3, 0)])
def test_a_stack_without_rows_writes_just_its_scales(backend, rng, batch, m):
    a, b = integers(rng, (batch, m, 16), "bf16"), integers(rng, (16, 144), "bf16")
    out = gm.Scaled(guarded((batch, m, 144), "e4m3"), guarded((batch, max(m, 1), 2), "f32"))
    backend.matmul(a, b, epilogue=lambda s: gm.quantize(s, block=ROWS), out=out)
    assert (out.scale == 1).all()
    assert_guards_intact(out.scale)


def test_a_wider_result_is_rounded_to_f32_first():
    a = np.full((1, 1), 1.0625 + 2.0**-40)
    assert gm.matmul(a, np.ones((1, 1)), epilogue=lambda s: gm.quantize(s, scale=1)).values == 1


def test_plans(rng):
    a, b = rng.standard_normal((2, 20, 20), np.float32)
    expected = by_the_rule(gm.matmul(a, b), "e4m3", ROWS)
    plan = gm.plan(gm.matmul, a, b, epilogue=by_rows_of_128, out=outputs((20, 20), "e4m3"))
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        assert_same(each(a, b), *expected)
        assert_same(each(a, b, out=outputs((20, 20), "e4m3")), *expected)


def layer(x, w, scale):
    def epilogue(s, scale):
        return *gm.quantize(abs(s), block=ROWS, with_transpose=True), s, gm.quantize(s, "e5m2", scale=scale)

    q, qt, y, fixed = gm.matmul(x, w, epilogue=epilogue, args=(scale,))
    return q.values, q.scale, qt.values, qt.scale, y, fixed.values, fixed.scale


def test_pytorch_replays_and_compiles_it(device):
    torch = pytest.importorskip("torch")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    w, scale = torch.randn(16, 144, device=device), torch.tensor(0.3, device=device)
    for rows in (21, 21, 21, 160):
        x = torch.randn(rows, 16, device=device)
        found = layer(x, w, scale)
        q, qt = gm.quantize(found[4].abs(), block=ROWS, with_transpose=True)
        fixed = gm.quantize(found[4], "e5m2", scale=scale)
        expected = q.values, q.scale, qt.values, qt.scale, found[4], fixed.values, scale
        torch.testing.assert_close((found, compiled(x, w, scale)), (expected, expected), rtol=0, atol=0)
    with pytest.raises(gm.ConfigError, match="quantised result has no gradient"):
        layer(x.requires_grad_(), w, scale)


def test_jax(rng):
    jax = pytest.importorskip("jax")
    x, w = np.float32(rng.integers(-3, 4, (2, 21, 16))), np.float32(rng.integers(-3, 4, (16, 144)))
    found = jax.jit(jax.vmap(layer, (0, None, None)))(x, w, np.array(0.3, np.float32))
    for ours, expected in zip(found, layer(x[1], w, np.array(0.3, np.float32)), strict=True):
        np.testing.assert_array_equal(wide(ours[1]), wide(expected), strict=True)


@pytest.mark.parametrize(
    ("epilogue", "keywords", "message"),
    [
        (lambda s: by_rows_of_128(s) * 2, {}, "quantise last"),
        (lambda s: s + by_rows_of_128(s), {}, "quantise last"),
        (lambda s: gm.ops.relu(by_rows_of_128(s).values), {}, "quantise last"),
        (lambda s: gm.ops.relu(by_rows_of_128(s)), {}, "quantise last"),
        (lambda s: gm.reduce.sum(by_rows_of_128(s)), {}, "quantise last"),
        (lambda s: gm.quantize(gm.reduce.sum(s), block=ROWS), {}, "reduced value"),
        (lambda s: gm.quantize(s, block=(1, None)), {}, r"\(1, 128\), \(128, 1\) or \(128, 128\)"),
        (lambda s: gm.quantize(s), {}, "or a fixed scale"),
        (lambda s: gm.quantize(s, "int4"), {}, "float8_e4m3fn"),
        (lambda s: gm.quantize(s, "f16", block=ROWS), {}, "float8_e4m3fn"),
        (lambda s: gm.quantize(s, scale=s), {}, "one of args"),
        (lambda s: gm.quantize(s, scale=np.ones((1, 1))), {}, "args="),
        (lambda s, v: gm.quantize(s, scale=v), {"args": (np.ones(8, np.float32),)}, "ambiguous"),
        (by_rows_of_128, {"symmetric": True}, "symmetric"),
        (by_rows_of_128, {"out_dtype": "f16"}, "give None"),
        (by_rows_of_128, {"out": np.ones((8, 8))}, "gm.Scaled"),
        (by_rows_of_128, {"out": outputs((8, 8), "e4m3", (128, 1))}, "has shape"),
    ],
)
def test_refusals(epilogue, keywords, message):
    with pytest.raises(gm.GemmError, match=message):
        gm.matmul(np.ones((8, 8), np.float32), np.ones((8, 8), np.float32), epilogue=epilogue, **keywords)
