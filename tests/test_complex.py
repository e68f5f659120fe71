"""Complex products, and operands of unequal types. Small Gaussian integers make most results exact."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from harness import assert_guards_intact, guarded, holding, integers, launches_of, numpy_type

import gemmery as gm
from gemmery.algorithms.induced import recipe
from gemmery.runtime.memo import MEMO

TYPES = ("c64", "c128")


def gaussian(rng, shape, dtype="c64", *layout, **options):
    return holding(rng.integers(-3, 4, shape) + 1j * rng.integers(-3, 4, shape), dtype, *layout, **options)


def wide(array):
    return np.asarray(array).astype(np.complex128)


def assert_equal(result, expected):
    assert result.shape == np.shape(expected)
    np.testing.assert_array_equal(wide(result), expected)


def conjugated(array):
    return gm.Mapped(array, gm.ops.conj)


def breadth(backend, cases, on_emulator):
    """Every case on the host. Each new kernel costs a compile, so a GPU takes a few more than the emulator."""
    return list(cases)[
        :: {"cpu": 1, "emulator": on_emulator, "cuda": min(13, (on_emulator + 1) // 2 | 1)}[backend.name]
    ]


@pytest.mark.parametrize("dtype", TYPES)
def test_layouts_and_conjugations(backend, rng, dtype):
    cases = itertools.product(((70, 66, 35), (3, 130, 9), (1, 1, 1)), "tn", "tn", "tn", (0, 1, 2, 3))
    for (m, n, k), a_order, b_order, order, flips in breadth(backend, cases, 47):
        a, b = gaussian(rng, (m, k), dtype, a_order, pad=1), gaussian(rng, (k, n), dtype, b_order, shift=1)
        out = guarded((m, n), dtype, order, pad=2)
        backend.matmul(conjugated(a) if flips & 1 else a, conjugated(b) if flips & 2 else b, out=out)
        assert_equal(out, (wide(a).conj() if flips & 1 else wide(a)) @ (wide(b).conj() if flips & 2 else wide(b)))
        assert_guards_intact(out)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_few_rows_by_a_large_matrix_copy_nothing(backend, rng, dtype):
    cases = itertools.product((((), 1), ((2,), 3)), (False, True), (False, True))
    for (batch, rows), flips_a, flips_b in breadth(backend, cases, 3):
        a, b = gaussian(rng, (*batch, rows, 37), dtype), gaussian(rng, (*batch, 37, 71), dtype, pad=1)
        out, bias = gaussian(rng, (*batch, rows, 71), dtype), gaussian(rng, (71,), dtype)
        expected = 1j * (a.conj() if flips_a else a) @ (b.conj() if flips_b else b) + 2 * out + bias
        operands = conjugated(a) if flips_a else a, conjugated(b) if flips_b else b
        keywords = {"alpha": 1j, "beta": 2, "c": out, "out": out, "epilogue": lambda s, x: s + x, "args": (bias,)}
        backend.matmul(*operands, **keywords)
        assert_equal(out, expected)
        assert_guards_intact(out)
        with gm.device("emulator"):
            assert gm.plan(gm.matmul, *operands).workspace_bytes < b.nbytes / 2


@pytest.mark.parametrize("dtype", TYPES)
def test_a_hermitian_result_in_a_strided_output(rng, dtype):
    a = gaussian(rng, (8, 2), dtype)
    for step in range(1, 6):
        out = np.zeros((8, 8 * step), a.dtype)[:, ::step]
        assert_equal(gm.matmul(a, conjugated(a.T), out=out), a @ a.conj().T)


def test_batches_vectors_and_empty_products(backend, rng):
    shapes = [((2, 1, 5, 6), (3, 6, 4)), ((6,), (2, 6, 4)), ((5, 0), (0, 4)), ((6,), (6,)), ((0, 6), (6, 4))]
    for of_a, of_b in breadth(backend, shapes, 2):
        a, b = gaussian(rng, of_a), gaussian(rng, of_b)
        assert_equal(backend.matmul(a, b), wide(a) @ wide(b))


def test_complex_factors_update_c_in_place(backend, rng):
    a, b, c = gaussian(rng, (20, 300)), gaussian(rng, (300, 12)), gaussian(rng, (20, 12))
    expected = (2 - 1j) * wide(a) @ wide(b) + 3j * wide(c)
    config = None if backend.name == "cpu" else gm.Config(split_k=3)
    backend.matmul(a, b, c=c, out=c, alpha=2 - 1j, beta=3j, config=config)
    assert_equal(c, expected)
    backend.matmul(a, b, c=guarded((20, 12), "c64"), out=c, alpha=1j, beta=0j, config=config)
    assert_equal(c, 1j * wide(a) @ wide(b))
    backend.matmul(guarded((20, 300), "c64"), b, c=c, out=c, alpha=0j, beta=1j, config=config)
    assert_equal(c, -wide(a) @ wide(b))


def test_a_small_imaginary_part_keeps_its_digits(backend):
    a, b = np.full((4, 4), 1 + 2**-40 * 1j, np.complex64), np.full((4, 4), 1 + 2**-41 * 1j, np.complex64)
    assert_equal(backend.matmul(a, b), np.full((4, 4), 4 + 12 * 2**-41 * 1j))


def test_the_other_products(backend, rng):
    a, b, many = gaussian(rng, (9, 11)), gaussian(rng, (11, 6)), gaussian(rng, (3, 11, 6))
    ends, spans = np.array([2, 2, 7]), [slice(0, 2), slice(2, 2), slice(2, 7)]
    by_rows = [wide(a[span]) @ wide(each) for span, each in zip(spans, many, strict=True)]
    assert_equal(backend.ragged_matmul(a, many, ends), np.concatenate([*by_rows, np.zeros((2, 6))]))
    assert_equal(backend.ragged_matmul(a, b, ends), np.stack([wide(a[:, each]) @ wide(b[each]) for each in spans]))
    thirds = slice(0, 3), slice(3, 6), slice(6, 11)
    assert_equal(backend.partitioned_matmul(a, b, 3), np.stack([wide(a[:, each]) @ wide(b[each]) for each in thirds]))
    first, second = backend.grouped_matmul([a, a[:4, :5]], [b, b[:5]])
    assert_equal(first, wide(a) @ wide(b))
    assert_equal(second, wide(a[:4, :5]) @ wide(b[:5]))


def test_gathered_mapped_and_scaled_operands(backend, rng):
    a, b, index = gaussian(rng, (9, 11)), gaussian(rng, (11, 6)), np.array([8, -1, 0, 3, 9])
    rows = np.where(((index >= 0) & (index < 9))[:, None], a[index % 9], 0)
    found = backend.matmul(gm.Gathered(a, index), gm.Mapped(b, lambda z: z * z + 1j))
    assert_equal(found, wide(rows) @ (wide(b) ** 2 + 1j))
    scale = integers(rng, (1, 6), "f32")
    assert_equal(backend.matmul(gm.Gathered(a, index).T, gm.Scaled(b[:5], scale)), wide(rows).T @ (b[:5] * scale))


@pytest.mark.parametrize("dtype", TYPES)
def test_hermitian_and_symmetric_results(backend, rng, dtype):
    a = holding(rng.standard_normal((75, 40)) + 1j * rng.standard_normal((75, 40)), dtype)
    for order in breadth(backend, "nt", 2):
        out = guarded((75, 75), dtype, order, pad=1)
        backend.matmul(a, conjugated(a.T), out=out)
        assert_equal(out, wide(out).conj().T)
        np.testing.assert_allclose(out, wide(a) @ wide(a).conj().T, atol=1000 * np.finfo(out.dtype).eps)
        assert_guards_intact(out)
    if backend.name != "emulator" or dtype == "c64":
        square = backend.matmul(a, a.T)
        assert_equal(square, wide(square).T)
        np.testing.assert_allclose(square, wide(a) @ wide(a).T, atol=1000 * np.finfo(out.dtype).eps)


def test_only_a_hermitian_result_is_mirrored(rng):
    a = gaussian(rng, (512, 64))

    def is_halved(*operands, **keywords):
        return any("triangular" in each.source.name for each in launches_of(gm.matmul, *operands, **keywords))

    assert is_halved(a, conjugated(a.T)) and is_halved(conjugated(a), a.T, alpha=2.0) and is_halved(a, a.T, alpha=1j)
    for keywords in ({"alpha": 1j}, {"epilogue": gm.ops.imag}, {"c": np.array(1j)}):
        assert not is_halved(a, conjugated(a.T), **keywords)
    assert_equal(gm.matmul(a, conjugated(a.T), alpha=1j), 1j * wide(a) @ wide(a).conj().T)


def everything(ops, z, w, x):
    return (
        (z * w - x) / (w + 5) + z.conj() * 2j - x / w,
        abs(z) + z.real * ops.imag(w),
        ops.exp(z / 8) + ops.log(w) * ops.sqrt(z) + ops.tanh(w),
        ops.where(x > 0, z**2, w**-3) + w**z.imag * 0.5**w + (z == w) - ops.where(z != 0, x, -z),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("c64", 2e-5), ("c128", 1e-13)])
def test_epilogues(backend, rng, dtype, tolerance):
    a, b, x = gaussian(rng, (7, 2), dtype), gaussian(rng, (2, 6), dtype) / 4, integers(rng, (7, 1), "f32")
    w = holding(rng.standard_normal(6) + 1j * rng.standard_normal(6), dtype)
    found = backend.matmul(a, b, epilogue=lambda *values: everything(gm.ops, *values), args=(w, x))
    assert [each.dtype for each in found] == [a.dtype, a.real.dtype, a.dtype, a.dtype]
    for ours, expected in zip(found, everything(np, wide(a) @ wide(b) + 0.0, wide(w), x), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def test_reductions_and_several_bs(backend, rng):
    a, b, other = gaussian(rng, (20, 9)), gaussian(rng, (9, 12)), gaussian(rng, (9, 12))

    def epilogue(z, w):
        return gm.reduce.sum(z * w.conj(), axis=-1), gm.reduce.argmax(z.real, axis=-2)

    sums, places = backend.matmul(a, (b, other), epilogue=epilogue)
    assert sums.dtype == np.complex64
    assert_equal(sums, (wide(a) @ wide(b) * (wide(a) @ wide(other)).conj()).sum(axis=-1))
    assert_equal(places, (wide(a) @ wide(b)).real.argmax(axis=-2))


def test_a_real_product_may_have_a_complex_result(backend, rng):
    a, b, c = integers(rng, (16, 8), "bf16"), integers(rng, (8, 24), "bf16"), gaussian(rng, (24,))
    found = backend.matmul(a, b, c=c, alpha=1j)
    assert found.dtype == np.complex64
    assert_equal(found, 1j * a.astype(float) @ b.astype(float) + c)
    assert_equal(gm.matmul(a, b, out_dtype="complex128"), a.astype(float) @ b.astype(float))


def test_panels_keep_to_the_limit(kernels, rng, monkeypatch):
    a, b = gaussian(rng, (2, 300, 8), "c64", "n"), gaussian(rng, (8, 600))
    monkeypatch.setattr(recipe, "MAX_WORKSPACE", 70_000)
    MEMO.forget()
    config = gm.Config(tile=(64, 32, 16), split_k=1)
    assert 0 < kernels.run(gm.plan, gm.matmul, a, b, config=config).workspace_bytes <= 70_000
    assert_equal(kernels.matmul(a, b, config=config), wide(a) @ wide(b))
    MEMO.forget()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"epilogue": gm.ops.relu}, gm.ConfigError, "'relu' has no meaning for complex"),
        ({"epilogue": lambda z: z < 1}, gm.ConfigError, "'<' has no meaning"),
        ({"epilogue": lambda z: z % 2}, gm.ConfigError, "'%' has no meaning"),
        ({"epilogue": gm.ops.define("exp", cuda="x", numpy=lambda x: x)}, gm.ConfigError, "'exp' has no meaning"),
        ({"epilogue": gm.reduce.max, "out": None}, gm.ConfigError, "'reduce.max"),
        ({"out": guarded((4, 4), "f32")}, gm.DTypeError, "the result is complex, but out is float32"),
        ({"precision": "tf32"}, gm.ConfigError, "not complex64"),
    ],
)
def test_refusals(rng, keywords, error, message):
    a, out = gaussian(rng, (4, 4)), guarded((4, 4), "c64")
    with pytest.raises(error, match=message):
        gm.matmul(a, a, **{"out": out} | keywords)
    assert np.isnan(out).all()


def test_refused_operands(rng):
    a, real = gaussian(rng, (4, 256)), integers(rng, (256, 4), "f32")
    for b, error, message in (
        (real.astype(np.int8), gm.DTypeError, "a is complex64 and b is int8"),
        (gm.Mapped(real, lambda x: x * 1j), gm.DTypeError, "gives a complex value"),
        (gm.Scaled(real, np.ones((2, 1), np.float32)), gm.DTypeError, "block scales"),
        ((real,) * 5, gm.ConfigError, "the limit is 4"),
    ):
        with pytest.raises(error, match=message):
            gm.matmul(a, b)
    with pytest.raises(gm.DTypeError, match="complex64"):
        gm.quantize(a)


@pytest.mark.parametrize(("trans_a", "trans_b"), [("C", False), (True, "C"), ("C", "C")])
def test_blas(backend, rng, trans_a, trans_b):
    a, b, c = (gaussian(rng, (36,), "c128") for _ in "abc")
    sizes = dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc"), 6)
    descriptor = gm.blas.Descriptor(column_major=True, alpha=1j, beta=2 - 1j, dtype="complex128", **sizes)

    def op(flat, how):
        matrix = flat.reshape(6, 6).T.copy()
        return matrix.conj().T if how == "C" else matrix.T if how else matrix

    expected = 1j * op(a, trans_a) @ op(b, trans_b) + (2 - 1j) * op(c, False)
    backend.run(gm.blas.gemm, replace(descriptor, trans_a=trans_a, trans_b=trans_b), a, b, c)
    assert_equal(op(c, False), expected)


PROMOTIONS = [
    ("bf16", "f32", "f32"),
    ("f64", "f16", "f64"),
    ("f32", "f16", "f32"),
    ("f16", "bf16", "f32"),
    ("bf16", "f64", "f64"),
    ("f32", "f64", "f64"),
    ("f64", "c64", "c128"),
    ("c64", "bf16", "c64"),
    ("f16", "c64", "c64"),
    ("c64", "c128", "c128"),
]


def test_unequal_types_are_widened_exactly(backend, rng):
    """Each sum has one term, whose two factors have all the bits of their own types."""
    for (a_type, b_type, result), n in breadth(backend, itertools.product(PROMOTIONS, (260, 6)), 5):
        a, b = holding(np.diag(rng.uniform(1, 2, 9)), a_type), holding(rng.uniform(1, 2, (9, n)), b_type)
        found, dtype = backend.matmul(a, b), numpy_type(result)
        assert found.dtype == dtype
        assert_equal(found, np.diag(a).astype(dtype)[:, None] * b.astype(dtype))


def test_unequal_types_in_groups_and_with_a_precision(backend, rng):
    a, b = integers(rng, (40, 24), "bf16"), integers(rng, (24, 16), "f32")
    expected = a.astype(float) @ b.astype(float)
    assert_equal(backend.grouped_matmul([a, a], [b, b])[1], expected)
    for precision in breadth(backend, ("tf32", "bf16x6"), 2):
        assert_equal(backend.matmul(a, b, precision=precision), expected)
