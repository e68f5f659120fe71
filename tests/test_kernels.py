"""Every kernel of the pool gives exact results, with whole tiles, ragged edges and several tiles to a block."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, choices_of, integers, launches_of, needs_nvrtc, numpy_type, wide
from pool import MIXED, OTHERS, POOL, QUANTIZATIONS
from weights import weight

import gemmery as gm
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler
from gemmery.runtime.emulator.backend import EmulatorBackend
from gemmery.runtime.memo import MEMO
from gemmery.runtime.numpy import NumPyExecutable


def check(backend, case, rng):
    m, n, k = case.fields["tile"]
    shapes = [(2 * m + 16, 3 * n + 16, 5 * k + 16, (2,)), (m, n, 2 * k, ()), (m + 16, 16, 7, ())]
    for seed, shape in enumerate(shapes):
        m, n, k, batch = shape
        # The output's rows end on 16 bytes, as TMA needs, but the other sizes are odd.
        m, n = (m - 3, n) if case.out_order == "t" else (m, n - 3)
        (a, b), keywords = case.call(rng, m, n - (not case.aligned), k - 2, batch)
        replace(backend, arch=case.arch, seed=seed).matmul(a, b, **keywords)
        assert_exact(keywords["out"], wide(a) @ wide(b))
        assert_guards_intact(keywords["out"])


@pytest.mark.parametrize("case", POOL, ids=str)
def test_pool_is_exact(kernels, case, rng):
    check(kernels, case, rng)


@pytest.mark.parametrize("layout", ["tn", "nt"])
@pytest.mark.parametrize("instruction", [(8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16)], ids=str)
def test_f32_by_every_f64_instruction(kernels, rng, instruction, layout):
    a, b = integers(rng, (70, 100), "f32", layout[0]), integers(rng, (100, 44), "f32", layout[1])
    config = gm.Config(tile=(64, 32, 32), warps=(2, 2, 1), instruction=instruction, split_k=1)
    assert_exact(kernels.matmul(a, b, config=config), wide(a) @ wide(b))


@needs_nvrtc
def test_a_very_long_epilogue_does_not_serialise_wgmma():
    def epilogue(s, x):
        return gm.reduce.logsumexp(s + x), gm.reduce.argmax(s + x, -2), s + x, s

    a, config = np.empty((512, 512), np.float16), gm.Config(tile=(128, 160, 64), pingpong=True)
    launch = launches_of(
        gm.partitioned_matmul, a, a[::-1].copy().T, 2, epilogue=epilogue, args=(np.empty(512),), config=config
    )[0]
    assert "serializ" not in compiler.compile_text(launch.source.text(), Target.named("sm_90"))[1]


def launches_in(function):
    found = []
    with pytest.MonkeyPatch.context() as patch, gm.device("emulator"):
        patch.setattr(EmulatorBackend, "load", lambda _, job, launches: found.extend(launches) or NumPyExecutable(job))
        MEMO.forget()
        function()
        MEMO.forget()
    return found


def quantizing_launches(keywords):
    return launches_in(lambda: gm.quantize(np.ones((1024, 1024), np.float16), **keywords))


def helper_launches():
    """Of the routines, of the loss, of fp8 experts, and of a product with K = 0."""
    torch = pytest.importorskip("torch")
    from gemmery.interop.torch import routines
    from gemmery.torch import Experts, convert, linear_cross_entropy

    def run():
        x = torch.ones(64, 64, dtype=torch.bfloat16)
        routines.combine(x, routines.route(torch.zeros(8, 8, dtype=torch.int64), x[:8, :8], 4)[1])
        routines.column_sums(x, x.dtype)
        routines.elementwise(gm.ops.gelu, [x])
        linear_cross_entropy(x, x.clone().requires_grad_(), torch.zeros(64, dtype=torch.int64))
        experts, ids = Experts(2, 64, 128, dtype=x.dtype), torch.zeros(64, 1, dtype=torch.int64)
        convert(experts, train_in="e4m3")(x.requires_grad_(), ids, x[:, :1]).backward(x)

    return launches_in(run)


def induced_launches():
    """Of emulated products, and of complex ones."""
    f32, f64, c128 = (np.empty((8192, 8192), dtype) for dtype in ("f4", "f8", "c16"))
    return [
        *(launch for x in (f32, f64) for launch in launches_of(gm.matmul, x, x[::-1], precision="emulated")),
        *launches_of(gm.matmul, c128, c128[::-1], epilogue=lambda s: (s, s / (1 + gm.ops.abs(s) + s))),
        *launches_of(gm.matmul, c128[:64], c128[64:128].T),
        *launches_of(gm.ragged_matmul, c128[:64].T, c128[64:128], np.array([5, 64])),
    ]


def compile_cleanly(arch, product, *operands, **keywords):
    assert_clean(launches_of(product, *operands, arch=arch, **keywords), arch)


def assert_clean(launches, arch):
    for launch in launches:
        _, log = compiler.compile_text(launch.source.text(), Target.named(arch), "--ptxas-options=-v")
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores", log), log
        assert not re.search("serializ|ignored", log), log


def skip_unless_compiler_has(arch):
    major, minor = map(int, compiler.version().split("."))
    if (arch == "sm_70" and major > 12) or (arch in ("sm_100", "sm_120") and (major, minor) < (12, 8)):
        pytest.skip(f"NVRTC {compiler.version()} has no {arch} target")


@needs_nvrtc
@pytest.mark.parametrize("case", POOL, ids=str)
def test_pool_compiles_without_spills(case, rng):
    skip_unless_compiler_has(case.arch)
    operands, keywords = case.call(rng, 256, 256, 512)
    compile_cleanly(case.arch, gm.matmul, *operands, **keywords)


@needs_nvrtc
@pytest.mark.parametrize("name", OTHERS)
def test_other_products_compile_without_spills(name):
    product, operands, keywords = OTHERS[name]
    compile_cleanly("sm_90", product, *operands, **keywords)


def mixed_launches(name, rng):
    """With the expansion that its gradient takes."""
    kind, dtype, arch, config = MIXED[name]
    (w, _), x = weight(rng, kind, (512, 512), dtype), np.empty((512, 512), numpy_type(dtype))
    expansion = launches_of(gm.matmul, x, w, arch=arch)[:1] if isinstance(w, gm.LowBit) else []
    return launches_of(gm.matmul, x, w.T, arch=arch, config=config) + expansion


@needs_nvrtc
@pytest.mark.parametrize("name", MIXED, ids=lambda name: f"{name} {'wgmma' * (MIXED[name][3].instruction[0] == 64)}")
def test_narrow_weights_compile_without_spills(name, rng):
    assert_clean(mixed_launches(name, rng), MIXED[name][2])


@needs_nvrtc
@pytest.mark.parametrize("keywords", QUANTIZATIONS, ids=str)
def test_quantizing_compiles_without_spills(keywords):
    assert_clean(quantizing_launches(keywords), "sm_90")


@needs_nvrtc
def test_the_helpers_compile_without_spills():
    assert_clean(helper_launches(), "sm_90")


@needs_nvrtc
def test_induced_products_compile_without_spills():
    assert_clean({launch.source.text(): launch for launch in induced_launches()}.values(), "sm_90")


def test_the_spill_checks_reach_every_part(rng):
    calls = [*((gm.matmul, *case.call(rng, 256, 256, 512)) for case in POOL if case.arch == "sm_90"), *OTHERS.values()]
    launches = [
        launch for product, operands, keywords in calls for launch in launches_of(product, *operands, **keywords)
    ]
    launches += quantizing_launches({}) + helper_launches() + induced_launches()
    launches += [launch for name in MIXED for launch in mixed_launches(name, rng)]
    folder, text = Path(gm.__file__).parent / "kernels", "".join(launch.source.text() for launch in launches)
    reached = {(folder / header).resolve() for header in re.findall(r"// ======== (\S+\.cuh)", text)}
    assert reached == {path.resolve() for path in folder.parent.rglob("*.cuh")}


@needs_nvrtc
@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "e4m3", "i8"])
@pytest.mark.parametrize("arch", ["sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_defaults_compile_without_spills(arch, dtype, rng):
    skip_unless_compiler_has(arch)
    operands, _ = replace(POOL[0], dtype=dtype).call(rng, 2048, 2048, 256)
    compile_cleanly(arch, gm.matmul, *operands)


@needs_nvrtc
@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16", "e4m3", "i8"])
def test_the_fullest_candidates_compile_without_spills(dtype, rng):
    operands, _ = replace(POOL[0], dtype=dtype).call(rng, 2048, 2048, 512)
    (chosen,) = choices_of(gm.matmul, *operands, config=gm.Config(split_k=1))
    for choice in sorted(chosen.rivals(), key=lambda choice: -choice.spec.accumulator_registers)[:3]:
        compile_cleanly("sm_90", gm.matmul, *operands, config=choice.config)
