"""Products with 4-bit and 8-bit weights are exact: every code, every kernel, and every way round."""

from dataclasses import replace

import numpy as np
import pytest
from harness import (
    Backend,
    assert_exact,
    assert_guards_intact,
    choices_of,
    guarded,
    holding,
    integers,
    launches_of,
    numpy_type,
    wide,
)
from pool import MIXED, mixed
from weights import coded, weight

import gemmery as gm

BY_MMA, BY_WGMMA = mixed(16, 64, 256, 4, wgmma=False), mixed(64, 128, 128, 8)
EXPANDED = gm.Config(mainloop="wgmma", tile=(64, 64, 64), pingpong=False, cluster=(1, 1), split_k=1)


def assert_decodes(backend, w, values, dtype):
    """An identity picks out each weight, by either instruction and through the expansion."""
    identity = holding(np.eye(values.shape[-1]), dtype)
    with np.errstate(over="ignore"):
        expected = wide(values.astype(numpy_type(dtype))).T
    expected[:, ~np.isfinite(expected).all(axis=0)] = np.nan  # The zeros of the identity meet them too.
    for config in (None,) if backend.name == "cpu" else (BY_MMA, BY_WGMMA, EXPANDED):
        found = wide(backend.matmul(identity, w.T, out_dtype="f32", config=config))
        np.testing.assert_array_equal(np.where(np.isfinite(found), found, np.nan), expected, str(config))


def every_code(rows, columns):
    return ((np.arange(rows)[:, None] * 5 + np.arange(columns)) % 16).astype(np.uint8)


@pytest.mark.parametrize(("dtype", "scale_type"), [("bf16", "bf16"), ("bf16", "f16"), ("f16", "bf16"), ("f16", "f32")])
def test_int4_is_rounded_once_at_every_code_and_zero_point(backend, rng, dtype, scale_type):
    zeros = ((np.arange(48)[:, None] + 7 * np.arange(2)) % 16).astype(np.uint8)
    scales = rng.standard_normal((48, 2)) * 2.0 ** rng.integers(-22, 8, (48, 2))
    scales[:24] = scales[:24].astype(np.float16)
    w, values = coded("int4", every_code(48, 64), scales.astype(numpy_type(scale_type)), zeros, 32)
    assert_decodes(backend, w, values, dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_mxfp4_is_exact_at_every_code_and_scale(backend, dtype):
    scales = np.stack([np.arange(256), np.full(256, 120)], axis=1).astype(np.uint8)
    assert_decodes(backend, *coded("mxfp4", every_code(256, 64), scales), dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_nvfp4_is_exact_at_every_code_and_scale(backend, dtype):
    scales = np.arange(256, dtype=np.uint8).view(numpy_type("e4m3")).reshape(64, 4)
    assert_decodes(backend, *coded("nvfp4", every_code(64, 64), scales), dtype)


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", "i8"), ("f16", "i8"), ("bf16", "e4m3"), ("f16", "e5m2")])
def test_every_byte_is_exact(backend, dtype, stored):
    w = holding(np.zeros((256, 16)), stored)
    w[np.arange(256), np.arange(256) % 16] = np.arange(256, dtype=np.uint8).view(w.dtype)
    assert_exact(backend.matmul(holding(np.ones((1, 16)), dtype), w.T, out_dtype="f32"), wide(w).sum(axis=1)[None])


@pytest.mark.parametrize("name", MIXED)
def test_kernels_are_exact(kernels, rng, name):
    kind, dtype, arch, config = MIXED[name]
    m, n, k = config.tile
    for seed, (rows, across, along, batch) in enumerate([(m + 3, 2 * n + 5, 5 * k + 18, (2,)), (1, 7, 72, ())]):
        (w, values), x = weight(rng, kind, (*batch, across, along), dtype), integers(rng, (rows, along), dtype)
        out = guarded((*batch, rows, across), "f32", pad=1)
        replace(kernels, arch=arch, seed=seed).matmul(x, w.mT, out=out, config=config)
        assert_exact(out, wide(x) @ values.mT)
        assert_guards_intact(out)


@pytest.mark.parametrize("kind", ["int4-128", "e4m3-block"])
def test_tuples_and_epilogues(backend, rng, kind):
    (gate, g), (up, u) = weight(rng, kind, (200, 320)), weight(rng, kind, (200, 320))
    x, bias, residual = (integers(rng, shape, "bf16") for shape in ((21, 320), (200,), (21, 200)))
    hidden, kept = backend.matmul(
        x,
        (gate.T, up.T),
        epilogue=lambda g, u, b, r: (gm.ops.relu(g + b) - 2 * u + r, g),
        args=(bias, residual),
        out_dtype="f32",
    )
    assert_exact(hidden, np.maximum(wide(x) @ g.T + wide(bias), 0) - 2 * wide(x) @ u.T + wide(residual))
    assert_exact(kept, wide(x) @ g.T)


@pytest.mark.parametrize(
    ("kind", "arch", "fields"),
    [("mxfp4", "sm_90", {}), ("i8-row", "sm_90", {"split_k": 2, "combiner": "cluster"}), ("int4-32", "sm_86", {})],
)
def test_ragged_rows_that_are_gathered(kernels, rng, kind, arch, fields):
    (w, values), x = weight(rng, kind, (5, 72, 288)), integers(rng, (9, 288), "bf16")
    tokens, ends = holding(rng.integers(0, 9, 40), "i32"), holding([3, 3, 22, 23, 37], "i32")
    found = replace(kernels, arch=arch).ragged_matmul(
        gm.Gathered(x, tokens), w.mT, ends, out_dtype="f32", config=gm.Config(**fields)
    )
    experts = np.searchsorted(ends, np.arange(37), side="right")
    expected = np.einsum("tk,tnk->tn", wide(x)[tokens[:37]], values[experts])
    assert_exact(found, np.concatenate([expected, np.zeros((3, 72))]))


@pytest.mark.parametrize("kind", ["int4-96", "nvfp4"])
def test_summing_over_the_rows(backend, rng, kind):
    (w, values), dy = weight(rng, kind, (2, 75, 600)), integers(rng, (30, 75), "bf16")
    assert_exact(backend.matmul(dy, w, out_dtype="f32"), wide(dy) @ values)


def test_act_order(backend, rng):
    orders = holding(np.stack([rng.permutation(328) for _ in range(2)]), "i32")
    x, first = integers(rng, (5, 328), "bf16"), holding(orders[0], "i32")
    (one, a), (same, b), (other, c) = (weight(rng, "int4-32", (40, 328), order=o) for o in (first, first, orders[1]))
    stack, d = weight(rng, "int4-32", (2, 40, 328), order=orders)
    assert_exact(backend.matmul(x, one.T, out_dtype="f32"), wide(x) @ a.T)
    assert_exact(backend.matmul(x[:, :40], one, out_dtype="f32"), wide(x[:, :40]) @ a)
    assert_exact(backend.matmul(x, stack.mT, out_dtype="f32"), wide(x) @ d.mT)
    for w, values in ((same, b), (other, c)):
        assert_exact(
            backend.matmul(x, (one.T, w.T), epilogue=lambda s, t: s - t, out_dtype="f32"), wide(x) @ (a - values).T
        )
    assert choices_of(gm.matmul, x, (one.T, same.T))[0].config.mainloop == "mixed"


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "f16"), ("sm_70", "bf16")])
def test_older_gpus_expand_the_weights(rng, arch, dtype):
    (w, values), x = weight(rng, "int4-64", (40, 200), dtype), integers(rng, (9, 200), dtype)
    assert_exact(Backend("emulator", arch=arch).matmul(x, w.T, out_dtype="f32"), wide(x) @ values.T)


