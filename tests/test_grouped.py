"""Groups of unrelated problems."""

from dataclasses import replace

import numpy as np
import pytest
from harness import Backend, assert_exact, assert_guards_intact, choices_of, guarded, integers, wide
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmery as gm

ACCEPTANCE = {
    "f16": ("f32", "nnn", 24, gm.Config(instruction=(16, 8, 16), tile=(128, 128, 32), warps=(2, 2, 1), stages=3)),
    "f64": ("f64", "ttn", 24, gm.Config(instruction=(8, 8, 4), tile=(64, 64, 16), warps=(2, 2, 1), stages=4)),
    "f32": ("f32", "ttt", 27, gm.Config(instruction=(1, 1, 1), tile=(128, 64, 8), warps=(2, 2, 1), stages=4)),
}


def check_group(backend, rng, sizes, dtype, out_type=None, layouts=("ttt",), limit=3, **keywords):
    a, b, out = [], [], []
    for index, (m, n, k) in enumerate(sizes):
        layout = layouts[index % len(layouts)]
        a.append(integers(rng, (m, k), dtype, layout[0], limit=limit))
        b.append(integers(rng, (k, n), dtype, layout[1], limit=limit))
        out.append(guarded((m, n), out_type or dtype, layout[2]))
    backend.grouped_matmul(a, b, out=out, **keywords)
    for x, y, result in zip(a, b, out, strict=True):
        assert_exact(result, wide(x) @ wide(y))
        assert_guards_intact(result)


@pytest.mark.parametrize("scheduler", ["device", "host"])
@pytest.mark.parametrize("dtype", ACCEPTANCE)
def test_acceptance(kernels, rng, dtype, scheduler):
    out_type, layout, count, config = ACCEPTANCE[dtype]
    options = {"limit": 4 if dtype == "f16" else 8, "config": replace(config, scheduler=scheduler)}
    check_group(
        kernels,
        rng,
        [(48, 16, 8), *(24 + 8 * rng.integers(0, 64, (count - 1, 3)))],
        dtype,
        out_type,
        [layout],
        **options,
    )
    compiles = gm.cache_info().compiles
    options["config"] = gm.Config(**options["config"].given())
    check_group(kernels, rng, 24 + 8 * rng.integers(0, 64, (5, 3)), dtype, out_type, [layout], **options)
    assert gm.cache_info().compiles == compiles


@pytest.mark.parametrize(
    ("dtype", "out_type"), [("f16", "f16"), ("e4m3", "bf16"), ("e5m2fnuz", "f32"), ("i8", "i32"), ("f64", "f64")]
)
def test_members_may_be_empty_odd_or_laid_out_differently(backend, rng, dtype, out_type):
    sizes = [
        (144, 160, 208),
        (80, 48, 96),
        (0, 16, 16),
        (16, 0, 16),
        (32, 32, 0),
        (130, 80, 144),
        (33, 17, 71),
        (48, 272, 16),
    ]
    check_group(backend, rng, sizes, dtype, out_type, ["tnt", "nnn", "tnt"])


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_narrow_groups_run_on_wgmma_and_an_odd_member_runs_apart(rng, dtype):
    a = [integers(rng, (64, k), dtype) for k in (64, 128, 33, 256)]
    choices = choices_of(gm.grouped_matmul, a, [x.T for x in a])
    assert choices[0].config.mainloop == "wgmma"
    assert [sorted(choice.group.columns.indices) for choice in choices] == [[0, 1, 3], [2]]


