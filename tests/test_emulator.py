"""The emulator as a checker, and the instructions that no shipped kernel uses yet."""

import re
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from harness import Backend, assert_exact, guarded, integers, wide
from pool import mixed
from weights import weight

import gemmery as gm
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address, Struct, TensorMap
from gemmery.kernels.source import Source, structs
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import F16
from gemmery.runtime import pipeline
from gemmery.runtime.emulator import compiler, limits
from gemmery.runtime.memo import MEMO
from gemmery.selection.select import emit

WGMMA = gm.Config(tile=(128, 128, 64), cluster=(2, 1), pingpong=False, stages=3, split_k=1)
MMA = gm.Config(mainloop="mma", tile=(64, 64, 32), warps=(2, 2, 1), split_k=1)


@pytest.fixture
def lowering(monkeypatch):
    """Replaces what the back ends launch."""

    def replace_with(function):
        monkeypatch.setattr(pipeline, "emit", function)

    MEMO.forget()
    yield replace_with
    MEMO.forget()


# The kernel, the text to change, what it becomes, and how that shows. A race may show in several ways.
FAULTS = {
    "no wait for a full stage": (WGMMA, "ptx::wait(full(), phase);", "", "wrong|mbarrier|exited"),
    "no wait for an empty stage": (WGMMA, "ptx::wait(empty(), phase ^ 1);", "", "wrong|mbarrier|exited|deadlock"),
    "wrong phase": (
        WGMMA,
        "ptx::wait(empty(), phase ^ 1);",
        "ptx::wait(empty(), phase);",
        r"deadlock\n.*waiting at mbarrier 0x",
    ),
    "early release": (WGMMA, "ptx::wgmma_wait<!Pipeline::A_IN_REGISTERS>();", "", "wrong"),
    "no wait for the accumulators": (WGMMA, "ptx::wgmma_wait<0>();", "", "wrong"),
    "wrong swizzle in a descriptor": (WGMMA, "u64(1) << 62", "u64(2) << 62", "wrong|wgmma reads"),
    "wrong swizzle in the store": (WGMMA, "row * PITCH / 128 % (PITCH / 16) * 16", "0", "wrong"),
    "no wait for a store": (WGMMA, "ptx::wait_stores<Store::BUFFERS - 1>();", ";", "wrong|since threads wrote it"),
    "one buffer taken for two": (
        replace(WGMMA, tile=(192, 192, 64), stages=4),
        "ptx::wait_stores<Store::BUFFERS - 1>();",
        "ptx::wait_stores<1>();",
        "wrong|since threads wrote it",
    ),
    "no proxy fence": (WGMMA, "if constexpr (Store::TMA) ptx::fence_async();", "", "no proxy fence"),
    "early exit": (WGMMA, "ptx::wait_stores<0>();", ";", "exits before its tensor store"),
    "a shared address without its block": (
        WGMMA,
        "ptx::shared_base()",
        "(ptx::shared_base() & 0xffffff)",
        "another block",
    ),
    "no cluster barrier": (WGMMA, "ptx::sync_cluster<false>();", ";", "never initialised"),
    "no wait for the previous kernel": (
        WGMMA,
        "ptx::await_previous_kernel();",
        "",
        "before the wait for the previous kernel",
    ),
    "no wait for copies": (MMA, "ptx::wait_copies<Pipeline::STAGES - 2>();", "", "wrong"),
    "no mask on stores": (
        MMA,
        "if (holds<I>(row, column + i)) ptx::store_global",
        "ptx::store_global",
        "store of 16 bytes at global address 0x.* is outside the outputs",
    ),
    "no mask on loads": (MMA, "&& along(i) < inner_left", "", "outside the operands"),
    "misaligned": (
        MMA,
        "ptx::store_global(address<I>(row, column + i)",
        "ptx::store_global(2 + address<I>(row, column + i)",
        "misaligned",
    ),
    "outside shared memory": (
        MMA,
        "ptx::shared_base() + stage * Pipeline::STAGE_BYTES",
        "ptx::shared_base() + (stage + 1) * Pipeline::STAGE_BYTES",
        "shared address 0x.* are outside",
    ),
}


def planting(old, new):
    def faulty(*args):
        first, *_ = launches = emit(*args)
        assert old in first.source.body
        launches.in_order[0] = first._replace(source=replace(first.source, body=first.source.body.replace(old, new)))
        return launches

    return faulty


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(lowering, rng, fault):
    config, old, new, message = FAULTS[fault]
    a, b, out = integers(rng, (250, 520), "f16"), integers(rng, (520, 504), "f16"), guarded((250, 504), "f16")

    def run_seeds():
        for seed in range(4):
            try:
                Backend("emulator", sms=2, seed=seed).matmul(a, b, out=out, config=config)
            except gm.DeviceError as error:
                return re.search(r"block \d+, thread \d+: (.*)", str(error), re.DOTALL)[1]
            if not np.array_equal(out, wide(a) @ wide(b)):
                return "wrong"
        return "right"

    assert run_seeds() == "right"
    MEMO.forget()
    lowering(planting(old, new))
    assert re.search(message, run_seeds())


