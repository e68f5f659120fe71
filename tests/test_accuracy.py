"""The error bounds of docs/types.md: on every back end, and on a model of each generation's tensor cores."""

import ml_dtypes
import numpy as np
import pytest
from harness import Backend, guarded, holding, job_of, numpy_type, wide

import gemmery as gm
from gemmery.kernels.target import Target
from gemmery.selection.select import select


def tensor_cores(k):
    return (k + 8) * 2.0**-22


# The inputs' type, the precision, the accumulator, and c(K).
BOUNDS = {
    "f64": ("f64", None, None, lambda k: k * 2.0**-52),
    "f32": ("f32", None, None, lambda k: k * 2.0**-23),
    "tf32": ("f32", "tf32", None, lambda k: 2.0**-9 + tensor_cores(k)),
    "bf16x6": ("f32", "bf16x6", None, tensor_cores),
    "f16": ("f16", None, None, tensor_cores),
    "bf16": ("bf16", None, None, tensor_cores),
    "f16 accumulator": ("f16", None, "f16", lambda k: (k + 8) * 2.0**-11),
    "e4m3": ("e4m3", None, None, lambda k: 2.0**-5 + tensor_cores(k)),
    "e5m2": ("e5m2", None, None, lambda k: 2.0**-5 + tensor_cores(k)),
    "fnuz": ("e4m3fnuz", None, None, tensor_cores),
    "fast_accumulate": ("e4m3", "fast_accumulate", None, lambda k: (k + 8) * 2.0**-12),
    "int8": ("i8", None, None, lambda k: 0),
}


def samples(rng, k, dtype):
    """Pairs of operands: normal, all positive, cancelling, and one large term among many that truncation drops."""
    a, b = rng.standard_normal((2, 16, k))
    twice, half = np.tile(a[:, : k // 2], 2), b[:, : k // 2]
    lopsided = np.where(np.arange(k) == 0, 3.5, (1 + rng.random((16, k))) * 2.0 ** -rng.integers(5, 13, (16, 1)))
    for left, right in (
        (a, b),
        (np.abs(a), np.abs(b)),
        (np.abs(twice), np.hstack([np.abs(half), -np.abs(half) * (1 + 2.0**-7)])),
        (lopsided, lopsided),
    ):
        if dtype == "i8":
            left, right = (np.clip(32 * each, -128, 127) for each in (left, right))
        yield holding(left, dtype, align=True), holding(right.T, dtype, "n", align=True)


def magnitudes(array):
    least = 0 if array.dtype.kind == "i" else float(ml_dtypes.finfo(array.dtype).smallest_normal)
    return np.where(wide(array) == 0, 0, np.maximum(np.abs(wide(array)), least))


def assert_within_bound(result, a, b, c, unit):
    exact = wide(a).astype(np.longdouble) @ wide(b).astype(np.longdouble)
    error, bound = np.abs(wide(result) - exact), unit * np.abs(exact) + c(len(b)) * (magnitudes(a) @ magnitudes(b))
    assert (error <= bound).all(), f"{np.max(error / bound)} times the bound at K = {len(b)}"


def check(backend, rng, name, out_type, config):
    dtype, precision, _, c = BOUNDS[name]
    unit = 0 if out_type == "i32" else float(ml_dtypes.finfo(numpy_type(out_type)).eps) / 2
    for k in (16, 400, 4096 if name != "f16 accumulator" else 1024):
        for a, b in samples(rng, k, dtype):
            out = guarded((16, 16), out_type)
            backend.matmul(a, b, out=out, precision=precision, config=config)
            assert_within_bound(out, a, b, c, unit)


def widest_output(name):
    return {"f64": "f64", "int8": "i32"}.get(name, "f32")


@pytest.mark.parametrize("name", BOUNDS)
def test_the_bound_on_numpys_blas(rng, name):
    check(Backend("cpu"), rng, name, widest_output(name), None)


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("name", BOUNDS)
def test_the_bound_in_kernels(kernels, rng, name, split_k):
    config = gm.Config(accumulator=BOUNDS[name][2], split_k=split_k)
    check(kernels, rng, name, widest_output(name), config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tf32", "bf16x6", "f16", "bf16", "e4m3", "int8"])
def test_the_bound_on_mma_with_stream_k(rng, name):
    check(Backend("cuda"), rng, name, widest_output(name), gm.Config(mainloop="mma", split_k="stream"))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_the_bound_with_a_16_bit_output(backend, rng, name):
    check(backend, rng, name, name, None)


def truncated(values, exponents, bits):
    step = 2.0 ** (exponents - bits)
    return np.trunc(values / step) * step


def exponents_of(array, dtype):
    """A subnormal number has the least exponent of its type, and 0 takes no part."""
    found = np.maximum(np.frexp(array)[1] - 1, ml_dtypes.finfo(dtype).minexp)
    return np.where(array == 0, -400, found)


def on_modelled_tensor_cores(a, b, terms, bits):
    """Each step aligns `terms` exact products and the sum to their largest exponent, and truncates them to `bits`."""
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), terms):
        left, right = wide(a[:, k : k + terms, None]), wide(b[None, k : k + terms])
        largest = (exponents_of(left, a.dtype) + exponents_of(right, b.dtype)).max(axis=1)
        largest = np.maximum(largest, exponents_of(total, np.float32))
        total = truncated(total, largest, bits) + truncated(left * right, largest[:, None], bits).sum(axis=1)
        total = truncated(total, exponents_of(total, np.float32), min(bits, 23))
    return total


@pytest.mark.parametrize(
    ("name", "terms", "bits"),
    [("f16", 4, 23), ("bf16", 8, 24), ("f16", 16, 25), ("fast_accumulate", 32, 13), ("e4m3", 32, 13), ("e5m2", 32, 13)],
    ids=["Volta", "Ampere", "Hopper", "Hopper fp8", "Hopper e4m3 promoted", "Hopper e5m2 promoted"],
)
def test_the_bound_on_modelled_tensor_cores(rng, name, terms, bits):
    """The emulator rounds as the host does, so it cannot show this."""
    dtype, _, _, c = BOUNDS[name]
    for k in (16, 128, 1024):
        step = 128 if name in ("e4m3", "e5m2") else k
        for a, b in samples(rng, k, dtype):
            parts = [
                on_modelled_tensor_cores(a[:, i : i + step], b[i : i + step], terms, bits) for i in range(0, k, step)
            ]
            assert_within_bound(np.sum(parts, axis=0, dtype=np.float32), a, b, c, 0)


@pytest.mark.parametrize(
    ("card", "accumulator"),
    [("NVIDIA H100 PCIe", "float64"), ("GH200", "float64"), ("H800", "float32"), ("H20", "float32")],
)
def test_f32_is_summed_in_f64_only_where_that_is_fast(card, accumulator):
    a = np.empty((2048, 2048), np.float32)
    (choice,) = select(job_of(gm.matmul, a, a[::-1]), None, Target.named("sm_90").for_card(card))
    assert choice.config.accumulator == accumulator


def test_f32_summed_in_f64_keeps_a_term_that_f32_drops(kernels):
    a, b = np.zeros((64, 64), np.float32), np.ones((64, 64), np.float32)
    a[:, [0, 20, 40]] = 2**30, 1, -(2**30)
    for accumulator, expected in (("f64", 1), ("f32", 0)):
        config = gm.Config(accumulator=accumulator, tile=(64, 64, 32), warps=(2, 2, 1), split_k=1)
        assert (kernels.matmul(a, b, config=config) == expected).all()
