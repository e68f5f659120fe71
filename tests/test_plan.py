"""Plans, and the cache of compiled kernels."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from harness import assert_exact, guarded, holding, integers, wide

import gemmery as gm
from gemmery.kernels import cache


@pytest.fixture
def emulator():
    with gm.device("emulator"):
        yield


def test_a_plan_compiles_now_and_holds_no_array(emulator, rng):
    a, b, c = (integers(rng, (72, 72), "bf16") for _ in range(3))
    plan, compiles = gm.plan(gm.matmul, a, b, c=c, alpha=2, out_dtype="f32"), gm.cache_info().compiles
    watched = weakref.ref(a)
    a = integers(rng, (72, 72), "bf16")
    assert_exact(plan(a, b, c=c), 2 * wide(a) @ wide(b) + wide(c))
    assert_exact(plan(b, a, c=c, alpha=-1, beta=0, out=guarded((72, 72), "f32")), -wide(b) @ wide(a))
    gc.collect()
    assert watched() is None
    assert gm.cache_info().compiles == compiles
    assert "wgmma.mma_async" in plan.source


def test_a_plan_keeps_its_device_and_follows_alignment(rng):
    a, shifted = integers(rng, (64, 64), "f16"), integers(rng, (64, 64), "f16", shift=1)
    with gm.device("emulator"):
        plan = gm.plan(gm.matmul, a, a, config=gm.Config(tile=(64, 64, 64)))
    assert_exact(plan(shifted, a), wide(shifted) @ wide(a))


@pytest.mark.parametrize("order", "tn")
@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
def test_a_plans_config_gives_the_same_kernel(emulator, dtype, order):
    a, b, out = guarded((200, 512), dtype), guarded((512, 136), dtype), guarded((200, 136), dtype, order)
    plan = gm.plan(gm.matmul, a, b, out=out)
    again = gm.plan(gm.matmul, a, b, out=out, config=plan.config)
    assert (again.config, again.source) == (plan.config, plan.source)


def test_a_plan_checks_its_operands():
    a = np.ones((8, 8), np.float32)
    plan = gm.plan(gm.matmul, a, a)
    assert plan.config is None
    for operands, keywords, error, message in [
        ((a[:4], a), {}, gm.ShapeError, r"a has shape \(4, 8\)"),
        ((a, a.T), {}, gm.ShapeError, "strides"),
        ((wide(a), wide(a)), {}, gm.DTypeError, "the plan is for float32"),
        ((a, a), {"out": wide(a)}, gm.DTypeError, "the plan is for float32"),
        ((a, a), {"c": a}, gm.ShapeError, "but got a, b, c"),
        ((a, a), {"precision": "tf32"}, gm.ConfigError, "fixes precision"),
    ]:
        with pytest.raises(error, match=message):
            plan(*operands, **keywords)
    with pytest.raises(gm.ConfigError, match=r"gm\.matmul"):
        gm.plan(np.matmul, a, a)


def test_plans_of_every_product(emulator, rng):
    a, w = integers(rng, (40, 32), "f16"), integers(rng, (2, 32, 32), "f16")
    product = wide(a) @ wide(w[1])
    assert_exact(gm.plan(gm.grouped_matmul, [a, a], list(w))([a, a], list(w))[1], product)
    assert_exact(gm.plan(gm.ragged_matmul, a, w, holding([9, 40], "i32"))(a, w, holding([0, 40], "i32")), product)
    assert_exact(gm.plan(gm.partitioned_matmul, a, w[1], 3, multiple=8)(a, w[1]).sum(axis=0), product)
    assert_exact(
        gm.plan(gm.matmul, a, w[1], epilogue=lambda acc, x: acc * x, args=(1,))(a, w[1], args=(2,)), 2 * product
    )


def test_sizes_and_scalars_cost_no_compile(emulator, rng):
    config = gm.Config(tile=(64, 64, 64), cluster=(1, 1), pingpong=False, split_k=1)
    counts = []
    for m, k, alpha, beta in ((64, 64, 1, 1), (9, 8, 0, 2), (333, 136, 2, 0)):
        gm.matmul(
            integers(rng, (m, k), "f16"),
            integers(rng, (k, 72), "f16"),
            c=integers(rng, (m, 72), "f16"),
            alpha=alpha,
            beta=beta,
            config=config,
        )
        counts.append(gm.cache_info())
    assert counts[0].compiles == counts[2].compiles
    assert counts[0].memory_hits < counts[2].memory_hits


def test_processes_share_one_cache(tmp_path):
    program = """