def test_c_and_args_are_shared_or_listed(backend, rng):
    sizes = [(40, 32, 24), (72, 32, 16)]
    a, b, c = ([integers(rng, (size[i], size[j]), "f16") for size in sizes] for i, j in ((0, 2), (2, 1), (0, 1)))
    bias, columns = integers(rng, (32,), "f32"), [integers(rng, (m, 1), "f16") for m, _, _ in sizes]
    results = backend.grouped_matmul(
        a,
        b,
        c=c,
        alpha=2,
        beta=-1,
        epilogue=lambda acc, x, y, z: (acc + x, acc * y + z),
        args=(bias, columns, 3),
        out_dtype=("f32", "f16"),
    )
    for i, (first, second) in enumerate(results):
        linear = 2 * wide(a[i]) @ wide(b[i]) - wide(c[i])
        assert_exact(first, linear + wide(bias))
        assert_exact(second, linear * wide(columns[i]) + 3)


def test_schedulers_and_orders_give_equal_bits(kernels, rng):
    a = [rng.standard_normal((m, k)).astype(np.float16) for m, k in 8 * rng.integers(1, 30, (40, 2))]
    results = [
        kernels.grouped_matmul(
            a,
            [x.T for x in a],
            config=gm.Config(tile=(64, 64, 64), pingpong=False, scheduler=scheduler, sort_by_k=sort),
        )
        for scheduler in ("device", "host")
        for sort in (False, True)
    ]
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other))


@pytest.mark.parametrize("scheduler", ["device", "host"])
def test_ten_thousand_tiny_problems(kernels, rng, scheduler):
    count = 10_000 if kernels.name == "cuda" else 700
    pool = integers(rng, (count + 1, 8, 8), "f64")
    sizes = rng.integers(1, 9, (count, 3))
    a = [pool[i, :m, :k] for i, (m, _, k) in enumerate(sizes)]
    b = [pool[i + 1, :k, :n] for i, (_, n, k) in enumerate(sizes)]
    results = kernels.grouped_matmul(a, b, config=gm.Config(scheduler=scheduler))
    assert all(np.array_equal(result, x @ y) for result, x, y in zip(results, a, b, strict=True))


@settings(max_examples=25)
@given(
    sizes=st.lists(st.tuples(*[st.integers(0, 20).map(lambda n: 8 * n)] * 3), min_size=1, max_size=40),
    sms=st.integers(1, 9),
    scheduler=st.sampled_from(["device", "host"]),
    band=st.integers(1, 3),
)
def test_each_tile_is_visited_once(sizes, sms, scheduler, band):
    """Adding in place counts the visits."""
    a, b, out = ([np.ones((size[i], size[j]), np.float16) for size in sizes] for i, j in ((0, 2), (2, 1), (0, 1)))
    config = gm.Config(tile=(64, 64, 64), pingpong=True, scheduler=scheduler, band=band)
    Backend("emulator", sms=sms, seed=sms).grouped_matmul(a, b, c=out, out=out, config=config)
    assert all((result == k + 1).all() for result, (_, _, k) in zip(out, sizes, strict=True))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_cluster_of_2_on_members_of_3_by_3_tiles(kernels, rng, cluster):
    config = gm.Config(tile=(64, 64, 64), cluster=cluster, pingpong=False)
    check_group(kernels, rng, [(192, 192, 72), (136, 184, 200), (192, 192, 8)], "f16", config=config)


def test_an_empty_group():
    assert gm.grouped_matmul([], []) == []


def test_bad_groups_are_refused_before_anything_is_written(backend):
    square, out = np.ones((8, 8), np.float32), [guarded((8, 8), "f32") for _ in range(2)]
    for error, message, b, outs in [
        (gm.ShapeError, "a has 2 entries, but b has 1", [square], out),
        (gm.ShapeError, "out has 1", [square, square], out[:1]),
        (gm.ShapeError, "problem 1: .*K is 8 in a but 7", [square, square[:7]], out),
        (gm.DTypeError, "problem 1: .*a group shares its types", [square, wide(square)], out),
        (gm.DTypeError, "must be a list", square, out),
        (gm.ShapeError, "outputs overlap", [square, square], [out[0], out[0]]),
    ]:
        with pytest.raises(error, match=message):
            backend.grouped_matmul([square, square], b, out=outs)
    assert np.isnan(out).all()
