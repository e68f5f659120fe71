"""The limits of docs/api.md: a call at one works, a call past one is refused at once, and costs grow with the job."""

import gc
import itertools
import time
import tracemalloc

import numpy as np
import pytest
from harness import Backend, assert_exact, guarded, holding, integers, launches_of, numpy_type, wide

import gemmery as gm
from gemmery.api.precompiling import sources_over
from gemmery.cli.description import Description
from gemmery.cli.problems import Size
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import F32, I32
from gemmery.problem.routines import ROUTE
from gemmery.problem.signature import ROUTINE, Signature
from gemmery.problem.validate import build_member
from gemmery.problem.view import View

SQUARE = np.ones((8, 8), np.float16)


def ones(*shape, dtype="f16"):
    """Of any size, in one element of memory."""
    return np.broadcast_to(np.ones((), numpy_type(dtype)), shape)


def alternating(axes):
    """Two operands whose batch axes, of two matrices each, cannot be merged."""
    return (np.ones((*itertools.islice(itertools.cycle(pair), axes), 1, 1), np.float16) for pair in ((2, 1), (1, 2)))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


PAST = 2_000_000_001
PAST_A_LIMIT = {
    "M is 2,000,000,001": lambda: gm.matmul(ones(PAST, 1), ones(1, 1)),
    "N is 2,000,000,001": lambda: gm.grouped_matmul([ones(1, 1)], [ones(1, PAST)]),
    "K is 2,000,000,001": lambda: gm.partitioned_matmul(ones(1, PAST), ones(PAST, 1), 2),
    "matrices is 2,500,000,000": lambda: gm.matmul(ones(50_000, 1, 1, 1), ones(50_000, 1, 1)),
    "matrices is 2,000,000,001": lambda: gm.ragged_matmul(ones(1, 1), ones(PAST, 1, 1), ones(PAST, dtype="i32")),
    "33 batch axes": lambda: gm.matmul(ones(*[1] * 33, 8, 8), SQUARE),
    "2,048 launches": lambda: gm.matmul(*alternating(14)),
    "131,072 launches": lambda: gm.matmul(*alternating(20)),
    "past 131,071": lambda: gm.matmul(ones(1, 131_072, dtype="i8"), ones(131_072, 1, dtype="i8")),
    "9 Bs": lambda: gm.matmul(SQUARE, (SQUARE,) * 9),
    "65 arrays in args": lambda: gm.matmul(SQUARE, SQUARE, epilogue=lambda *x: x[0], args=(SQUARE,) * 65),
    "65 outputs": lambda: gm.matmul(SQUARE, SQUARE, epilogue=lambda x: (x,) * 65),
    "1000 steps": lambda: gm.matmul(SQUARE, SQUARE, epilogue=lambda x: sum(itertools.repeat(x))),
    "512 numbers": lambda: gm.matmul(SQUARE, SQUARE, epilogue=lambda *x: x[0], args=(1,) * 511),
    "2 to 5 axes": lambda: gm.quantize(ones(1, 1, 1, 1, 8, 8)),
    "axes of up to 2,000,000,000": lambda: gm.quantize(ones(PAST, 1)),
    "picks among 2,000,000,000": lambda: gm.matmul(gm.Gathered(ones(PAST, 1), ones(1, dtype="i32")), ones(1, 1)),
    "complex types is 1,000,000,000": lambda: gm.matmul(ones(1, 10**9 + 1, dtype="c64"), ones(10**9 + 1, 1)),
    "5 complex Bs": lambda: gm.matmul(ones(8, 8, dtype="c64"), (ones(8, 8, dtype="c64"),) * 5),
    "K is 2,000,000,032": lambda: gm.quantize(ones(1, PAST + 31), "nvfp4"),
    "int4 has 2,000,000,000 columns": lambda: gm.quantize(SQUARE, "int4", block=(1, 2**32)),
    "fixed scale takes 3 batch axes": lambda: gm.matmul(
        ones(2, 2, 2, 2, 8, 8), SQUARE, epilogue=lambda s: gm.quantize(s, "int8", scale=1.0)
    ),
}


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_past_a_limit_nothing_is_spent(device, message):
    def refused():
        with pytest.raises((gm.ShapeError, gm.ConfigError), match=message):
            PAST_A_LIMIT[message]()

    with gm.device(device):
        kernels, start = gm.cache_info(), time.thread_time()
        assert peak_bytes(refused) < 2**20
        assert time.thread_time() - start < 2
        assert gm.cache_info() == kernels


