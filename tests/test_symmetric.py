"""Symmetric results: seen in the call or promised, on every mainloop, product and framework."""

import pickle

import numpy as np
import pytest
from harness import Backend, assert_exact, assert_guards_intact, choices_of, guarded, holding, integers, wide
from hypothesis import given, settings
from hypothesis import strategies as st
from pool import hopper, mma, simt

import gemmery as gm


def lower_mirrored(full):
    return np.tril(full) + np.tril(full, -1).swapaxes(-1, -2)


def assert_same_bits_as_transpose(result):
    assert result.tobytes() == result.swapaxes(-1, -2).tobytes()


def is_halved(*operands, product=gm.matmul, **keywords):
    (choice,) = choices_of(product, *operands, **keywords)
    spec, problem = choice.spec, choice.problem
    return spec.tiles(problem.m, problem.n) * np.prod(spec.cluster_tile) < 0.75 * problem.m * problem.n


KERNELS = [
    ("bf16", "bf16", hopper(128, 256, cluster=(2, 1))),
    ("bf16", "f32", hopper(128, 208, cluster=(1, 2))),
    ("f16", "f16", hopper(192, 192)),
    ("f16", "f16", hopper(128, 128, pingpong=True, split_k="stream")),
    ("f16", "f64", hopper(64, 24, split_k=2)),
    ("e4m3", "e4m3", hopper(128, 128, 128)),
    ("i8", "i32", hopper(64, 64, 128, cluster=(4, 1))),
    ("bf16", "f32", hopper(64, 128, stages=3)),
    ("bf16", "bf16", mma((128, 64, 32), (2, 2, 1))),
    ("f64", "f64", mma((32, 64, 32), (2, 2, 1), split_k=3)),
    ("f32", "f32", simt((128, 64, 8), (2, 2, 1))),
    ("f32", "f32", simt((16, 32, 8), (2, 2, 2), split_k="stream")),
]


@pytest.mark.parametrize(("dtype", "out_type", "fields"), KERNELS, ids=str)
@pytest.mark.parametrize("aligned", [True, False])
def test_the_lower_triangle_is_mirrored(kernels, rng, dtype, out_type, fields, aligned):
    """The promise is false here, so that a wrong triangle shows."""
    for side, batch in ((16, ()), (272, (2,)), (2 * fields["tile"][0] + 304, ())):
        side, config = side - (not aligned), gm.Config(**{"split_k": 1} | fields)
        a = integers(rng, (*batch, side, 272), dtype, limit=1)
        b = integers(rng, (*batch, 272, side), dtype, "n", limit=1)
        out = guarded((*batch, side, side), out_type, shift=not aligned)
        kernels.matmul(a, b, out=out, symmetric=True, config=config)
        assert_exact(out, lower_mirrored(wide(a) @ wide(b)))
        assert_guards_intact(out)


@settings(max_examples=30)
@given(
    side=st.integers(1, 70),
    batch=st.integers(1, 2),
    tile=st.sampled_from([(64, 64), (64, 40), (64, 256), (128, 64)]),
    split_k=st.sampled_from([1, 2, "stream"]),
    sms=st.integers(1, 9),
    band=st.integers(1, 3),
)
def test_each_element_is_written_once(side, batch, tile, split_k, sms, band):
    """Adding in place counts the visits."""
    a, out = np.ones((batch, 8 * side, 128), np.float16), np.ones((batch, 8 * side, 8 * side), np.float32)
    config = gm.Config(tile=(*tile, 64), cluster=(1, 1), pingpong=False, split_k=split_k, band=band)
    Backend("emulator", sms=sms).matmul(a, a.mT, c=out, out=out, symmetric=True, config=config)
    assert (out == 129).all()


@pytest.mark.parametrize("order", ["t", "n"])
def test_an_epilogue_sees_the_lower_triangle_of_its_arguments(backend, rng, order):
    a, b, bias = integers(rng, (136, 64), "f16"), integers(rng, (64, 136), "f16"), integers(rng, (136,), "f32")
    c, other = integers(rng, (136, 136), "f32", order), guarded((136, 136), "f16")
    total = 2 * wide(a) @ wide(b) + wide(c)
    keywords = {"epilogue": lambda s, bias: (s + bias, gm.ops.relu(s)), "args": (bias,), "symmetric": True}
    backend.matmul(a, b, alpha=2, c=c, out=(c, other), **keywords)
    assert_exact(c, lower_mirrored(total + wide(bias)))
    assert_exact(other, lower_mirrored(np.maximum(total, 0)))


def test_the_other_products(backend, rng):
    a, b, keywords = integers(rng, (200, 96), "f16"), integers(rng, (96, 200), "f16"), {"symmetric": True}
    halves = lower_mirrored(np.stack([wide(a[:, span]) @ wide(b[span]) for span in (slice(48), slice(48, 96))]))
    assert_exact(backend.partitioned_matmul(a, b, 2, **keywords), halves)
    assert_exact(backend.ragged_matmul(a, b, holding([48, 96], "i32"), **keywords), halves)
    stack = integers(rng, (3, 200, 96), "f16")
    assert_exact(backend.matmul(stack, b, **keywords), lower_mirrored(wide(stack) @ wide(b)))