import copy
import pickle
import subprocess
import sys

import numpy as np, gemmery as gm
with gm.device("emulator"):
    assert (gm.matmul(np.ones((8, 8), "f2"), np.ones((8, 8), "f2")) == 8).all()
print(gm.cache_info().compiles, gm.cache_info().disk_hits)
"""

    def run(count, folder):
        environment = os.environ | {"GEMMERY_CACHE_DIR": str(folder)}
        processes = [
            subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]
        return [(process.communicate()[0].strip(), process.returncode) for process in processes]

    assert [status for _, status in run(3, tmp_path / "first")] == [0, 0, 0]
    (tmp_path / "first").rename(tmp_path / "moved")
    assert run(1, tmp_path / "moved") == [("0 2", 0)]


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """As a new process would. Says whether it compiled."""
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path / "cache"))

    def compiled(source="source", compiler="compiler"):
        monkeypatch.setattr(cache, "_binaries", {})
        before = gm.cache_info().compiles
        assert cache.binary_of(source, compiler, lambda text: text.encode() * 20) == source.encode() * 20
        return gm.cache_info().compiles > before

    return compiled


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:50]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_shared_entry_is_a_miss(fetch, tmp_path, damage):
    assert [fetch(), fetch()] == [True, False]
    damage(*tmp_path.rglob("*.bin"))
    assert [fetch(), fetch()] == [True, False]


def test_the_key_covers_source_and_compiler(fetch, tmp_path):
    assert [fetch(), fetch("other"), fetch(compiler="newer"), fetch()] == [True, True, True, False]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "cache" / "kernels").iterdir())


def test_a_cache_that_cannot_be_written(fetch, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert [fetch(), fetch()] == [True, True]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))])
def test_a_plan_can_be_copied_and_pickled(backend, rng, duplicate):
    a, bias = integers(rng, (24, 24), "f16"), integers(rng, (24,), "f32")

    def run(a, bias):
        fused = gm.plan(gm.matmul, a, a, alpha=2, epilogue=lambda s, b, n: gm.ops.relu(s + b) * n - 1, args=(bias, 3))
        fused, parts = map(duplicate, (fused, gm.plan(gm.partitioned_matmul, a, a, 2)))
        with pytest.raises(gm.ShapeError, match="plan is for"):
            parts(a[:8], a)
        return fused(a, a, args=(bias, 4)), parts(a, a)

    fused, parts = backend.run(run, a, bias)
    assert_exact(fused, np.maximum(2 * wide(a) @ wide(a) + wide(bias), 0) * 4 - 1)
    assert_exact(parts.sum(axis=0), wide(a) @ wide(a))


def test_a_pickled_plan_opens_in_another_process_with_its_device(tmp_path):
    a = np.ones((16, 16), np.float16)
    with gm.device("emulator"):
        plan = gm.plan(gm.matmul, a, a, epilogue=gm.ops.relu, config=gm.Config(cluster=(2, 1, 1)))
    (tmp_path / "plan").write_bytes(pickle.dumps((plan, a)))
    program = "import pickle, sys; p, a = pickle.load(open(sys.argv[1], 'rb')); print(p(a, a)[0, 0], p.config.cluster)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "plan"], text=True) == "16.0 (2, 1)\n"
    with pytest.raises(gm.ConfigError, match="split_k"):
        gm.Config(cluster=(2, 1, 2))
