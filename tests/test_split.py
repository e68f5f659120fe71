"""Split-K, stream-K, and bits that do not change."""

import numpy as np
import pytest
from harness import Backend, assert_exact, holding, integers, launches_of, wide
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmery as gm


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(2, 30), st.integers(1, 30), st.integers(1, 200)),
    batch=st.integers(1, 2),
    split_k=st.just("stream") | st.integers(1, 30),
    sms=st.integers(1, 11),
    band=st.integers(1, 3),
    cluster=st.sampled_from([(1, 1), (2, 1)]),
)
def test_each_tile_and_each_k_is_visited_once(sizes, batch, split_k, sms, band, cluster):
    """Adding in place counts the visits, and each element of K has its own weight."""
    m, n, k = (8 * size for size in sizes)
    a, b = holding(np.ones((batch, m, 1)) + np.arange(k) % 509, "f16"), np.ones((batch, k, n), np.float16)
    out, config = (
        np.ones((batch, m, n), np.float32),
        gm.Config(tile=(64, 64, 64), cluster=cluster, pingpong=False, split_k=split_k, band=band),
    )
    Backend("emulator", sms=sms, seed=k).matmul(a, b, c=out, out=out, config=config)
    assert_exact(out, wide(a) @ wide(b) + 1)


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64", "e4m3", "i8"])
def test_a_deep_product_is_split_and_its_epilogue_runs_once(kernels, rng, dtype):
    a, b, c = (
        integers(rng, (48, 16384), dtype, limit=1),
        integers(rng, (16384, 40), dtype, "n", limit=1),
        integers(rng, (40,), "f32"),
    )
    backend, keywords = (
        Backend(kernels.name, sms=40),
        {"c": c, "epilogue": lambda acc: gm.ops.relu(acc) + 1, "out_dtype": "f32"},
    )
    assert backend.run(lambda *ab, **more: gm.plan(gm.matmul, *ab, **more), a, b, **keywords).config.split_k != 1
    assert_exact(backend.matmul(a, b, **keywords), np.maximum(wide(a) @ wide(b) + wide(c), 0) + 1)


def in_cluster(parts, **fields):
    return gm.Config(split_k=parts, combiner="cluster", **fields)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_every_product_can_split_in_a_cluster(kernels, rng, mainloop):
    a, b, ends = integers(rng, (72, 400), "f16"), integers(rng, (2, 400, 40), "f16"), holding([5, 70], "i32")
    x, w, keywords = wide(a), wide(b), {"out_dtype": "f32", "config": in_cluster(3, mainloop=mainloop)}
    rows = np.concatenate([x[:5] @ w[0], x[5:70] @ w[1], np.zeros((2, 40))])
    assert_exact(kernels.ragged_matmul(a, b, ends, **keywords), rows)
    slices = np.stack([x[:, :5] @ w[0, :5], x[:, 5:333] @ w[0, 5:333]])
    assert_exact(kernels.ragged_matmul(a, b[0], holding([5, 333], "i32"), **keywords), slices)
    assert_exact(kernels.grouped_matmul([a[:9], a], [b[0], b[1]], **keywords)[1], x @ w[1])
    assert_exact(kernels.matmul(a, a.T, symmetric=True, **keywords), x @ x.T)
    assert_exact(kernels.matmul(a, b, epilogue=lambda s: gm.reduce.sum(s, -2), **keywords), (x @ w).sum(axis=-2))
    assert len(launches_of(gm.matmul, a, b, **keywords)) == 1


def test_what_a_cluster_cannot_split_is_refused():
    a = np.ones((256, 2048), np.float16)
    for arch, fields, reason in (
        ("sm_80", {}, "clusters need sm_90"),
        ("sm_90", {"mainloop": "wgmma", "cluster": (2, 1)}, "either shares its loads or splits K"),
        ("sm_90", {"tile": (128, 256, 64)}, "do not fit in shared memory"),
    ):
        with pytest.raises(gm.ConfigError, match=reason):
            launches_of(gm.matmul, a, a.T.copy(), arch=arch, config=in_cluster(8, **fields))
    for parts in (1, 9, "stream"):
        with pytest.raises(gm.ConfigError, match="2 to 8"):
            in_cluster(parts)


@pytest.mark.parametrize(("split_k", "combiner"), [(5, None), ("stream", None), (5, "cluster")])
def test_200_runs_give_equal_bits(kernels, rng, split_k, combiner):
    k = 65536 if kernels.name == "cuda" else 1024
    a, b = holding(rng.standard_normal((16, k)), "f16"), holding(rng.standard_normal((k, 16)), "f16", "n")
    config = gm.Config(tile=(64, 16, 64), cluster=(1, 1), pingpong=False, split_k=split_k, combiner=combiner)
    assert (
        len(
            {
                Backend(kernels.name, seed=seed).matmul(a, b, out_dtype="f32", config=config).tobytes()
                for seed in range(200)
            }
        )
        == 1
    )


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64", "e4m3"])
def test_a_rows_bits_do_not_depend_on_the_batch(kernels, rng, dtype):
    n, k = (1024, 4096) if kernels.name == "cuda" else (64, 384)
    a, b = holding(rng.standard_normal((1000, k)), dtype), holding(rng.standard_normal((2, k, n)), dtype, "n")
    keywords = {"batch_invariant": True, "out_dtype": "f64" if dtype == "f64" else "f32"}
    rows = {kernels.matmul(a[-m:], b[1], **keywords)[-1].tobytes() for m in (1, 7, 64, 1000)}
    rows |= {
        kernels.ragged_matmul(a[-m:], b, holding([m // 3, m], "i32"), **keywords)[-1].tobytes()
        for m in (1, 7, 64, 1000)
    }
    assert len(rows) == 1


def test_f64_bits_do_not_depend_on_the_instruction(kernels, rng):
    """Tiles differ in it, so batch invariance relies on this."""
    a, b = rng.standard_normal((40, 200)), rng.standard_normal((200, 40))
    configs = [gm.Config(tile=(64, 64, 16), warps=(2, 2, 1), instruction=(16, 8, k), split_k=1) for k in (4, 8)]
    assert len({kernels.matmul(a, b, config=config).tobytes() for config in configs}) == 1