@pytest.mark.parametrize("read", ["narrow weights", "an argument"])
def test_a_stage_released_while_loads_from_it_may_be_pending_is_caught(lowering, rng, read):
    x = integers(rng, (128, 512), "bf16")
    if read == "narrow weights":
        b, values = (each.T for each in weight(rng, "e4m3-row", (128, 512)))
        options, expected = {"config": mixed(32, 32, 512, 1, False, 8)}, wide(x) @ values
        fence = "if constexpr (Pipeline::TMA_LOADS && !Pipeline::WGMMA) ptx::fence_async();"
    else:
        b, c = integers(rng, (512, 128), "bf16"), integers(rng, (128, 128), "bf16")
        options = {"config": WGMMA, "epilogue": lambda acc, c: gm.reduce.sum(acc + c, axis=-1), "args": (c,)}
        expected, fence = (wide(x) @ wide(b) + wide(c)).sum(-1), "      ptx::fence_async();\n"

    np.testing.assert_array_equal(Backend("emulator").matmul(x, b, out_dtype="f32", **options), expected)
    MEMO.forget()
    lowering(planting(fence, ""))
    with pytest.raises(gm.DeviceError, match="TMA may overwrite"):
        Backend("emulator").matmul(x, b, out_dtype="f32", **options)


PRIMITIVES = """
#include <Block>
#include <Params>
KERNEL(Params) {
  const u32 t = ptx::thread(), rank = ptx::block() % 2, slot = ptx::shared_base() + 4 * t;
  ptx::await_previous_kernel();
  ptx::store_shared(slot, ptx::block() * 1000 + t);
  ptx::sync_named(1 + t / 64, 64);
  const u32 across_warps = ptx::load_shared<u32>(slot ^ 128);
  const u32 landing = ptx::shared_base() + 512 + 16 * t, barrier = ptx::shared_base() + 2560;
  if (t == 0) ptx::barrier_init(barrier, 1), ptx::arrive_expecting(barrier, 2048), ptx::publish_barriers();
  ptx::sync_cluster();
  ptx::send(landing, {ptx::block() * 1000 + t}, barrier, rank ^ 1);
  ptx::wait(barrier, 0);
  const u32 remote = ptx::load_shared<u32>(landing);
  const Vector<u32, 4> results = {across_warps, remote, ptx::shuffle(t, 31 - t % 32), ptx::ballot(t % 32 < 3)};
  ptx::store_global(params.out + 16 * (1 + ptx::block() * Block::THREADS + t), results);
  ptx::atomic_add(params.out, t);
}
"""


def test_named_barriers_remote_memory_shuffles_and_atomics(kernels, lowering):
    params = Struct("Params", out="u64")
    provided = {"Entry": PRIMITIVES} | structs(Block={"THREADS": 128, "RESIDENT": 1})
    launch = Launch(
        Source.assemble("primitives", "Entry", params, provided), params.pack({"out": Address(2)}), 4, 128, 2568, 2
    )
    lowering(lambda *_: LaunchList([launch]))
    out = np.zeros((513, 4), np.int32)
    kernels.matmul(np.zeros((513, 1), np.int8), np.zeros((1, 4), np.int8), out=out)
    block, t = np.divmod(np.arange(512), 128)
    assert out[0, 0] == t.sum()
    np.testing.assert_array_equal(out[1:].T, [block * 1000 + (t ^ 32), (block ^ 1) * 1000 + t, t ^ 31, np.full(512, 7)])


@pytest.mark.parametrize(
    ("changes", "address", "message"),
    [
        ({}, 8, "address"),
        ({"extents": (0, 8)}, 0, "extent"),
        ({"strides": (24,)}, 0, "stride"),
        ({"box": (64, 257)}, 0, "side of its box"),
        ({"box": (4, 8)}, 0, "line of its box"),
        ({"swizzle": 64}, 0, "swizzle"),
        ({"extents": (8,) * 6}, 0, "rank"),
    ],
)
def test_the_drivers_limits_on_tensor_maps(changes, address, message):
    valid = TensorMap(Address(0), F16, (64, 8), (128,), (64, 8), 128)
    assert len(limits.encode_map(valid, 0)) <= 128
    with pytest.raises(gm.DeviceError, match=f"would refuse .*{message}"):
        limits.encode_map(valid._replace(**changes), address)


@pytest.mark.parametrize(
    "changes", [{"threads": 1056}, {"blocks": 0}, {"shared_bytes": 232449}, {"cluster": 16}, {"cluster": 3}]
)
def test_the_drivers_limits_on_launches(changes):
    params = Struct("Params", out="u64")
    valid = Launch(Source("kernel", "", "", params), params.pack({}), 16, 128)
    limits.check_launch(valid, Target.named("sm_90"))
    with pytest.raises(gm.DeviceError, match="would refuse to launch"):
        limits.check_launch(valid._replace(**changes), Target.named("sm_90"))


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(gm.DeviceError, match=r"install g\+\+ or clang"):
        Backend("emulator", seed=987).matmul(np.ones((8, 8)), np.ones((8, 8)))


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang is not installed")
@pytest.mark.parametrize("config", [WGMMA, MMA], ids=["wgmma", "mma"])
def test_clang_builds_it_too(monkeypatch, rng, config):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setattr(compiler, "runtime", compiler.runtime.__wrapped__)
    a = integers(rng, (200, 200), "f16")
    assert_exact(Backend("emulator", seed=988).matmul(a, a, config=config), wide(a) @ wide(a))


def test_it_is_quick(rng):
    a, backend = integers(rng, (512, 512), "f16"), Backend("emulator")
    backend.matmul(a, a)
    start = time.thread_time()
    backend.matmul(a, a)
    assert time.thread_time() - start < 1
