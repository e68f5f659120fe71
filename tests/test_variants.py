"""Every kernel that the cost model can choose for a plain product is exact.

A GPU runs them all. The emulator runs a sample, or all of them with --every-variant.
"""

import functools

import numpy as np
import pytest
from harness import (
    LAYOUTS,
    Backend,
    assert_exact,
    assert_guards_intact,
    choices_of,
    guarded,
    integers,
    wide,
)

import gemmery as gm

PRODUCTS = [
    *((dtype, dtype, layout, None) for dtype in ("bf16", "f32", "f64") for layout in LAYOUTS),
    *(("f32", "f32", layout, "tf32") for layout in ("tn", "tt", "nn")),
    ("e4m3", "e4m3", "tn", None),
    ("i8", "i8", "tn", None),
    ("bf16", "e4m3", "tn", None),
]
SHARES = 4
"""Tests for each product, so that workers can compile side by side."""


@functools.cache
def variants(product, m, n, k):
    """The operands, a Config for each kernel, and the exact result."""
    a_type, b_type, layout, precision = product
    rng = np.random.default_rng(0)
    a, b = integers(rng, (m, k), a_type, layout[0], align=True), integers(rng, (k, n), b_type, layout[1], align=True)
    (chosen,) = choices_of(gm.matmul, a, b, precision=precision)
    configs = {id(choice.spec): choice.config for choice in chosen.rivals()}
    return a, b, sorted(configs.values(), key=repr), wide(a) @ wide(b), chosen.problem.outs[0].dtype.name


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: "-".join(filter(None, product)))
def test_on_the_emulator(product, request):
    a, b, configs, expected, out_type = variants(product, 203, 272, 400)
    first = PRODUCTS.index(product)
    for config in configs if request.config.getoption("every_variant") else configs[first::97]:
        out = guarded(expected.shape, out_type)
        Backend("emulator").matmul(a, b, out=out, precision=product[3], config=config)
        assert_exact(out, expected)
        assert_guards_intact(out)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: "-".join(filter(None, product)))
def test_on_a_gpu(product, share):
    torch = pytest.importorskip("torch")
    rows = 250 if product[0] != product[1] else 2051  # Only thin products widen fp8 in place.
    a, b, configs, expected, out_type = variants(product, rows, 3008, 720)

    def run(a, b, out):
        exact = torch.from_numpy(expected).cuda().to(out.dtype)
        for config in configs[share::SHARES]:
            gm.matmul(a, b, out=out.fill_(-77), precision=product[3], config=config)
            assert torch.equal(out, exact), config
        return []

    out = guarded(expected.shape, out_type)
    Backend("cuda").run(run, a, b, out)
    assert_guards_intact(out)
