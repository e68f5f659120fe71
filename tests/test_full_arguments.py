"""Full-matrix arguments, which the wgmma mainloop brings through its ring, and outputs that share one fence."""

from dataclasses import replace

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, choices_of, guarded, holding, integers, wide
from pool import hopper

import gemmery as gm


def config_of(fields):
    return gm.Config(**{"split_k": 1} | fields)


def aligned(rng, shape, dtype="bf16", order="t"):
    return integers(rng, shape, dtype, order, align=True)


def is_boxed(product, *operands, **keywords):
    return all(choice.spec.arguments_in_ring for choice in choices_of(product, *operands, **keywords))


@pytest.mark.parametrize(
    ("fields", "types", "boxed"),
    [
        (hopper(128, 256, cluster=(2, 1)), ["bf16"], True),
        (hopper(128, 112, cluster=(2, 2), warps=(8, 1, 1)), ["f16", "f32"], False),
        (hopper(128, 208, cluster=(1, 2), stages=2), ["bf16", "i8"], True),
        (hopper(256, 104, warps=(8, 1, 1)), ["f32"], True),
        (hopper(192, 88, warps=(12, 1, 1)), ["f16"], True),
        (hopper(64, 256, warps=(4, 1, 1)), ["f64"], True),
        (hopper(64, 104, warps=(4, 1, 1)), ["i8"], False),
        (hopper(128, 128, pingpong=True), ["bf16"], False),
        (hopper(128, 128, split_k=2), ["bf16"], False),
    ],
    ids=str,
)
def test_every_type_at_every_edge(kernels, rng, fields, types, boxed):
    rows, columns, _ = fields["tile"]
    keywords = {"epilogue": lambda s, first, *others: sum(others, s - first), "config": config_of(fields)}
    for seed, (m, n, k) in enumerate([(2 * rows + 13, 2 * columns + 19, 200), (5, 24, 64), (rows, columns, 136)]):
        a, b = aligned(rng, (3, m, k)), aligned(rng, (3, k, n), order="n")
        # The first is the same for the whole batch.
        args = [aligned(rng, (3, m, n)[index == 0 :], dtype) for index, dtype in enumerate(types)]
        out = guarded((3, m, n), "bf16", align=True)
        assert is_boxed(gm.matmul, a, b, args=args, out=out, **keywords) == boxed
        replace(kernels, seed=seed).matmul(a, b, args=args, out=out, **keywords)
        assert_exact(out, wide(a) @ wide(b) - wide(args[0]) + sum(map(wide, args[1:])))
        assert_guards_intact(out)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 2), (1, 0), (0, 2), (0, 0)])
def test_c_in_place_is_read_only_if_it_counts(kernels, rng, cluster, alpha, beta):
    a, b, c, other = (aligned(rng, shape) for shape in ((700, 72), (72, 520), (700, 520), (700, 520)))
    expected = alpha * wide(a) @ wide(b) + beta * wide(c) + wide(other)
    a[...], c[...] = a if alpha else np.nan, c if beta else np.nan
    keywords = {"c": c, "out": c, "alpha": alpha, "beta": beta, "epilogue": lambda s, x: s + x, "args": (other,)}
    keywords["config"] = config_of(hopper(128, 256, cluster=cluster))
    assert is_boxed(gm.matmul, a, b, **keywords)
    kernels.matmul(a, b, **keywords)
    assert_exact(c, expected)


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize(
    "fields", [hopper(128, 256), hopper(256, 104, warps=(8, 1, 1)), hopper(128, 128, cluster=(2, 1))], ids=str
)
def test_ragged_rows_with_several_outputs(kernels, rng, fields, gathers):
    sizes, m, n = [200, 0, 1, 64, 65, 300], 700, 296
    x, w, index = aligned(rng, (m, 136)), aligned(rng, (6, 136, n)), rng.permutation(m)
    g, u, share = aligned(rng, (m, n)), aligned(rng, (m, n)), integers(rng, (m, 1), "f32")
    inside, groups = sum(sizes), np.repeat(np.arange(6), sizes)
    g[inside:] = np.nan

    def epilogue(s, g, u, share):
        return s + g, u * share, g - u, gm.reduce.sum(s * u)

    operands = gm.Gathered(x, index) if gathers else x, w, np.cumsum(sizes)
    keywords = {"epilogue": epilogue, "args": (g, u, share), "config": gm.Config(**fields)}
    assert is_boxed(gm.ragged_matmul, *operands, **keywords)
    found = kernels.ragged_matmul(*operands, **keywords)
    s = np.einsum("mk,mkn->mn", wide(x[index] if gathers else x)[:inside], wide(w)[groups])
    g, u, share = (wide(each)[:inside] for each in (g, u, share))
    for result, expected in zip(found, (s + g, u * share, g - u, (s * u).sum(axis=1)), strict=True):
        assert_exact(result[:inside], expected)
        assert not wide(result[inside:]).any()


def test_ragged_k_adds_to_each_groups_own(kernels, rng):
    a, b, c = aligned(rng, (200, 300), order="n"), aligned(rng, (300, 264)), aligned(rng, (3, 200, 264), "f32")
    spans = [(0, 77), (77, 77), (77, 300)]
    expected = wide(c) + [wide(a)[:, i:j] @ wide(b)[i:j] for i, j in spans]
    operands, keywords = (a, b, np.array(spans)[:, 1]), {"c": c, "out": c, "config": gm.Config(**hopper(128, 128))}
    assert is_boxed(gm.ragged_matmul, *operands, **keywords)
    kernels.ragged_matmul(*operands, **keywords)
    assert_exact(c, expected)


def test_beside_block_scales(kernels, rng):
    a, b, c = aligned(rng, (300, 256), "e4m3"), aligned(rng, (384, 256), "e4m3"), aligned(rng, (300, 384))
    operands = gm.Scaled(a, holding(np.full((300, 2), 2), "f32")), gm.Scaled(b, holding(np.ones((3, 2)), "f32")).T
    keywords = {"c": c, "config": config_of(hopper(128, 128, 128, cluster=(1, 2)))}
    assert is_boxed(gm.matmul, *operands, **keywords)
    assert_exact(kernels.matmul(*operands, **keywords), 2 * wide(a) @ wide(b).T + wide(c))
