"""gm.reduce against NumPy, on exact inputs."""

import numpy as np
import pytest
from harness import Backend, assert_exact, assert_guards_intact, guarded, holding, integers, wide
from pool import hopper, mma, simt

import gemmery as gm

VALUES, INDICES = ("sum", "max", "min", "logsumexp"), ("argmax", "argmin")
EVERY = [(kind, axis) for kind in VALUES + INDICES for axis in (-1, -2)] + [(kind, (-2, -1)) for kind in VALUES]
SOME = [("argmin", -1), ("logsumexp", -1), ("argmax", -2), ("sum", -2), ("max", (-2, -1))]
EMPTY = {"sum": 0, "max": -np.inf, "min": np.inf, "logsumexp": -np.inf, "argmax": -1, "argmin": -1}


def reference(kind, x, axis):
    if 0 in np.take(x.shape, axis, mode="wrap").flat:
        return np.full(x.sum(axis).shape, EMPTY[kind])
    with np.errstate(all="ignore"):
        return (
            np.logaddexp.reduce(x, axis)
            if kind == "logsumexp" and np.isscalar(axis)
            else (reference(kind, reference(kind, x, -1), -1) if kind == "logsumexp" else getattr(np, kind)(x, axis))
        )


def reducing(reductions, keeps=False):
    return lambda s: (*[s] * keeps, *(getattr(gm.reduce, kind)(s, axis) for kind, axis in reductions))


def check(found, reductions, whole, expect=reference):
    for result, (kind, axis) in zip(found, reductions, strict=True):
        expected = expect(kind, whole, axis)
        assert result.shape == expected.shape
        if kind == "logsumexp":
            np.testing.assert_allclose(result, expected, rtol=2e-6, atol=2e-6)
        else:
            assert_exact(result, expected)


@pytest.mark.parametrize("dtype", ["bf16", "f64"])
@pytest.mark.parametrize("part", range(4))
def test_every_reduction_of_a_batch(backend, rng, dtype, part):
    a, b = integers(rng, (2, 150, 40), dtype), integers(rng, (40, 280), dtype)
    reductions = EVERY[part::4]
    found = backend.matmul(a, b, epilogue=reducing(reductions))
    check(found, reductions, wide(a) @ wide(b))
    floats = np.float64 if dtype == "f64" else np.float32
    assert [each.dtype for each in found] == [np.int64 if kind in INDICES else floats for kind, _ in reductions]


CONFIGS = [
    ("bf16", hopper(128, 256, cluster=(2, 1))),
    ("f16", hopper(128, 208, cluster=(1, 2), pingpong=True)),
    ("f16", hopper(192, 72)),
    ("bf16", hopper(64, 64, split_k=2)),
    ("bf16", hopper(128, 128, split_k="stream")),
    ("i8", hopper(64, 64, 128)),
    ("e4m3", hopper(128, 128, 128)),
    ("f16", mma((128, 128, 32), (2, 2, 1))),
    ("f16", mma((96, 96, 64), (2, 2, 2))),
    ("bf16", mma((16, 32, 128), (1, 4, 1), split_k=2)),
    ("f32", simt((128, 256, 16), (2, 4, 1))),
]


@pytest.mark.parametrize(("dtype", "fields"), CONFIGS, ids=str)
def test_edges_take_no_part_and_the_matrix_can_be_kept(kernels, rng, dtype, fields):
    """Every result is negative, so a zero from past an edge would win."""
    a, b = holding(rng.integers(1, 3, (301, 272)), dtype), holding(-rng.integers(0, 2, (272, 296)), dtype, "n")
    shapes = [(301, 296), (301,), (301,), (296,), (296,), ()]
    outs = tuple(map(guarded, shapes, ["f32", "i64", "f32", "i32", "f32", "f32"]))
    kernels.matmul(a, b, epilogue=reducing(SOME, True), out=outs, config=gm.Config(**{"split_k": 1} | fields))
    assert_exact(outs[0], whole := wide(a) @ wide(b))
    check(outs[1:], SOME, whole)
    for out in outs:
        assert_guards_intact(out)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("part", range(4))
def test_nan_infinities_and_ties_go_as_in_numpy(backend, rng, dtype, part):
    values = rng.integers(-1, 2, (140, 300)).astype(np.float32)
    values[3], values[:, 5], values[4], values[:, 6] = -np.inf, -np.inf, np.inf, np.inf
    values[3, 6], values[4, 5] = -np.inf, np.inf
    values[[9, 9, 130, 70], [280, 17, 17, 299]] = np.nan
    a, b, reductions = np.zeros((140, 8), dtype.replace("f", "float")), guarded((8, 300), dtype), EVERY[part::4]
    b[...] = 0
    for c in (values, np.full_like(values, -np.inf), np.full_like(values, np.inf)):
        check(backend.matmul(a, b, c=c, epilogue=reducing(reductions)), reductions, wide(c))


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("ends", [[70, 70, 71, 200, 264], [0, 0, 0, 0, 0]])
def test_ragged_rows_give_a_row_to_each_group(backend, rng, dtype, ends):
    a, b, whole = integers(rng, (290, 24), dtype), integers(rng, (5, 24, 136), dtype), np.zeros((290, 136))
    spans = list(map(slice, [0, *ends], ends))
    for group, span in enumerate(spans):
        whole[span] = wide(a[span]) @ wide(b[group])

    def expect(kind, x, axis):
        return reference(kind, x, axis) if axis == -1 else np.stack([reference(kind, x[span], axis) for span in spans])

    check(backend.ragged_matmul(a, b, np.array(ends), epilogue=reducing(SOME)), SOME, whole, expect)


