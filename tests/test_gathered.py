"""gm.Gathered against NumPy's indexing, on exact inputs."""

import numpy as np
import pytest
from harness import assert_exact, guarded, holding, integers, launches_of, wide
from pool import hopper, mma, simt

import gemmery as gm


def picks(rng, count, bound, dtype="i64"):
    index = rng.integers(0, max(1, bound), count)
    index[::7] = rng.choice([-1, bound, -bound - 5, 2**31 - 1 if dtype == "i32" else 2**32 + 1], len(index[::7]))
    return holding(index, dtype)


def taken(x, index):
    return np.vstack([wide(x), np.zeros((1, x.shape[1]))])[np.where((index >= 0) & (index < len(x)), index, -1)]


CONFIGS = [
    ("bf16", hopper(128, 256, cluster=(2, 1))),
    ("f16", hopper(128, 128, pingpong=True, split_k=2)),
    ("e4m3", hopper(64, 64, 128)),
    ("f16", mma((96, 96, 64), (2, 2, 2))),
    ("f64", mma((64, 64, 16), (2, 2, 1), split_k=2)),
    ("f32", simt((64, 64, 16), (2, 2, 1))),
]


@pytest.mark.parametrize(("dtype", "fields"), CONFIGS, ids=str)
@pytest.mark.parametrize("form", ["M", "N", "K of both", "M of a column-major array"])
def test_each_axis_on_each_mainloop(kernels, rng, dtype, fields, form):
    x, w = (
        integers(rng, (90, 208), dtype, "n" if "column" in form else "t", align=True),
        integers(rng, (144, 208), dtype),
    )
    i, j, config = picks(rng, 300, 90), picks(rng, 300, 144, "i32"), gm.Config(**{"split_k": 1} | fields)
    a, b, expected = {
        "M": (gm.Gathered(x, i), w.T, taken(x, i) @ wide(w).T),
        "N": (x, gm.Gathered(w, j).T, wide(x) @ taken(w, j).T),
        "K": (gm.Gathered(x, i).T, gm.Gathered(w, j), taken(x, i).T @ taken(w, j)),
    }[form[0]]
    assert_exact(kernels.matmul(a, b, out_dtype="f32", config=config), expected)


@pytest.mark.parametrize(("dtype", "pad"), [("bf16", 0), ("f16", 1), ("f32", 0)])
def test_an_expert_layers_products(backend, rng, dtype, pad):
    x, w = integers(rng, (50, 72), dtype, pad=pad), integers(rng, (4, 72, 144), dtype)
    index, ends, dy = picks(rng, 330, 50, "i32"), np.array([140, 140, 141, 300]), integers(rng, (330, 144), dtype)
    rows, spans, expected = taken(x, index), list(map(slice, [0, *ends], ends)), np.zeros((330, 144))
    for group, span in enumerate(spans):
        expected[span] = rows[span] @ wide(w[group])
    halves = backend.ragged_matmul(gm.Gathered(x, index), (w[..., :72], w[..., 72:]), ends, out_dtype="f32")
    assert_exact(np.hstack(halves), expected)
    of_w = np.stack([rows[span].T @ wide(dy[span]) for span in spans])
    assert_exact(backend.ragged_matmul(gm.Gathered(x, index).T, dy, ends, out_dtype="f32"), of_w)
    assert_exact(backend.ragged_matmul(dy.T, gm.Gathered(x, index), ends, out_dtype="f32"), of_w.mT)


def test_batches_groups_strided_indices_and_edges(backend, rng):
    x, w, index = integers(rng, (20, 16), "f16"), integers(rng, (3, 16, 24), "f16"), picks(rng, 66, 20)[::2]
    assert_exact(backend.matmul(gm.Gathered(x, index), w), taken(x, index) @ wide(w))
    members = [(x, index), (x[:1], index[:9]), (x[:0], index), (x, index[1:2]), (x, index[:0])]
    found = backend.grouped_matmul([gm.Gathered(*each) for each in members], [w[0]] * len(members))
    for result, member in zip(found, members, strict=True):
        assert_exact(result, taken(*member) @ wide(w[0]))
    other = index[::-1].copy()
    assert_exact(backend.matmul(gm.Gathered(x, index), gm.Gathered(x, other).T), taken(x, index) @ taken(x, other).T)


def test_rows_that_no_index_names_are_never_read(backend, rng):
    x, w = guarded((9, 32), "bf16"), integers(rng, (32, 32), "bf16")
    x[4], index = 1, np.array([4, -1, 9, 4])
    assert_exact(backend.matmul(gm.Gathered(x, index), w), np.outer([1, 0, 0, 1], wide(w).sum(axis=0)))
    assert_exact(backend.matmul(gm.Gathered(x, index).T, w[:4]), np.tile(wide(w[0]) + wide(w[3]), (32, 1)))


def test_nothing_is_copied():
    x, w, index = np.empty((999, 1001), np.float16), np.empty((1001, 4096), np.float16), np.empty(4096, np.int64)
    assert len(launches_of(gm.matmul, gm.Gathered(x, index), w, config=gm.Config(split_k=1))) == 1


def test_errors_say_what_to_write():
    x, index = np.ones((3, 3)), np.arange(3)
    for wrong in (index.astype(np.float32), index > 0, index.astype(np.uint8)):
        with pytest.raises(gm.DTypeError, match=r"the index of a .*int32, int64$"):
            gm.matmul(gm.Gathered(x, wrong), x)
    with pytest.raises(gm.ShapeError, match="a matrix and a vector"):
        gm.matmul(gm.Gathered(x, index[None]), x)
    with pytest.raises(gm.DTypeError, match="holds a plain array"):
        gm.matmul(gm.Gathered(gm.Scaled(x, 2.0), index), x)
    with pytest.raises(gm.ConfigError, match="all Bs"):
        gm.matmul(x, (gm.Gathered(x, index), x))