def test_too_many_tiles_are_refused_before_the_result_is_allocated():
    with pytest.raises(gm.ShapeError, match="2,000,000,000 tiles"):
        Backend("emulator").matmul(ones(2**30, 1), ones(1, 2**30))


def test_too_many_tokens_are_refused_before_they_are_routed():
    signature = Signature(ROUTINE, (), args=2, out_dtypes=("i32", "i32", "i32", "f32"), block=(ROUTE, 8))
    with pytest.raises(gm.ShapeError, match="choices is 2,000,000,008"):
        build_member(signature, (View.packed(0, I32, (250_000_001, 8)), View.packed(1, F32, (250_000_001, 8))))


def test_the_largest_sizes_can_be_planned():
    most, one = PAST - 1, np.ones((1, 8), np.float16)
    for a, b in ((ones(most, 1), one), (one.T, ones(1, most)), (ones(8, most), ones(most, 8))):
        assert all(0 < launch.blocks < 2**31 for launch in launches_of(gm.matmul, a, b))
    assert gm.matmul(*alternating(13)).sum() == 2**13


def test_the_most_batch_axes(backend, rng):
    a, b = integers(rng, (3 * 2**12, 8), "f16"), integers(rng, (8, 8), "f16")
    result = backend.run(lambda a, b: gm.matmul(a.reshape(*[2] * 12, *[1] * 20, 3, 8), b).reshape(-1, 8), a, b)
    assert_exact(result, wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "e4m3", "i8"])
@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90"])
def test_any_number_of_bs_has_a_kernel(arch, dtype):
    a = guarded((256, 256), dtype)
    for count, b in itertools.product(range(1, 9), (a, a.T)):
        assert launches_of(gm.matmul, a, (b,) * count, arch=arch)
        assert launches_of(gm.grouped_matmul, [a], [(b,) * count], arch=arch)


@pytest.mark.parametrize(("dtype", "count"), [("f32", 3), ("bf16", 5), ("f16", 8)])
def test_many_bs(backend, rng, dtype, count):
    a, bs = integers(rng, (70, 72), dtype), tuple(integers(rng, (72, 40), dtype) for _ in range(count))
    outs = tuple(guarded((70, 40), "f32") for _ in bs)
    backend.matmul(a, bs, out=outs)
    assert_exact(np.stack(outs), wide(a) @ wide(bs))


def test_the_most_args_outputs_numbers_and_steps(backend, rng):
    a, args = integers(rng, (8, 8), "f32"), [holding(index, "f32") for index in range(64)]
    outs = tuple(guarded((8, 8), "f32") for _ in args)

    def epilogue(acc, *values):
        for number in values[64:400]:
            acc = acc + number
        return tuple(acc + array for array in values[:64])

    keywords = {} if backend.name == "cpu" else {"config": gm.Config(tile=(4, 8, 8), warps=(1, 1, 1), split_k=1)}
    backend.matmul(a, a, epilogue=epilogue, args=(*args, *[1] * 510), out=outs, **keywords)
    assert_exact(np.stack(outs), wide(a) @ wide(a) + 336 + np.arange(64)[:, None, None])


def test_the_most_arrays_fit_among_a_kernels_parameters():
    a = guarded((256, 256), "i8")
    launches = launches_of(gm.matmul, a, (a,) * 8, epilogue=lambda *x: x[:64], args=(*[a] * 64, *[1] * 510))
    assert max(len(launch.params.data) for launch in launches) <= 32_764


