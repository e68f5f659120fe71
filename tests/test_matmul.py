"""gm.matmul's meaning, on every back end."""

import operator
from dataclasses import replace

import numpy as np
import pytest
from harness import LAYOUTS, Backend, assert_exact, assert_guards_intact, guarded, holding, integers, wide
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmery as gm

# One small kernel serves many shapes, which keeps the number of compiles down.
SMALL = gm.Config(tile=(64, 64, 64), cluster=(1, 1), pingpong=False, split_k=1)


def fixed(backend, **changes):
    return {} if backend.name == "cpu" else {"config": replace(SMALL, **changes)}


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((40, 24), (24, 56)),
        ((24,), (24, 56)),
        ((40, 24), (24,)),
        ((24,), (24,)),
        ((3, 40, 24), (24,)),
        ((24,), (3, 24, 56)),
        ((3, 40, 24), (24, 56)),
        ((40, 24), (5, 24, 56)),
        ((2, 1, 8, 24), (1, 3, 24, 16)),
        ((2, 1, 3, 8, 24), (2, 2, 1, 24, 16)),
        ((2, 1, 2, 1, 2, 8, 8), (1, 2, 1, 3, 1, 8, 8)),
        ((0, 8), (8, 8)),
        ((8, 8), (8, 0)),
        ((8, 0), (0, 8)),
        ((0, 8, 8), (8, 8)),
    ],
)
def test_follows_numpys_rules(backend, rng, a_shape, b_shape):
    a, b = integers(rng, a_shape, "f16"), integers(rng, b_shape, "f16")
    result = backend.matmul(a, b, **fixed(backend))
    assert result.dtype == np.float16
    assert_exact(result, wide(a) @ wide(b))


@st.composite
def layouts(draw):
    """A way to lay an array out, and then to view it with other strides."""
    return (
        draw(st.sampled_from("tn")),
        draw(st.sampled_from([0, 0, 1, 8])),
        draw(st.sampled_from([0, 0, 1])),
        draw(st.sampled_from([(1, 1), (1, 1), (-1, 1), (1, -1), (2, 3)])),
    )


def laid_out(shape, dtype, layout):
    order, pad, shift, (down, across) = layout
    array = guarded(
        (*shape[:-2], shape[-2] * abs(down), shape[-1] * abs(across)), dtype, order, pad, shift, align=not pad
    )
    return array[..., ::down, ::across]


def check_strided_product(backend, dtype, sizes, batch, layout, seed, **keywords):
    rng, (m, n, k) = np.random.default_rng(seed), sizes
    a, b, out = (
        laid_out((*batch, *shape), dtype, each) for shape, each in zip(((m, k), (k, n), (m, n)), layout, strict=True)
    )
    a[...], b[...] = rng.integers(-3, 4, a.shape), rng.integers(-3, 4, b.shape)
    backend.matmul(a, b, out=out, **keywords)
    assert_exact(out, wide(a) @ wide(b))
    assert_guards_intact(out)