def test_reductions_and_groups(backend, rng):
    (w, values), x = weight(rng, "mxfp4", (90, 128)), integers(rng, (9, 128), "bf16")
    assert_exact(backend.matmul(x, w.T, epilogue=gm.reduce.max), (wide(x) @ values.T).max(axis=-1))
    for found, rows in zip(backend.grouped_matmul([x, x[:2]], [w.T, w.T], out_dtype="f32"), (x, x[:2]), strict=True):
        assert_exact(found, wide(rows) @ values.T)


def test_unread_weights_and_clean_rows(backend, rng):
    scales, x, c = np.ones((32, 2), np.float16), integers(rng, (4, 37), "f16"), integers(rng, (4, 32), "f32")
    scales[1::2], x[1:] = np.nan, np.nan
    w, values = coded("int4", every_code(32, 37), scales, None, 32)
    with np.errstate(invalid="ignore"):
        assert_exact(backend.matmul(x, w.T, c=c, out_dtype="f32"), wide(x) @ values.T + c)
    assert_exact(backend.matmul(x, w.T, c=c, alpha=0, out_dtype="f32"), c)


def test_a_rows_bits_do_not_depend_on_the_batch(kernels, rng):
    n, k = (1024, 4096) if kernels.name == "cuda" else (32, 256)
    w, x = (
        gm.quantize(holding(rng.standard_normal((n, k)), "bf16"), "int4"),
        holding(rng.standard_normal((300, k)), "bf16"),
    )
    rows = {kernels.matmul(x[-m:], w.T, out_dtype="f32", batch_invariant=True)[-1].tobytes() for m in (1, 40, 300)}
    assert len(rows) == 1


@pytest.mark.parametrize("kind", ["int4-128", "e4m3-row"])
def test_a_layer_needs_few_kernels_and_no_dense_copy(rng, kind):
    w, x = weight(rng, kind, (1024, 2048))[0], np.empty((8192, 2048), numpy_type("bf16"))
    launches = [
        each for m in (*range(1, 300, 7), *range(300, 8192, 211)) for each in launches_of(gm.matmul, x[:m], w.T)
    ]
    assert len({each.source.body for each in launches}) <= 12
    assert all("mixed" in each.source.name or "reduce" in each.source.name for each in launches)
    assert len(launches_of(gm.matmul, x[:1], w.T)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("kind", ["int4-128", "mxfp4", "e4m3-row"])
def test_every_candidate_on_a_gpu(rng, kind, share):
    (w, values), x = weight(rng, kind, (1000, 2112)), integers(rng, (300, 2112), "bf16")
    configs = {id(choice.spec): choice.config for choice in choices_of(gm.matmul, x, w.T, out_dtype="f32")[0].rivals()}
    expected = wide(x) @ values.T
    for config in sorted(configs.values(), key=repr)[share::4]:
        np.testing.assert_array_equal(Backend("cuda").matmul(x, w.T, out_dtype="f32", config=config), expected, config)