def a_group(count, fresh):
    memory = np.empty((64, 4096), np.float16)
    a = [memory[: 8 + index % 56, : 8 * (fresh + index // 56)] for index in range(count)]
    return lambda: launches_of(gm.grouped_matmul, a, [each.T for each in a])


def column_blocks(count, fresh):
    a, out = np.ones((fresh, 4), np.float32), np.empty((fresh, 4 * count), np.float32)
    return lambda: gm.grouped_matmul([a] * count, [a[:4]] * count, out=np.hsplit(out, count))


def ragged_on_the_host(count, fresh):
    x, w = np.ones((count, fresh), np.float32), np.ones((count, fresh, 4), np.float32)
    return lambda: gm.ragged_matmul(x, w, np.arange(1, count + 1))


def a_long_epilogue(count, fresh):
    return lambda: launches_of(gm.matmul, SQUARE, SQUARE, epilogue=lambda x: sum([x] * (count + fresh % 8), x))


def planned(sizes, **options):
    product, operands, keywords = Description(**options).arguments(sizes, "tn")
    return lambda: launches_of(product, *operands, **keywords)


def a_group_of_4_bit_weights(count, fresh):
    return planned([Size(8 + index, 64, 8 * fresh) for index in range(count)], grouped=True, weights="int4")


def emulated_panels(count, fresh):
    return planned([Size(8192 * count + fresh, 16384, 8192)], dtype="f64", precision="emulated")


def quantized_rows(count, fresh):
    weight = np.ones((count + fresh, 512), np.float32)
    return lambda: gm.quantize(weight, "int4")


def values_of_m(count, fresh):
    job = Description(weights="int4", epilogue="swiglu").arguments([Size(2, 64 * fresh, 4096)], "tn").job()
    return lambda: sources_over(job, range(1, count + 1), None, Target.named("sm_90"))


# From a size, and a number that keeps every cache from knowing the call, to the work; and the usual size.
JOBS = {
    "members": (a_group, 100),
    "members with launches of their own": (a_group_of_4_bit_weights, 20),
    "panels": (emulated_panels, 8),
    "rows of a 4-bit weight": (quantized_rows, 1024),
    "values of M": (values_of_m, 32),
    "gathered rows, reduced": (
        lambda n, fresh: planned([Size(n + fresh, 4096, 4096)], gathered=True, epilogue="logsumexp"),
        65536,
    ),
    "outputs side by side": (column_blocks, 100),
    "groups on the host": (ragged_on_the_host, 256),
    "steps of an epilogue": (a_long_epilogue, 90),
    "M, N and K": (lambda n, fresh: lambda: launches_of(gm.matmul, ones(n + fresh, n), ones(n, n)), 8192),
    "matrices": (lambda n, fresh: lambda: launches_of(gm.matmul, ones(n, fresh, 64), ones(n, 64, 64)), 65536),
    "groups": (
        lambda n, fresh: lambda: launches_of(gm.ragged_matmul, ones(fresh, 64), ones(n, 64, 64), ones(n, dtype="i32")),
        256,
    ),
}


def seconds(function):
    gc.disable()  # A collection's time depends on all else that the process holds.
    try:
        start = time.thread_time()
        function()
        return time.thread_time() - start
    finally:
        gc.enable()


def assert_linear(name, job, usual):
    """Quadratic growth would give 100. The constants cover a coarse clock, and a cache that resizes."""
    fresh = itertools.count(8, 21)
    job(usual, next(fresh))()
    times = [min(seconds(job(size, next(fresh))) for _ in range(2)) for size in (usual, 10 * usual)]
    peaks = [peak_bytes(job(size, next(fresh))) for size in (usual, 10 * usual)]
    print(f"{name}: {times[0] * 1e3:.1f} to {times[1] * 1e3:.1f} ms, {peaks[0] >> 10} to {peaks[1] >> 10} KiB")
    assert times[1] < 30 * times[0] + 0.3
    assert peaks[1] < 30 * peaks[0] + 2**23


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_job_costs_the_host_at_most_about_ten_times_as_much(name):
    assert_linear(name, *JOBS[name])