def strided_products(largest):
    return given(
        sizes=st.tuples(*[st.integers(1, largest) | st.integers(1, largest // 8).map(lambda n: 8 * n)] * 3),
        batch=st.sampled_from([(), (), (3,)]),
        layout=st.tuples(layouts(), layouts(), layouts()),
        seed=st.integers(0, 1000),
    )


@settings(max_examples=60)
@strided_products(150)
def test_any_shape_and_strides(backend, sizes, batch, layout, seed):
    check_strided_product(Backend(backend.name, seed=seed), "f16", sizes, batch, layout, seed, **fixed(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
@settings(max_examples=60)
@strided_products(700)
def test_any_shape_and_strides_by_default(dtype, sizes, batch, layout, seed):
    if dtype == "bf16":  # CuPy, which has the negative strides, is tested on the other types.
        layout = [(*each[:3], tuple(map(abs, each[3]))) for each in layout]
    check_strided_product(Backend("cuda"), dtype, sizes, batch, layout, seed)


@pytest.mark.parametrize("shifted", ["a", "b", "scale", "arg", "c", "out"])
def test_each_array_may_be_misaligned(backend, rng, shifted):
    shapes = {"a": (72, 40), "b": (40, 88), "scale": (1, 88), "arg": (88,), "c": (72, 88), "out": (72, 88)}
    for shift in (0, 1):
        a, b, scale, arg, c, out = (
            integers(rng, shape, "bf16", shift=shift * (name == shifted)) for name, shape in shapes.items()
        )
        backend.matmul(a, gm.Scaled(b, scale), c=c, epilogue=operator.add, args=(arg,), out=out, **fixed(backend))
        assert_exact(out, wide(a) @ wide(b) * wide(scale) + wide(c) + wide(arg))
        assert_guards_intact(out)


def test_c_args_and_scales_may_be_reversed(backend, rng):
    a, b = integers(rng, (72, 40), "f16"), integers(rng, (40, 88), "f16")
    c, arg, scale = (np.flip(integers(rng, shape, "f32")) for shape in ((72, 88), (88,), (72, 1)))
    result = backend.matmul(gm.Scaled(a, scale), b, c=c, epilogue=operator.add, args=(arg,), **fixed(backend))
    assert_exact(result, wide(a) @ wide(b) * wide(scale) + wide(c) + wide(arg))


def test_zero_and_meaningless_strides(backend, rng):
    row, b = integers(rng, (24,), "f16"), integers(rng, (5, 24, 16), "f16")
    for a in (
        np.broadcast_to(row, (9, 24)),
        np.broadcast_to(row[:9, None], (9, 24)),
        np.lib.stride_tricks.as_strided(row, (1, 24), (14, 2)),
    ):
        assert_exact(backend.matmul(a, b, **fixed(backend)), wide(a) @ wide(b))


@pytest.mark.parametrize("order", "tn")
@pytest.mark.parametrize(
    ("c_shape", "c_type"), [((48, 48), "f32"), ((48,), "f16"), ((48, 1), "f64"), ((), "e4m3"), ((2, 1, 48), "i8")]
)
def test_c_broadcasts_and_has_any_type(backend, rng, order, c_shape, c_type):
    a, b, c = integers(rng, (2, 48, 32), "bf16"), integers(rng, (32, 48), "bf16"), integers(rng, c_shape, c_type)
    out = guarded((2, 48, 48), "f32", order)
    assert backend.matmul(a, b, c=c, alpha=2, beta=-0.5, out=out, **fixed(backend)) is out or backend.name == "cuda"
    assert_exact(out, 2 * wide(a) @ wide(b) - 0.5 * wide(c))


@pytest.mark.parametrize("split_k", [1, 2])
def test_a_zero_factor_leaves_its_term_unread(backend, rng, split_k):
    a, b, c = (integers(rng, (72, 72), "f16", "t", 1) for _ in range(3))
    poison, keywords = guarded((72, 72), "f16", "t", 1), fixed(backend, split_k=split_k)
    assert_exact(backend.matmul(a, b, c=poison, beta=0, **keywords), wide(a) @ wide(b))
    assert_exact(backend.matmul(poison, poison, c=c, alpha=0, beta=3, **keywords), 3 * wide(c))
    scaled = gm.Scaled(poison, poison[:, :1]), gm.Scaled(poison, np.inf)
    assert_exact(backend.matmul(*scaled, c=c, alpha=0, **keywords), wide(c))


@pytest.mark.parametrize(("a_shape", "b_shape"), [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8))])
def test_an_empty_result_launches_nothing(kernels, a_shape, b_shape):
    a, b = guarded(a_shape, "f16", pad=3), guarded(b_shape, "f16", pad=3)
    before = gm.cache_info()
    assert kernels.matmul(a, b).size == 0
    assert gm.cache_info() == before


def test_no_k_still_runs_the_epilogue(backend):
    a, b, c = guarded((3, 0), "f16"), guarded((0, 5), "f16"), holding(np.full((3, 5), 4), "f16")
    result = backend.matmul(
        a, b, c=c, beta=0.5, epilogue=lambda acc, bias: acc + bias, args=(holding(np.ones(5), "f16"),)
    )
    assert_exact(result, np.full((3, 5), 3.0))


def test_nan_stays_in_its_own_rows(backend, rng):
    a, b = guarded((70, 37), "f16", align=True), integers(rng, (37, 40), "f16")
    a[33] = 1
    result = backend.matmul(a, b, **fixed(backend))
    assert_exact(result[33], wide(b).sum(axis=0))
    assert np.isnan(np.delete(result, 33, axis=0)).all()


def test_a_row_that_ends_inside_16_bytes_leaves_its_neighbours(backend, rng):
    a = integers(rng, (20, 16), "bf16")
    b = integers(rng, (16, 1001), "bf16", "n")
    out = guarded((20, 1001), "bf16", pad=7)
    backend.matmul(a, b, out=out, **fixed(backend))
    assert_exact(out, wide(a) @ wide(b))
    assert_guards_intact(out)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_sums_are_f32_and_rounded_once(backend, dtype):
    a, b = holding(np.ones((8, 8200)), dtype), holding(np.zeros((8200, 8)), dtype)
    b[:4097], b[-4096:] = 1, -1
    assert_exact(backend.matmul(a, b), np.ones((8, 8)))
    b[:], b[:2048], b[0], b[-2048:] = 0, 2, 3, -2  # Wherever K is cut in two, the parts sum to 4097 and -4096.
    assert_exact(backend.matmul(a, b, **fixed(backend, split_k=2)), np.ones((8, 8)))
    assert_exact(backend.matmul(a[:, :4097], b[:4097], c=holding(-4096, dtype), **fixed(backend)), np.ones((8, 8)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "tile", "cluster"),
    [
        (2048, 3328, (128, 256, 64), (2, 1)),
        (2048, 1664, (256, 128, 64), None),
        (1024, 1664, (128, 128, 64), None),
        (1024, 832, (128, 64, 64), None),
    ],
)
def test_wave_specialised_acceptance(kernels, rng, layout, m, n, tile, cluster):
    m, n, k = (m, n, 4096) if kernels.name == "cuda" else (m // 4, n // 4, 512)
    a = holding(rng.integers(-5, 5, (m, k)), "f16", layout[0])
    b = holding(rng.integers(-5, 5, (k, n)), "f16", layout[1])
    out, config = guarded((m, n), "f16"), gm.Config(tile=tile, cluster=cluster)
    chosen = kernels.run(lambda *ab: gm.plan(gm.matmul, *ab, config=config), a, b).config
    assert (chosen.mainloop, chosen.tile) == ("wgmma", tile)
    kernels.matmul(a, b, out=out, config=config)
    assert_exact(out, wide(a) @ wide(b))


def test_65537_matrices(backend, rng):
    a, b, out = integers(rng, (65537, 8, 8), "f32"), integers(rng, (65537, 8, 8), "f32"), guarded((65537, 8, 8), "f32")
    quick = {"config": gm.Config(tile=(8, 8, 8), warps=(1, 1, 1), split_k=1)} if backend.name == "emulator" else {}
    backend.matmul(a, b, out=out, **quick)
    assert_exact(out, wide(a) @ wide(b))
    assert_guards_intact(out)


@pytest.mark.parametrize("name", ["cpu", "emulator"])
@pytest.mark.parametrize("stride", [2**30, 2**30 + 1])
def test_strides_past_32_bits(rng, name, stride):
    """Only the pages that are touched take memory. test_large.py has the GPU's cases."""
    memory = np.empty(2**31 + 256, np.float16)
    a, out = (np.ndarray((3, 64), np.float16, memory, start, (2 * stride, 2)) for start in (0, 256))
    a[...], out[...] = rng.integers(-3, 4, (3, 64)), np.nan
    b, backend = integers(rng, (64, 64), "f16"), Backend(name)
    assert_exact(backend.matmul(a, b, c=a, **fixed(backend)), wide(a) @ wide(b) + wide(a))
    assert_exact(backend.matmul(a.copy(), b, out=out, **fixed(backend)), wide(a) @ wide(b))


@pytest.mark.parametrize("beta", [0, -2, np.array(-2.0, np.float32)])
def test_alpha_and_beta_may_be_arrays_without_axes(backend, rng, beta):
    a, b, c = (integers(rng, shape, "f16") for shape in ((9, 16), (16, 24), (24,)))
    expected = np.maximum(3 * wide(a) @ wide(b) + beta * wide(c), 0) + wide(c)
    keywords = {"epilogue": lambda acc, c: gm.ops.relu(acc) + c, "args": (c,), "alpha": np.array(3.0, np.float32)}
    assert_exact(backend.run(gm.matmul, a, b, c=c, beta=beta, **keywords), expected)
    assert_exact(backend.run(gm.matmul, a, (b, b), alpha=keywords["alpha"])[1], 3 * wide(a) @ wide(b))


@pytest.mark.filterwarnings("error")
def test_small_bare_products_on_the_host_keep_every_rule():
    huge, x = np.full((3, 3), 1e30, np.float32), np.random.default_rng(0).random((70, 300))[::-1, ::2]
    assert np.isinf(gm.matmul(huge, huge)).all() and np.isinf(gm.grouped_matmul([huge], [huge])[0]).all()
    gram = gm.matmul(x, x.T)
    assert np.array_equal(gram, gram.T)
    assert gm.matmul(np.asfortranarray(huge), np.asfortranarray(huge)).flags.c_contiguous
    for b, error in ((huge[:2], gm.ShapeError), (np.ones((3, 3), np.int8), gm.DTypeError)):
        for call in (lambda b=b: gm.matmul(huge, b), lambda b=b: gm.grouped_matmul([huge] * 2, [huge, b])):
            with pytest.raises(error):
                call()
