"""Complex and unequal types in PyTorch and JAX, against each one's own operations and convention for gradients."""

import numpy as np
import pytest
from harness import launches_of

import gemmery as gm


def layer(ops, z, w, x):
    return ops.exp(z / 4) * w + ops.conj(z) * x + z**2 / (w + 3) + abs(z) * 1j + ops.imag(z * w) - ops.real(z)


# Each has the arrays' kinds (complex, real or narrow), our function, and the same in a framework's own operations.
CASES = {
    "plain": ("cccc", lambda a, b, w, x: gm.matmul(a, b), lambda xp, a, b, w, x: a @ b),
    "factors": (
        "cccr",
        lambda a, b, w, x: gm.matmul(a, b, c=w, alpha=2 - 1j, beta=1j) + gm.matmul(a, b, c=x, beta=2j),
        lambda xp, a, b, w, x: (3 - 1j) * (a @ b) + 1j * w + 2j * x,
    ),
    "epilogue": (
        "cccr",
        lambda a, b, w, x: gm.matmul(a, b, epilogue=lambda *values: layer(gm.ops, *values), args=(w, x)),
        lambda xp, a, b, w, x: layer(xp, a @ b, w, x),
    ),
    "real result": (
        "crcc",
        lambda a, b, w, x: gm.matmul(a, b, epilogue=lambda z, w: gm.ops.relu(abs(z + w) - 1), args=(w,)),
        lambda xp, a, b, w, x: xp.clip(abs(a @ b + w) - 1, 0, None),
    ),
    "real operands": (
        "rrcc",
        lambda a, b, w, x: (
            gm.matmul(a, b, epilogue=lambda s, w: gm.ops.exp(1j * s) * w, args=(w,)) + gm.matmul(a, b, alpha=1j)
        ),
        lambda xp, a, b, w, x: xp.exp(1j * (a @ b)) * w + 1j * (a @ b),
    ),
    "mapped": (
        "cccc",
        lambda a, b, w, x: gm.matmul(gm.Mapped(a, gm.ops.conj), gm.Mapped(b, abs)),
        lambda xp, a, b, w, x: xp.conj(a) @ (abs(b) + 0j),
    ),
    "reduced": (
        "cccc",
        lambda a, b, w, x: gm.matmul(a, b, epilogue=lambda z, w: gm.reduce.sum(z * z * w, axis=-2), args=(w,)),
        lambda xp, a, b, w, x: ((a @ b) ** 2 * w).sum(0),
    ),
    "partitioned": (
        "rccc",
        lambda a, b, w, x: gm.partitioned_matmul(a, b, 2),
        lambda xp, a, b, w, x: xp.stack([a[:, :2] @ b[:2], a[:, 2:] @ b[2:]]),
    ),
    "grouped": ("cccc", lambda a, b, w, x: gm.grouped_matmul([a, a], [b, b])[1], lambda xp, a, b, w, x: a @ b),
    "unequal": (
        "nrrr",
        lambda a, b, w, x: gm.matmul(a, b, epilogue=gm.ops.tanh, precision="emulated"),
        lambda xp, a, b, w, x: xp.tanh(a @ b),
    ),
}


def arrays_of(kinds, rng):
    def array(shape, kind):
        values = rng.standard_normal(shape)
        return {"c": values + 1j * rng.standard_normal(shape), "r": values, "n": values.astype(np.float32)}[kind]

    return [array(shape, kind) for shape, kind in zip(((3, 4), (4, 5), (5,), (3, 1)), kinds, strict=True)]


def assert_close(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own.dtype == other.dtype
        np.testing.assert_allclose(own, other, rtol=1e-6 if own.dtype == np.float32 else 1e-10, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_pytorch_gradients(device, rng, name):
    import torch

    kinds, ours, plain = CASES[name]
    inputs = [torch.tensor(each, device=device, requires_grad=True) for each in arrays_of(kinds, rng)]

    def theirs(a, b, w, x):
        dtype = torch.promote_types(a.dtype, b.dtype)
        return plain(torch, a.to(dtype), b.to(dtype), w, x)

    def passes(function):
        result = function(*inputs)
        found = torch.autograd.grad(result, inputs, weights, materialize_grads=True)
        return [each.detach().cpu().resolve_conj().numpy() for each in (result, *found)]

    weights = torch.randn_like(theirs(*inputs))
    for _ in range(3):  # The last takes the shortcuts.
        assert_close(passes(ours), passes(theirs))
    if name in ("epilogue", "mapped") and device == "cpu":
        assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["factors", "epilogue"])
def test_jax_gradients(rng, name):
    jax = pytest.importorskip("jax")
    kinds, ours, plain = CASES[name]
    with jax.enable_x64():
        inputs = list(map(jax.numpy.asarray, arrays_of(kinds, rng)))

        def passes(function):
            result, pull_back = jax.vjp(function, *inputs)
            return result, *pull_back(jax.numpy.cos(result)), jax.jvp(function, inputs, inputs)[1]

        expected = jax.jit(lambda: passes(lambda *arrays: plain(jax.numpy, *arrays)))()
        assert_close(map(np.asarray, jax.jit(lambda: passes(ours))()), map(np.asarray, expected))


def test_conjugated_tensors_are_read_in_place(device):
    import torch

    a, b, c = torch.randn(3, 6, 6, dtype=torch.complex128, device=device)
    for _ in range(3):
        for x, y, z in ((a, b, c), (a.conj(), b, c.conj()), (a, b.mH, c), (a.conj(), b.conj(), c), (a, a.mH, c)):
            torch.testing.assert_close(gm.matmul(x, y, c=z), x @ y + z)
            torch.testing.assert_close(gm.matmul(gm.Mapped(x, gm.ops.conj), y), x.conj() @ y)
        gram = gm.matmul(a, a.mH)
        assert torch.equal(gram, gram.mH)
        torch.testing.assert_close(gram, a @ a.mH)
        torch.testing.assert_close(gm.matmul(a, b.mH), a @ b.mH)
        torch.testing.assert_close(gm.grouped_matmul([a, a.conj()], [b, b]), [a @ b, a.conj() @ b])
    names = [each.source.name for each in launches_of(gm.matmul, a.conj(), a.mT)]
    assert len(names) == 2 and "triangular" in names[1]
    with pytest.raises(gm.ShapeError, match="lazily conjugated"):
        gm.matmul(a, b, out=c.conj())


def test_compiled_and_planned(device):
    import torch

    a, b, w = (torch.randn(4, 4, dtype=torch.complex64, device=device, requires_grad=True) for _ in range(3))

    def function(a, b, w):
        return gm.matmul(a, b.mH, alpha=1j, epilogue=lambda z, w: abs(z.conj() * 2j + w.real) + z.imag, args=(w,))

    found, expected = torch.compile(function, fullgraph=True, backend="aot_eager")(a, b, w), function(a, b, w)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (a, b, w)) for each in (found, expected)))
    a, b = a.detach(), b.detach()
    plan = gm.plan(gm.matmul, a, b, alpha=1j)
    torch.testing.assert_close((plan(a, b), plan(a, b, alpha=2.0)), (1j * a @ b, 2 * a @ b))
