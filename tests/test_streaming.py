"""The streaming mainloop: every team of lanes, in every product and with every sink, and where it is chosen."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from harness import (
    LAYOUTS,
    Backend,
    assert_exact,
    assert_guards_intact,
    choices_of,
    guarded,
    holding,
    integers,
    job_of,
    launches_of,
    needs_nvrtc,
    wide,
)

import gemmery as gm
from gemmery.kernels.target import Target
from gemmery.selection.select import select

STREAMING = gm.Config(mainloop="streaming")
SMALL_TEAM = gm.Config(mainloop="streaming", tile=(8, 8, 8), split_k=1)
BY_MMA = gm.Config(mainloop="streaming", tile=(32, 32, 16), split_k=1)
WHOLE_BLOCK = gm.Config(mainloop="streaming", tile=(8, 8, 256), warps=(1, 1, 8), split_k=1)
TEAMS = pytest.mark.parametrize("config", [SMALL_TEAM, BY_MMA, WHOLE_BLOCK], ids=["lanes", "warp", "block"])
ALIGNED, ODD = (48, 80, 1056), (35, 21, 301)
KINDS = list(itertools.product(("f32", "bf16", "f64", "i8"), LAYOUTS, (ALIGNED, ODD)))


def check_candidates(backend, rng, dtype, layout, sizes, share):
    m, n, k = sizes
    a, b = integers(rng, (3, m, k), dtype, layout[0]), integers(rng, (3, k, n), dtype, layout[1])
    out_type, expected = {"i8": "i32", "f64": "f64"}.get(dtype, "f32"), wide(a) @ wide(b)
    (chosen,) = choices_of(gm.matmul, a, b, out_dtype=out_type, config=STREAMING)
    configs = sorted({id(choice.spec): choice.config for choice in chosen.rivals()}.values(), key=repr)
    assert len(configs) > 40
    for config in configs[share]:
        out = guarded(expected.shape, out_type)
        backend.matmul(a, b, out=out, config=config)
        assert_exact(out, expected)
        assert_guards_intact(out)


@pytest.mark.parametrize(("dtype", "layout", "sizes"), KINDS[::3], ids=str)
def test_some_teams_on_the_emulator(rng, dtype, layout, sizes):
    first = KINDS.index((dtype, layout, sizes))
    check_candidates(Backend("emulator"), rng, dtype, layout, sizes, slice(first, None, 41))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "layout", "sizes"), KINDS, ids=str)
def test_teams_on_a_gpu(rng, dtype, layout, sizes):
    """Between them, the layouts take every team."""
    check_candidates(Backend("cuda"), rng, dtype, layout, sizes, slice(LAYOUTS.index(layout), None, 4))


@pytest.mark.parametrize(
    ("dtype", "layout", "n", "tile"),
    [
        ("bf16", "tt", 70, (16, 64, 16)),
        ("bf16", "nn", 36, (32, 32, 16)),
        ("f32", "nt", 43, (64, 16, 4)),
        ("f32", "tt", 27, (32, 32, 8)),
        ("f64", "tn", 27, (32, 32, 8)),
    ],
)
def test_rows_that_start_anywhere_are_stored_by_neighbouring_lanes(kernels, rng, dtype, layout, n, tile):
    a, b = integers(rng, (3, 72, 24), dtype, layout[0]), integers(rng, (3, 24, n), dtype, layout[1])
    bias, out = integers(rng, (n,), dtype), guarded((3, 72, n), dtype)
    config = gm.Config(mainloop="streaming", tile=tile, warps=(1, 1, 1), split_k=1)
    keywords = {"out": out, "epilogue": lambda s, x: s + x, "args": (bias,), "config": config}
    kernels.matmul(a, b, **keywords)
    assert_exact(out, wide(a) @ wide(b) + wide(bias))
    assert_guards_intact(out)
    assert (np.diff(choices_of(gm.matmul, a, b, **keywords)[0].spec.store.owners()[0, :16:4]) > 0).all()


def test_f32_on_the_tensor_cores_is_summed_in_f64_unless_the_config_forbids_it(kernels):
    a, b = np.ones((20, 34), np.float32), np.ones((34, 16), np.float32)
    a[:, 0], a[:, -1] = 2**30, -(2**30)
    in_f64 = replace(STREAMING, accumulator="float64", warps=(1, 1, 1), split_k=1)
    assert_exact(kernels.matmul(a, b, config=in_f64), np.full((20, 16), 32.0))
    (chosen,) = choices_of(gm.matmul, a, b, config=replace(STREAMING, accumulator="float32"))
    assert {choice.config.instruction for choice in chosen.rivals()} == {(1, 1, 1)}


@TEAMS
def test_epilogues_tuples_and_mapped_operands(kernels, rng, config):
    x, g, u = (integers(rng, shape, "f16") for shape in ((2, 37, 45), (45, 26), (45, 26)))
    bias, c = integers(rng, (26,), "f32"), integers(rng, (2, 37, 26), "f16")
    options = {"args": (bias, c), "out_dtype": "float32", "config": config}
    both, first = kernels.matmul(
        gm.Mapped(x, lambda x: x + 1), (g, u), epilogue=lambda g, u, b, c: (g * u + b + c, g), **options
    )
    assert_exact(both, ((wide(x) + 1) @ wide(g)) * ((wide(x) + 1) @ wide(u)) + bias + wide(c))
    assert_exact(first, (wide(x) + 1) @ wide(g))


@TEAMS
def test_reductions(kernels, rng, config):
    a, b = integers(rng, (3, 37, 20), "f16"), integers(rng, (3, 20, 44), "f16")
    found = kernels.matmul(
        a,
        b,
        epilogue=lambda s: (gm.reduce.argmin(s), gm.reduce.argmax(s, -2), gm.reduce.sum(s, (-2, -1))),
        config=config,
    )
    exact = wide(a) @ wide(b)
    for result, expected in zip(found, (exact.argmin(-1), exact.argmax(-2), exact.sum((-2, -1))), strict=True):
        assert_exact(result, expected)


@pytest.mark.parametrize("config", [SMALL_TEAM, replace(BY_MMA, split_k=2)], ids=["whole", "split"])
def test_symmetric_results(kernels, rng, config):
    x, out = integers(rng, (2, 43, 70), "f16"), guarded((2, 43, 43), "f16")
    kernels.matmul(x, x.mT, symmetric=True, out=out, config=config)
    assert_exact(out, wide(x) @ wide(x).mT)
    assert_guards_intact(out)


def test_groups_of_rows_of_k_and_of_problems(kernels, rng):
    ends, spans = holding([5, 5, 47, 60], "i32"), [slice(0, 5), slice(5, 5), slice(5, 47), slice(47, 60)]
    x, w, dy = (integers(rng, shape, "f16") for shape in ((63, 12), (4, 12, 9), (63, 9)))
    by_rows = np.concatenate(
        [*(wide(x[span]) @ wide(each) for span, each in zip(spans, w, strict=True)), [[0] * 9] * 3]
    )
    assert_exact(kernels.ragged_matmul(x, w, ends, config=BY_MMA), by_rows)
    x[60:] = np.nan
    by_k = [wide(x[span]).T @ wide(dy[span]) for span in spans]
    assert_exact(kernels.ragged_matmul(x.T, dy, ends, config=SMALL_TEAM), by_k)
    sizes = rng.integers(1, 40, (70, 3))
    pairs = [(integers(rng, (m, k), "f64"), integers(rng, (k, n), "f64")) for m, n, k in sizes[sizes.min(axis=1) > 1]]
    for result, (a, b) in zip(
        kernels.grouped_matmul(*map(list, zip(*pairs, strict=True)), config=STREAMING), pairs, strict=True
    ):
        assert_exact(result, a @ b)


def test_a_split_tile_that_is_narrower_than_the_reductions_runs(kernels, rng):
    a, b, out = integers(rng, (7, 5000), "f32"), integers(rng, (5000, 11), "f32", "n"), guarded((7, 11), "f32")
    kernels.matmul(a, b, out=out, config=gm.Config(mainloop="streaming", tile=(4, 1, 256), split_k=5))
    assert_exact(out, wide(a) @ wide(b))
    assert_guards_intact(out)


def test_nan_stays_in_its_row_and_its_matrix(kernels, rng):
    a, b = integers(rng, (50, 3, 3), "f32"), integers(rng, (50, 3, 3), "f32")
    a[7, 1, 2], b[20, 0, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_exact(kernels.matmul(a, b), (a[..., None] * b[:, None]).sum(-2))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("a", "b"),
    [((1 << 20, 3, 3), (1 << 20, 3, 3)), ((1 << 24,), (1 << 24,)), ((1 << 21, 16), (16, 16)), ((4096, 1), (1, 4096))],
)
def test_the_cost_model_chooses_it_for_thin_and_tiny_products(dtype, a, b):
    a, b = np.empty(a, dtype), np.empty(b, dtype)
    assert choices_of(gm.matmul, a, b)[0].config.mainloop == "streaming"
    assert choices_of(gm.matmul, a, b, batch_invariant=True)[0].config.mainloop != "streaming"


@pytest.mark.parametrize(("n", "k", "dtype"), [(16, 16, "f2"), (1, 4096, "f4"), (4096, 4096, "f4"), (4096, 8, "f8")])
def test_twelve_kernels_still_serve_every_m(n, k, dtype):
    w, rows = np.empty((n, k), dtype).T, [*range(2, 40), *(int(1.3**power) for power in range(15, 42))]
    sources = [each.source for m in rows for each in launches_of(gm.matmul, np.empty((m, k), dtype), w)]
    assert len({source.text() for source in sources}) <= 12


def test_slower_memory_raises_the_estimate_of_a_product_that_it_bounds():
    job = job_of(gm.matmul, np.empty((16384, 16384), "f4"), np.empty(16384, "f4"))
    h100, h200 = (select(job, None, Target.named("sm_90").with_memory(speed))[0].cycles for speed in (3352, 4814))
    assert h100 / h200 == pytest.approx(4814 / 3352, rel=0.1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_invariant": True, "config": STREAMING}, "not batch invariant"),
        ({"config": replace(STREAMING, tile=(5, 5, 5))}, r"its tiles and warps .* \(2, 4, 4\) by \(1, 1, 1\)"),
        ({"config": replace(STREAMING, stages=3)}, "no stages"),
        ({"config": replace(STREAMING, split_k=2, combiner="cluster")}, "not in a cluster"),
    ],
)
def test_refusals_name_their_cause(keywords, message):
    with pytest.raises(gm.ConfigError, match=message):
        choices_of(gm.matmul, np.empty((9, 9), "f4"), np.empty((9, 9), "f4"), **keywords)


@needs_nvrtc
def test_nvrtc_finishes_two_bs_in_groups_of_rows():
    """Where it can see how this kernel's addresses are computed, NVRTC 12.6 and 13.0 loop for ever."""
    x, w = np.empty((40, 18)), np.empty((3, 7, 18)).mT
    config = replace(STREAMING, tile=(16, 8, 8))
    (launch,) = launches_of(gm.ragged_matmul, x, (w, w), np.array([5, 20, 40]), config=config)
    program = (
        "import sys; from gemmery.kernels.target import Target; from gemmery.runtime.cuda import compiler; "
        "compiler.compile_text(sys.stdin.read(), Target.named('sm_90'))"
    )
    subprocess.run([sys.executable, "-c", program], input=launch.source.text(), text=True, timeout=60, check=True)