@pytest.mark.parametrize("scheduler", ["device", "host"])
def test_a_group(kernels, rng, scheduler):
    sides = (8, 64, 72, 200, 264, 328)
    a, b = ([integers(rng, (side, 32)[::way], "f16") for side in sides] for way in (1, -1))
    config = gm.Config(tile=(64, 40, 64), pingpong=False, scheduler=scheduler)
    for x, y, result in zip(a, b, kernels.grouped_matmul(a, b, symmetric=True, config=config), strict=True):
        assert_exact(result, lower_mirrored(wide(x) @ wide(y)))


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("bf16", None), ("e4m3", None), ("f32", None), ("f32", "tf32"), ("f32", "bf16x6"), ("f64", None)],
)
@pytest.mark.parametrize("order", ["t", "n"])
def test_a_matrix_times_its_transpose_is_symmetric_bit_for_bit(backend, rng, dtype, precision, order):
    """The short and the small products are cheaper whole, and must be symmetric all the same."""
    for shape in (
        ((1000, 1536), (1000, 32), (40, 256), (104, 16384))
        if backend.name == "cuda"
        else ((280, 512), (40, 32), (24, 4096))
    ):
        x = holding(rng.standard_normal(shape), dtype, order)
        result = backend.matmul(x, x.T, precision=precision, out_dtype="f64" if dtype == "f64" else "f32")
        assert_same_bits_as_transpose(result)
        tolerance = {"f64": 1e-14, "e4m3": 1e-3}.get(dtype, 2e-3 if precision == "tf32" else 1e-5)
        assert np.abs(result - wide(x) @ wide(x).T).max() < tolerance * shape[1]


