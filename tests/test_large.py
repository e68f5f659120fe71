"""Arrays with more than 2^31 elements, and strides past 32 bits, on a GPU."""

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
from test_gpu import exact, whole  # noqa: E402

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = 65600, 32768
EDGES = slice(0, 300), slice(-300, None)
"""The last 64 rows lie past 2^31 elements."""


@pytest.fixture(autouse=True)
def one_at_a_time(tmp_path_factory):
    """Each takes up to 11 GB, and pytest's workers share the GPU."""
    fcntl = pytest.importorskip("fcntl")
    with (tmp_path_factory.getbasetemp().parent / "large.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def unwritten(*shape, dtype=torch.float16):
    return torch.full(shape, torch.nan, device="cuda", dtype=dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(ROWS, COLUMNS, 16), (16, 16777217, 16), (4095, 4095, 4095)])
@pytest.mark.parametrize("mainloop", [None, "mma"])
def test_a_large_result(mainloop, m, n, k):
    a, b, out = whole(m, k), whole(k, n), unwritten(m, n)
    gm.matmul(a, b, out=out, config=gm.Config(mainloop=mainloop))
    assert not out.max().isnan()
    for edge in EDGES:
        if m < n:
            assert torch.equal(out[:, edge], exact(a, b[:, edge]))
        else:
            assert torch.equal(out[edge], exact(a[edge], b))


def test_a_large_c_and_a_large_batch():
    a, b, c = whole(ROWS, 16), whole(16, COLUMNS), whole(ROWS, COLUMNS)
    before = [c[edge].clone() for edge in EDGES]
    gm.matmul(a, b, c=c, out=c)
    batch = c.view(-1, 32, COLUMNS)
    gm.matmul(a.view(-1, 32, 16), b.repeat(len(batch), 1, 1), c=batch, out=batch)
    for edge, old in zip(EDGES, before, strict=True):
        assert torch.equal(c[edge], old + 2 * exact(a[edge], b))


@pytest.mark.parametrize("k", [COLUMNS, COLUMNS - 1], ids=["in place", "packed"])
def test_a_large_operand(k):
    a, b = whole(ROWS, k, limit=1), whole(k, 16, limit=1)
    result = gm.matmul(a, b)
    for edge in EDGES:
        assert torch.equal(result[edge], exact(a[edge], b))


def test_large_ragged_operands():
    x, w, dy = whole(ROWS, COLUMNS, limit=1), whole(2, COLUMNS, 16, limit=1), whole(ROWS, 16, limit=1)
    ends, last = torch.tensor([ROWS - 300, ROWS], device="cuda"), EDGES[1]
    assert torch.equal(gm.ragged_matmul(x, w, ends)[last], exact(x[last], w[1]))
    assert torch.equal(gm.ragged_matmul(x.T, dy, ends)[1], exact(x[last].T, dy[last]))
    assert torch.equal(gm.grouped_matmul([x], [w[1]])[0][last], exact(x[last], w[1]))


def test_a_large_quantization():
    x = whole(ROWS, COLUMNS)
    result = gm.quantize(x, block=(1, None))
    for edge in EDGES:
        assert torch.equal(result.values[edge].half(), 224 * x[edge])
    assert (result.scale == result.scale[0]).all()


def test_a_large_operand_in_every_family():
    x, b, last = whole(ROWS, COLUMNS, limit=1), whole(COLUMNS, 16, limit=1), EDGES[1]
    expected = exact(x[last], b)
    for config in (gm.Config(mainloop="streaming"), gm.Config(mainloop="wgmma", split_k=2, combiner="cluster")):
        assert torch.equal(gm.matmul(x, b, config=config)[last], expected)
    assert torch.equal(gm.matmul(gm.Gathered(x, torch.arange(ROWS, device="cuda")[last]), b), expected)
    weight = gm.quantize(4 * b.T, "mxfp4")
    assert torch.equal(gm.matmul(x, weight.T)[last], 4 * expected)
    as_complex, column = x.view(torch.complex64), whole(COLUMNS // 4, 2, dtype=torch.complex64)
    as_complex[last] = whole(300, COLUMNS // 4, dtype=torch.complex64) * (1 + 2j)
    assert torch.equal(gm.matmul(as_complex, column)[last], as_complex[last] @ column)


def test_a_large_result_in_every_family():
    side, last = 46400, EDGES[1]
    a, out = whole(side, 16), unwritten(side, side)
    expected = exact(a[last], a.T)
    for keywords in ({"symmetric": True}, {"config": gm.Config(mainloop="streaming")}):
        assert torch.equal(gm.matmul(a, a.clone().T, out=out.fill_(torch.nan), **keywords)[last], expected)
    del out
    assert torch.equal(gm.matmul(a, a.clone().T, epilogue=gm.reduce.argmax)[last], expected.argmax(dim=1))
    fused = gm.matmul(a, a.clone().T, epilogue=lambda s: gm.quantize(s, block=(1, 128)))
    assert torch.equal(fused.values[last].float(), gm.quantize(expected.float(), block=(1, 128)).values.float())
    del fused
    x = whole(side, 1024, dtype=torch.float32)
    assert torch.equal(gm.matmul(x, x.clone().T, precision="emulated")[last], exact(x[last], x.T))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("stride", [2**30, 2**30 + 1])
def test_strides_past_32_bits(dtype, stride):
    memory, b = unwritten(2**31 + 256, dtype=dtype), whole(64, 64, dtype=dtype)
    a, out = (memory.as_strided((3, 64), (stride, 1), start) for start in (0, 128))
    a.copy_(whole(3, 64))
    assert torch.equal(gm.matmul(a, b), exact(a, b))
    assert torch.equal(gm.matmul(a.clone(), b, out=out), exact(a, b))
