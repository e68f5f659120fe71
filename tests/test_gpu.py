"""What only a GPU can show: streams, graphs, threads and pools."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, guarded, integers, job_of, wide

import gemmery as gm
from gemmery.runtime.cuda import driver
from gemmery.selection.select import emit, select

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def whole(*shape, dtype=torch.float16, limit=2):
    return torch.randint(-limit, limit + 1, shape, device="cuda", dtype=torch.int8).to(dtype)


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize(("m", "n", "k"), [(512, 512, 512), (333, 555, 777), (16, 16, 65536)])
def test_a_graph_follows_its_operands_even_if_it_captured_the_compile(m, n, k, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    a, b = whole(m, k), whole(k, n)
    graph, result = captured(lambda: gm.matmul(a, b, epilogue=lambda acc: -(-acc)))  # noqa: B002
    for _ in range(2):
        gm.matmul(whole(64, 200_000), whole(200_000, 64))  # Takes a larger workspace than the graph's.
        a.copy_(whole(m, k))
        graph.replay()
        assert torch.equal(result, exact(a, b))


def test_a_graph_of_a_group_and_of_ragged_groups():
    a, b = [whole(8 * i + 8, 64) for i in range(400)], whole(64, 72)
    x, w, ends = whole(500, 64), whole(3, 64, 72), torch.tensor([0, 0, 0], device="cuda", dtype=torch.int32)
    graph, (group, ragged) = captured(lambda: (gm.grouped_matmul(a, [b] * 400), gm.ragged_matmul(x, w, ends)))
    for first, second in ((100, 101), (7, 480)):
        ends.copy_(torch.tensor([first, second, 500]))
        b.copy_(whole(64, 72))
        graph.replay()
        assert torch.equal(torch.cat(group), exact(torch.cat(a), b))
        assert torch.equal(
            ragged, torch.cat([exact(rows, m) for rows, m in zip(x.tensor_split([first, second]), w, strict=True)])
        )


@pytest.mark.parametrize("size", [256, 257, 2048])
def test_each_kernel_sees_what_the_one_before_wrote(size):
    start, shift = whole(size, size), torch.eye(size, device="cuda", dtype=torch.float16).roll(1, 1)
    x = start
    for _ in range(300):
        x = gm.matmul(x, shift)
    assert torch.equal(x, start.roll(300, 1))


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_b_c_and_ends_may_come_from_the_kernel_just_before(mainloop):
    """Ours are the kernels that let the next one start early. Each result reuses the memory of an older one."""
    config, size = gm.Config(mainloop=mainloop), 256
    start, identity = whole(size, size), torch.eye(size, device="cuda", dtype=torch.float16)
    shift, b, c = identity.roll(1, 0), start, start
    for _ in range(200):
        b = gm.matmul(shift, b, config=config)
    for _ in range(200):
        c = gm.matmul(identity, identity, c=c, config=config)
    assert torch.equal(b, start.roll(200, 0))
    assert torch.equal(c, start + 200 * identity)

    sizes = torch.randint(16, (100, 16, 16), device="cuda", dtype=torch.int8)
    summing = torch.ones(16, 16, device="cuda", dtype=torch.int8).tril().T
    w = torch.stack([identity * (1 + group) for group in range(16)])
    results = [gm.ragged_matmul(start, w, gm.matmul(each, summing)[0], config=config) for each in sizes]
    rows = torch.arange(size, device="cuda")
    for result, ends in zip(results, sizes[:, 0].long().cumsum(1), strict=True):
        groups = (rows[:, None] >= ends).sum(1, keepdim=True)
        assert torch.equal(result, start * ((1 + groups) % 17))


def test_it_runs_on_the_callers_stream_and_never_syncs():
    a, b, stream = torch.zeros(512, 512, device="cuda", dtype=torch.float16), whole(512, 512), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(2):  # The first round loads kernels, ours and PyTorch's, and loading may wait for the GPU.
            torch.cuda.synchronize()
            torch.cuda._sleep(500_000_000)
            a += 1
            result = gm.matmul(a, b)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, exact(a, b))


def test_stream_k_on_two_streams_at_once():
    a, b, config = whole(2, 72, 4096), whole(4096, 136), gm.Config(split_k="stream")
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], a.new_full((5000, 2, 72, 136), torch.nan)
    torch.cuda.synchronize()
    for outs in results:
        for stream, operand, out in zip(streams, a, outs, strict=True):
            with torch.cuda.stream(stream):
                gm.matmul(operand, b, out=out, config=config)
    torch.cuda.synchronize()
    assert (results == exact(a, b)).all()


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_stream_k_with_more_blocks_than_can_be_resident(mainloop, monkeypatch):
    gpu = driver.gpu(0)
    sms, config = gpu.target.sms, gm.Config(mainloop=mainloop, split_k="stream")
    monkeypatch.setattr(gpu, "target", replace(gpu.target, sms=40 * sms))
    a, b = whole(1000, 16392), whole(16392, 1000)
    plan, job = gm.plan(gm.matmul, a, b, config=config), job_of(gm.matmul, a, b)
    launch, _ = emit(job, select(job, config, gpu.target))
    assert launch.blocks > (1 if mainloop == "wgmma" else 16) * sms
    assert torch.equal(plan(a, b), exact(a, b))


@pytest.mark.parametrize("split_k", [None, 5, "stream"])
def test_200_runs_beside_a_busy_stream_give_equal_bits(split_k):
    a, b = torch.randn(16, 65536, device="cuda").half(), torch.randn(16, 65536, device="cuda").half().T
    large = whole(2048, 2048)
    keywords, busy, results = {"out_dtype": "f32", "config": gm.Config(split_k=split_k)}, torch.cuda.Stream(), []
    alone = gm.matmul(a, b, **keywords)
    torch.cuda.synchronize()
    for run in range(200):
        with torch.cuda.stream(busy):
            for _ in range(1 + run % 4):
                large @ large
        results.append(gm.matmul(a, b, **keywords))
    torch.cuda.synchronize()
    assert (torch.stack(results) == alone).all()


def test_threads_share_a_call():
    pairs = [
        (whole(256, 128), whole(128, 256), torch.empty(256, 256, device="cuda", dtype=torch.float16)) for _ in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: [gm.matmul(each[0], each[1], out=each[2]) for _ in range(200)], pairs))
    assert all(torch.equal(out, exact(a, b)) for a, b, out in pairs)


def test_cupy_uses_its_current_stream_and_pool():
    cupy = pytest.importorskip("cupy")
    delay = cupy.RawKernel(
        'extern "C" __global__ void delay() { for (long long t = clock64(); clock64() - t < 200000000;); }', "delay"
    )
    with cupy.cuda.Stream(non_blocking=True):
        a = cupy.zeros((256, 256), cupy.float16)
        for _ in range(2):
            delay((1,), (1,), ())
            a += 1
            before = cupy.get_default_memory_pool().used_bytes()
            result = gm.matmul(a, a.T)
            assert cupy.get_default_memory_pool().used_bytes() >= before
        assert isinstance(result, cupy.ndarray)
        assert result.data.mem.__class__.__name__ == "PooledMemory"
        assert (result.get() == 1024).all()
        group = gm.grouped_matmul([a, a[:8, :24]], [a, a[:24]])
        assert [int(each.get().min()) for each in group] == [1024, 96]


def test_a_cupy_graph_keeps_its_workspace():
    cupy = pytest.importorskip("cupy")
    stream, config = cupy.cuda.Stream(non_blocking=True), gm.Config(split_k=4)
    with stream:
        a, out = cupy.ones((64, 512), cupy.float16), cupy.zeros((64, 64), cupy.float16)
        size = gm.plan(gm.matmul, a, a.T, out=out, config=config).workspace_bytes
        stream.begin_capture()
        gm.matmul(a[:], a.T, out=out, config=config)
        graph = stream.end_capture()
        later = [cupy.zeros(size, cupy.uint8) for _ in range(4)]  # These would get the workspace, had it been freed.
        a += 1
        graph.launch(stream)
        assert (out.get() == 2048).all()
        assert not any(each.get().any() for each in later)


def test_a_cupy_graph_keeps_what_it_uses_until_it_is_gone():
    cupy = pytest.importorskip("cupy")
    stream, config, pool = cupy.cuda.Stream(non_blocking=True), gm.Config(split_k=4), cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        x, w1, w2 = (cupy.ones(shape, cupy.float16) for shape in ((64, 512), (512, 512), (512, 64)))
        w1 /= 512
        stream.begin_capture()
        result = gm.matmul(gm.matmul(x, w1, config=config), w2, config=config)
        gm.grouped_matmul([x, x], [w1, w2])
        gm.matmul(x, w1, out=x)
        graph = stream.end_capture()
        del x, w1
        gm.matmul(w2.T, w2)
        others = [cupy.zeros(1 << power, cupy.uint8) for power in range(12, 21) for _ in range(8)]
        graph.launch(stream)
        assert (result.get() == 512).all()
        assert not any(each.get().any() for each in others)
        del graph, others, result
        for _ in range(100):  # The driver ends a graph's life on a thread of its own.
            gm.matmul(w2.T, w2)
            if pool.used_bytes() == w2.nbytes:
                break
            time.sleep(0.01)
        assert pool.used_bytes() == w2.nbytes


def test_cupy_in_bfloat16(rng):
    cupy = pytest.importorskip("cupy")
    a = np.ascontiguousarray(integers(rng, (72, 72), "bf16"))
    assert_exact(gm.matmul(cupy.asarray(a), cupy.asarray(a)).get(), wide(a) @ wide(a))


def test_mixed_devices_are_refused():
    with pytest.raises(gm.DeviceError, match="different devices"):
        gm.matmul(whole(8, 8), whole(8, 8).cpu())


def test_host_arrays_reach_the_gpu_through_the_pool(rng):
    pool = gm.memory_pool(initial_bytes=2**30, max_bytes=2**30)
    a, b = integers(rng, (3, 100, 70), "bf16", "n", 3)[:, ::-1], integers(rng, (70, 50), "bf16")
    out = guarded((3, 100, 50), "f32", pad=2)
    assert (pool.live_bytes, pool.reserved_bytes) == (0, 2**30)
    with gm.device("cuda"):
        gm.matmul(a, b, out=out, c=b[0])
        group = gm.grouped_matmul(list(a), [b] * 3)
        on_cpu = gm.matmul(torch.ones(8, 4), torch.ones(4, 8))
        with pytest.raises(gm.DeviceError, match="max_bytes"):
            gm.matmul(np.empty((2**15, 8), np.float16), np.empty((8, 2**15), np.float16))
    assert (pool.live_bytes, pool.reserved_bytes) == (0, 2**30)
    gm.memory_pool(initial_bytes=0)
    assert_exact(out, wide(a) @ wide(b) + wide(b[0]))
    assert_guards_intact(out)
    assert_exact(np.stack(group), wide(a) @ wide(b))
    assert torch.equal(on_cpu, torch.full((8, 8), 4.0))


@pytest.mark.parametrize("size", [1, 2**20, 2**25, 2**25 + 1, 10**8])
def test_a_pool_keeps_its_initial_bytes_of_any_size(size):
    pool, a = gm.memory_pool(initial_bytes=size), np.ones((8, 8), np.float16)
    assert pool.reserved_bytes >= size
    with gm.device("cuda"):
        gm.matmul(a, a)
    assert pool.reserved_bytes >= size
    assert pool.live_bytes == 0
    gm.memory_pool(initial_bytes=0)


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_bf16x6_is_within_three_times_the_error_of_cublas(draw):
    a, b = draw(1024, 8192, device="cuda"), draw(8192, 1024, device="cuda")
    reference = a.double() @ b.double()
    ours, theirs = (
        float((result - reference).norm() / reference.norm()) for result in (gm.matmul(a, b, precision="bf16x6"), a @ b)
    )
    print(f"bf16x6 {ours:.2e}, cuBLAS f32 {theirs:.2e}")
    assert ours <= 3 * theirs
