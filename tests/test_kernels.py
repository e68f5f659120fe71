"""Every kernel of the pool gives exact results, with whole tiles, ragged edges and several tiles to a block."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, needs_nvrtc, wide
from pool import OTHERS, POOL, QUANTIZATIONS

import gemmery as gm
from gemmery.backends.cuda import compiler
from gemmery.codegen.lower import lower
from gemmery.dispatch import job_of
from gemmery.planning.target import Target


def check(backend, case, rng):
    m, n, k = case.fields["tile"]
    shapes = [(2 * m + 16, 3 * n + 16, 5 * k + 16, (2,)), (m, n, 2 * k, ()), (m + 16, 16, 7, ())]
    for seed, shape in enumerate(shapes):
        m, n, k, batch = shape
        # The output's rows end on 16 bytes, as the copy engine needs, but the other sizes are odd.
        m, n = (m - 3, n) if case.out_order == "t" else (m, n - 3)
        (a, b), keywords = case.call(rng, m, n - (not case.aligned), k - 2, batch)
        replace(backend, arch=case.arch, seed=seed).matmul(a, b, **keywords)
        assert_exact(keywords["out"], wide(a) @ wide(b))
        assert_guards_intact(keywords["out"])


@pytest.mark.parametrize("case", POOL, ids=str)
def test_pool_is_exact(kernels, case, rng):
    check(kernels, case, rng)


HOPPER = Target.named("sm_90")


def launches_of(target, product, *operands, **keywords):
    call = product.__wrapped__(*operands, **keywords)
    return lower(job_of(call), call.config or gm.Config(), target).launches


def quantizing_launches(keywords):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemmery.quantizing.execute", lambda call: calls.append(call) or [None])
        gm.quantize(np.empty((1024, 1024), np.float16), **keywords)
    return lower(job_of(*calls), gm.Config(), HOPPER).launches


def compile_cleanly(target, product, *operands, **keywords):
    assert_clean(launches_of(target, product, *operands, **keywords), target)


def assert_clean(launches, target):
    for launch in launches:
        _, log = compiler.compile_text(launch.source.text(), target, "--ptxas-options=-v")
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
    compile_cleanly(Target.named(case.arch), gm.matmul, *operands, **keywords)


@needs_nvrtc
@pytest.mark.parametrize("name", OTHERS)
def test_other_products_compile_without_spills(name):
    product, operands, keywords = OTHERS[name]
    compile_cleanly(HOPPER, product, *operands, **keywords)


@needs_nvrtc
@pytest.mark.parametrize("keywords", QUANTIZATIONS, ids=str)
def test_quantizing_compiles_without_spills(keywords):
    assert_clean(quantizing_launches(keywords), HOPPER)


def test_the_spill_checks_reach_every_part(rng):
    calls = [*((gm.matmul, *case.call(rng, 256, 256, 512)) for case in POOL if case.arch == "sm_90"), *OTHERS.values()]
    launches = [
        launch
        for product, operands, keywords in calls
        for launch in launches_of(HOPPER, product, *operands, **keywords)
    ]
    launches += quantizing_launches({})
    reached = {part for launch in launches for part in re.findall(r"// ======== (\S+\.cuh)", launch.source.text())}
    folder = Path(gm.__file__).parent / "kernels"
    assert reached == {path.relative_to(folder).as_posix() for path in folder.rglob("*.cuh")}


@needs_nvrtc
@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "e4m3", "i8"])
@pytest.mark.parametrize("arch", ["sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_defaults_compile_without_spills(arch, dtype, rng):
    skip_unless_compiler_has(arch)
    operands, _ = replace(POOL[0], dtype=dtype).call(rng, 2048, 2048, 256)
    compile_cleanly(Target.named(arch), gm.matmul, *operands)


@needs_nvrtc
@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16", "e4m3", "i8"])
def test_the_fullest_candidates_compile_without_spills(dtype, rng):
    target = Target.named("sm_90")
    operands, _ = replace(POOL[0], dtype=dtype).call(rng, 2048, 2048, 512)
    chosen, _ = lower(job_of(gm.matmul.__wrapped__(*operands)), gm.Config(), target).products[0]
    for choice in sorted(chosen.rivals(gm.Config(split_k=1)), key=lambda choice: -choice.kernel.sum_registers)[:3]:
        compile_cleanly(target, gm.matmul, *operands, config=choice.config)
