"""PyTorch tensors, on the CPU and on a GPU."""

import numpy as np
import pytest

import gemmery as gm

torch = pytest.importorskip("torch")


def whole(device, *shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_results_are_tensors_on_the_same_device(device, dtype):
    a, b = whole(device, 3, 24, 40, dtype=dtype), whole(device, 16, 40, dtype=dtype).T
    result = gm.matmul(a, b, out_dtype=torch.float32)
    assert (result.device, result.dtype) == (a.device, torch.float32)
    assert torch.equal(result.double(), a.double() @ b.double())


def test_tensors_on_the_emulator():
    a = whole("cpu", 40, 40, dtype=torch.bfloat16)
    with gm.device("emulator"):
        assert torch.equal(gm.grouped_matmul([a, a[:8]], [a, a])[1], a[:8] @ a)


def test_lazy_negation_is_resolved(device):
    a = whole(device, 8, 8)
    assert torch.equal(gm.matmul(a._neg_view(), a), -a @ a)
    with pytest.raises(gm.ShapeError, match="negated"):
        gm.matmul(a, a, out=a.clone()._neg_view())


SQUARES = gm.blas.Descriptor(m=8, n=8, k=8, lda=8, ldb=8, ldc=8)
WRITERS = {
    "matmul": lambda a, out: gm.matmul(a, a, out=out),
    "over an operand": lambda a, out: gm.matmul(out, a, out=out),
    "a view": lambda a, out: gm.matmul(a[:4], a, out=out[4:]),
    "grouped": lambda a, out: gm.grouped_matmul([a, a], [a, a], out=[a.clone(), out]),
    "plan": lambda a, out: gm.plan(gm.matmul, a, a)(a, a, out=out),
    "blas": lambda a, out: gm.blas.gemm(SQUARES, a.view(-1), a.view(-1), out.view(-1)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_writing_out_bumps_its_version(device, name, autocast):
    a, saved, weight = whole(device, 8, 8), whole(device, 8, 8), whole(device, 8, 8).requires_grad_()
    for _ in range(2):  # The second call is a repeated one.
        loss = (saved * weight).sum()
        with torch.autocast(device, enabled=autocast):
            WRITERS[name](a, saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_out_is_checked_under_autocast_too(device):
    a, out = whole(device, 8, 8), torch.full((8, 8), torch.nan, device=device)
    for error, b, keywords in (
        (gm.DTypeError, a, {"out": out, "out_dtype": "f16"}),
        (gm.ShapeError, a, {"out": out.as_strided((8, 8), (1, 1))}),
        (gm.ShapeError, (a, a), {"out": (out, out)}),
        (gm.ShapeError, (a, a), {"out": (out, a[:4].clone())}),
    ):
        with torch.autocast(device), pytest.raises(error):
            gm.matmul(a, b, **keywords)
    assert out.isnan().all()


def test_tensors_without_memory():
    """On the CPU alone: on a GPU, a failure would spoil the context for every later test."""
    a = whole("cpu", 8, 8).requires_grad_()
    gm.matmul(a, a).sgn().sum().backward()  # The gradient of sgn is a tensor of zeros that has no storage.
    assert torch.equal(a.grad, torch.zeros_like(a))
    freed = whole("cpu", 8, 8)
    freed.untyped_storage().resize_(0)  # As FSDP does between a layer's uses.
    with pytest.raises(gm.DTypeError, match="no memory"):
        gm.matmul(a.detach(), freed)


def test_out_in_inference_mode(device):
    with torch.inference_mode():
        a = whole(device, 8, 8)
        assert torch.equal(gm.matmul(a, a, out=torch.empty_like(a)), a @ a)


def test_a_gradient_is_never_dropped(device):
    a = torch.nn.Parameter(whole(device, 8, 8))
    with pytest.raises(gm.ConfigError, match="gradient"):
        gm.matmul(a, a, out=torch.empty_like(a))
    with torch.no_grad():
        assert torch.equal(gm.matmul(a, a), a @ a)


def test_other_kinds_of_tensor_are_refused():
    class Special(torch.Tensor):
        pass

    a = torch.ones(8, 8)
    for other, error in (
        (a.as_subclass(Special), gm.DTypeError),
        (a.to_sparse(), gm.DTypeError),
        (a.to("meta"), gm.DeviceError),
        (np.ones((8, 8), np.float32), gm.DeviceError),
    ):
        with pytest.raises(error):
            gm.matmul(a, other)
    with pytest.raises(gm.ConfigError, match=r"gm\.ops"):
        gm.matmul(a, a, epilogue=torch.relu)
    with pytest.raises(gm.ConfigError, match="captures an array"):
        gm.matmul(a, a, epilogue=lambda acc: a * acc)


def test_the_descriptor_call_and_quantize(device):
    a, c = whole(device, 64), torch.zeros(70, device=device)
    gm.blas.gemm(gm.blas.Descriptor(m=8, n=8, k=8, lda=8, ldb=8, ldc=8, dtype=torch.float32), a, a, c, c_offset=6)
    assert torch.equal(c[6:].view(8, 8), a.view(8, 8) @ a.view(8, 8))
    quantized = gm.quantize(a.view(8, 8), torch.float8_e4m3fn, block=(1, None))
    assert torch.allclose(quantized.values.float() * quantized.scale, a.view(8, 8))


@pytest.mark.parametrize("odd", ["none", "negated", "empty", "transposed", "left by a transform"])
def test_one_odd_tensor_among_the_many_of_a_group(odd):
    members, leaked = list(torch.arange(640.0).reshape(40, 4, 4) % 7), []
    if odd == "left by a transform":
        torch.func.grad(lambda x: leaked.append(x * 1) or x.sum())(members[9])
    own = {"negated": torch._neg_view(members[9]), "empty": torch.empty(0, 4), "transposed": members[9].T}
    a = [*members[:9], leaked[0] if leaked else own.get(odd, members[9]), *members[10:]]
    for _ in range(2):
        for result, x, y in zip(gm.grouped_matmul(a, members), a, members, strict=True):
            assert torch.equal(result, x @ y)