@pytest.mark.parametrize("scales", [(1, 1), (264, 1), (264, 2)])
def test_a_scaled_matrix_times_its_transpose(backend, rng, scales):
    """The values' products are exact, and only the scales round."""
    x = gm.Scaled(integers(rng, (264, 256), "e4m3"), holding(rng.uniform(0.5, 1, scales), "f32"))
    result = backend.matmul(x, x.T, out_dtype="f32")
    values = wide(x.values) * np.repeat(wide(x.scale), 256 // scales[1], axis=1)
    assert_same_bits_as_transpose(result)
    np.testing.assert_allclose(result, values @ values.T, atol=2e-3)


def test_what_is_seen_to_be_symmetric():
    x, row, one = np.empty((2, 4096, 4096), np.float16), np.empty(4096, np.float32), np.empty((2, 1, 1), np.float32)
    scale, add = np.empty((2, 4096, 1), np.float32), {"epilogue": lambda s, arg: s + arg}
    assert is_halved(x, x.mT) and is_halved(x.mT, x) and is_halved(x[0], x[0].T, alpha=2, epilogue=gm.ops.tanh)
    assert is_halved(x, x.mT, args=(one,), **add) and is_halved(x, x.mT, c=row, beta=0)
    assert is_halved(gm.Scaled(x, scale), gm.Scaled(x, scale).mT) and is_halved(gm.Scaled(x, 2.0), x.mT)
    assert is_halved(gm.Mapped(x, gm.ops.relu), gm.Mapped(x.mT, gm.ops.relu))
    assert is_halved(x[0], x[0].T, np.array([4096]), product=gm.ragged_matmul)
    for a, b, keywords in [
        (x, x, {}),
        (x[0], x[1].T, {}),
        (x, x[0].T, {}),
        (x[0, :, :2048], x[0, :, ::2].T, {}),
        (x, x.mT, {"c": row}),
        (x, x.mT, {"args": (row,), **add}),
        (x, x.mT, {"batch_invariant": True}),
        (x, (x.mT, x.mT), {}),
        (gm.Scaled(x, scale), x.mT, {}),
        (gm.Scaled(x, scale), gm.Scaled(x, scale.copy()).mT, {}),
        (gm.Mapped(x, gm.ops.relu), x.mT, {}),
    ]:
        assert not is_halved(a, b, **keywords)


@pytest.mark.gpu
def test_views_that_only_start_together_stay_apart_when_copied_to_the_gpu(rng):
    x = integers(rng, (1024, 2048), "f16", limit=1)
    with gm.device("cuda"):
        assert_exact(gm.matmul(x[:, :1024], x[:, ::2].T), wide(x[:, :1024]) @ wide(x[:, ::2]).T)


def test_any_config_serves_a_product_that_is_seen_to_be_symmetric(kernels, rng):
    x = integers(rng, (264, 256), "f16")
    config = gm.Config(tile=(104, 128, 64), warps=(1, 8, 1), split_k=2)
    assert_exact(kernels.matmul(x, x.T, config=config), wide(x) @ wide(x).T)


def test_a_plan_follows_what_it_is_given(rng):
    x, y = (integers(rng, (520, 512), "f16", limit=1) for _ in range(2))
    with gm.device("emulator"):
        seen, promised = gm.plan(gm.matmul, x, x.T), gm.plan(gm.matmul, x, y.T, symmetric=True)
    assert "triangular" in seen.source
    for plan in (seen, pickle.loads(pickle.dumps(seen))):
        assert_exact(plan(x, y.T), wide(x) @ wide(y).T)
        assert_exact(plan(y, y.T), wide(y) @ wide(y).T)
    assert_exact(promised(y, x.T), lower_mirrored(wide(y) @ wide(x).T))


@pytest.mark.parametrize("promised", [False, True])
def test_precompile_varies_both_sides(promised, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    unseen = gm.ops.define("unseen", cuda=f"x /* Promised: {promised}. */", numpy=lambda x: x)
    x, keywords = np.ones((520, 512), np.float16), {"symmetric": promised, "epilogue": unseen}
    with gm.device("emulator"):
        gm.matmul(x[:8], x[:8].T)  # So that the emulator's own runtime is compiled.
        gm.precompile(gm.matmul, x[:8], x[:8].T, rows=[520], **keywords)
        before = gm.cache_info().compiles
        gm.plan(gm.matmul, x, x.T, **keywords)
    assert gm.cache_info().compiles == before


def test_refusals(backend):
    x, out = np.ones((8, 16), np.float16), np.ones((8, 16), np.float16)
    for product, operands, keywords, error, message in [
        ("matmul", (x, x.T @ x), {"out": out}, gm.ShapeError, r"square matrices, but the result has shape \(8, 16\)"),
        ("matmul", (x[0], x[0]), {}, gm.ShapeError, "square"),
        ("grouped_matmul", ([x, x], [x.T, x.T[:, :4]]), {}, gm.ShapeError, "problem 1: .*square"),
        ("ragged_matmul", (x, x.T[None], np.array([8])), {}, gm.ConfigError, "groups of rows"),
        ("matmul", (x, x.T), {"batch_invariant": True}, gm.ConfigError, "batch invariant"),
        ("matmul", (x, x.T), {"symmetric": "lower"}, gm.ConfigError, "True or False"),
    ]:
        with pytest.raises(error, match=message):
            getattr(backend, product)(*operands, **{"symmetric": True} | keywords)
    assert (out == 1).all()


def test_a_repeated_call_on_tensors_tells_a_transpose_from_another_matrix(device):
    import torch

    x, y = torch.randint(-1, 2, (2, 2048, 2048) if device == "cuda" else (2, 64, 64), device=device).float()
    plans = [gm.plan(gm.matmul, x, b.T) for b in (x, y)]
    for product in (gm.matmul, *plans):
        for a, b in [(x, x), (x, y), (y, y), (y, x)] * 2:
            assert torch.equal(product(a, b.T), a @ b.T)


def _step(matmul, tanh, x, u, **promise):
    """Both products are symmetric, but not the partial derivatives that the second one's epilogue needs."""
    gram = matmul(x, x.mT)
    scaling = {"epilogue": lambda s, row, column: tanh(s * row * column), "args": (u[:, None], u[None])}
    return matmul(matmul(gram, gram, c=gram, alpha=0.01, **promise), gram, alpha=1e-4, **scaling, **promise)


def _plainly(a, b, c=0, alpha=1, epilogue=lambda s: s, args=()):
    return epilogue(alpha * a @ b + c, *args)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_those_of_the_whole_product(device, compiled):
    import torch

    x, u = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((2, 40, 24), (40,))
    )
    weights = torch.randn(2, 40, 40, dtype=torch.float64, device=device)

    def ours(x, u):
        return _step(gm.matmul, gm.ops.tanh, x, u, symmetric=True)

    result = (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)(x, u)
    expected = _step(_plainly, torch.tanh, x, u)
    assert torch.equal(result, result.mT)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, u), weights) for each in (result, expected)))


def test_jax(rng):
    jax = pytest.importorskip("jax")
    x, u, weights = (
        jax.numpy.asarray(rng.standard_normal(shape), "float32") for shape in ((2, 40, 24), (40,), (2, 40, 40))
    )

    def ours(x, u):
        return jax.vmap(lambda each: _step(gm.matmul, gm.ops.tanh, each, u, symmetric=True))(x)

    with jax.default_matmul_precision("highest"):
        functions = jax.jit(ours), lambda x, u: _step(_plainly, jax.numpy.tanh, x, u)
        (result, pull), (expected, pull_expected) = (jax.vjp(function, x, u) for function in functions)
        assert (result == result.mT).all()
        for found, wanted in zip((result, *pull(weights)), (expected, *pull_expected(weights)), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())