@pytest.mark.gpu
def test_ends_out_of_order_give_nan(rng):
    a, b = integers(rng, (90, 24), "bf16"), integers(rng, (3, 24, 40), "bf16")
    sums = [("sum", -1), ("sum", -2), ("max", (-2, -1))]
    for result in Backend("cuda").ragged_matmul(a, b, np.array([50, 20, 9000]), epilogue=reducing(sums)):
        assert np.isnan(result).all()


def test_slices_of_k_and_groups(backend, rng):
    a, b, ends = integers(rng, (70, 100), "f16"), integers(rng, (100, 90), "f16"), [30, 30, 100]
    whole = np.stack([wide(a[:, span]) @ wide(b[span]) for span in map(slice, [0, *ends], ends)])
    check(backend.ragged_matmul(a, b, np.array(ends), epilogue=reducing(SOME)), SOME, whole)
    whole = np.stack([wide(a[:, span]) @ wide(b[span]) for span in (slice(50), slice(50, 100))])
    check(backend.partitioned_matmul(a, b, 2, epilogue=reducing(SOME)), SOME, whole)
    pairs = [(a, b), (a[:5, :32], b[:32, :8]), (a[:, :0], b[:0])]
    found = backend.grouped_matmul(*zip(*pairs, strict=True), epilogue=reducing(SOME))
    for results, (x, y) in zip(found, pairs, strict=True):
        check(results, SOME, wide(x) @ wide(y))


def test_vectors_empty_axes_and_long_rows(backend, rng):
    a, v, last = integers(rng, (70, 16), "f32"), integers(rng, (16,), "f32"), [("argmax", -1), ("sum", -1)]
    check(backend.matmul(a, v, epilogue=reducing(last)), last, wide(a) @ wide(v))
    check(backend.matmul(v, a.T, epilogue=reducing(last)), last, wide(a) @ wide(v))
    sums = [("sum", -1), ("logsumexp", -1), ("sum", -2), ("sum", (-2, -1))]
    check(backend.matmul(a, a.T[:, :0], epilogue=reducing(sums)), sums, np.zeros((70, 0)))
    tall, both = integers(rng, (9000, 16), "f32"), [("sum", (-2, -1)), ("argmin", -2)]
    check(backend.matmul(tall, a[:3].T, epilogue=reducing(both)), both, wide(tall) @ wide(a[:3].T))


def test_a_product_with_its_own_transpose_is_reduced_whole(backend, rng):
    x = integers(rng, (300, 16), "bf16")
    check(backend.matmul(x, x.T, epilogue=reducing(SOME)), SOME, wide(x) @ wide(x).T)


def test_one_out_dtype_leaves_indices_alone(rng):
    x = integers(rng, (3, 4), "f32")
    found = gm.matmul(x, x.T, epilogue=reducing([("max", -1), ("argmax", -1)]), out_dtype="float16")
    assert [each.dtype for each in found] == [np.float16, np.int64]


def test_the_workspace_is_far_smaller_than_the_matrix():
    x = np.empty((4096, 512), np.float16)
    with gm.device("emulator"):
        assert gm.plan(gm.matmul, x, x.T, epilogue=reducing(SOME[:1])).workspace_bytes <= 2 * 4096**2 / 32


def test_a_row_keeps_its_bits_with_batch_invariant(kernels, rng):
    a, b = (holding(rng.standard_normal(shape), "bf16") for shape in ((300, 64), (64, 520)))
    run = [kernels.matmul(x, b, epilogue=gm.reduce.logsumexp, batch_invariant=True) for x in (a, a[:3])]
    np.testing.assert_array_equal(run[0][:3], run[1])


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda s: gm.reduce.sum(s, axis=0), "write axis=-1"),
        (lambda s: gm.reduce.sum(s, axis=None), r"axis=\(-2, -1\)"),
        (lambda s: gm.reduce.argmax(s, axis=(-2, -1)), "write axis=-1"),
        (lambda s: s - gm.reduce.max(s), "args of a second call"),
        (lambda s: gm.reduce.sum(gm.reduce.max(s)), "further arithmetic"),
        (lambda s: gm.reduce.sum(np.ones(3)), "its own library"),
    ],
)
def test_errors_say_what_to_write(epilogue, message):
    with pytest.raises(gm.ConfigError, match=message):
        gm.matmul(np.ones((3, 4)), np.ones((4, 3)), epilogue=epilogue)


def test_what_has_no_reduction_is_refused():
    a = np.ones((3, 3))
    with pytest.raises(gm.ShapeError, match="no max along"):
        gm.matmul(a, a[:, :0], epilogue=gm.reduce.max)
    with pytest.raises(gm.ShapeError, match="vector operand"):
        gm.matmul(a[0], a, epilogue=lambda s: gm.reduce.max(s, -2))
    with pytest.raises(gm.ConfigError, match="leave symmetric= out"):
        gm.matmul(a, a, epilogue=gm.reduce.max, symmetric=True)
    with pytest.raises(gm.ConfigError, match="cannot reduce"):
        gm.matmul(gm.Mapped(a, gm.reduce.max), a)
    with pytest.raises(gm.DTypeError, match="int32, int64"):
        gm.matmul(a, a, epilogue=gm.reduce.argmax, out_dtype="float32")
