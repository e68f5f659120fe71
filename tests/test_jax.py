"""JAX arrays."""

import operator

import numpy as np
import pytest
from harness import assert_exact, wide

import gemmery as gm

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def whole(request, rng):
    """Makes arrays of small integers on each platform."""
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    device = jax.devices(request.param)[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        yield lambda *shape, dtype=jnp.float32: jax.device_put(rng.integers(-2, 3, shape).astype(dtype), device)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_products(whole, wrap, dtype):
    a, b, c = whole(2, 33, 45, dtype=dtype), whole(45, 24, dtype=dtype), whole(24)
    result = wrap(lambda a, b, c: gm.matmul(a, b, c=c, alpha=2, epilogue=gm.ops.relu, out_dtype=jnp.float32))(a, b, c)
    assert isinstance(result, jax.Array)
    assert result.devices() == a.devices()
    assert_exact(result, np.maximum(2 * wide(a) @ wide(b) + wide(c), 0))
    group = wrap(lambda a, b: gm.grouped_matmul([a[0], a[1, :5], a[1, :0]], [b] * 3))(a, b)
    assert_exact(np.concatenate(group), wide(a).reshape(66, 45)[:38] @ wide(b))


def test_it_is_ordered_among_xlas_own_kernels(whole):
    shift, start = jnp.roll(jnp.eye(512, dtype=jnp.float16), 1, 1), whole(512, 512, dtype=jnp.float16)
    result = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: gm.matmul(x + 1, shift), x))(start)
    assert_exact(result, np.roll(wide(start), 20, 1) + 20)


def ragged(x, w, ends):
    groups = jnp.searchsorted(ends, jnp.arange(len(x)), side="right")
    return jnp.einsum("tk,tkn->tn", x, jnp.concatenate([w, 0 * w[:1]])[groups])


ENDS = np.array([3, 3, 8], np.int32)

# Ours, JAX's own, and the shapes.
PAIRS = {
    "bias": (
        lambda a, b, c: gm.matmul(a, b, epilogue=lambda s, c: gm.ops.tanh(s / 8 + c), args=(c,)),
        lambda a, b, c: jnp.tanh(a @ b / 8 + c),
        (2, 5, 4),
        (4, 3),
        (3,),
    ),
    "tuple": (
        lambda a, g, u: gm.matmul(gm.Mapped(a, gm.ops.tanh), (g, u), epilogue=lambda g, u: g * u),
        lambda a, g, u: (jnp.tanh(a) @ g) * (jnp.tanh(a) @ u),
        (5, 4),
        (4, 3),
        (4, 3),
    ),
    "vector": (lambda a, b, c: gm.matmul(a, b, c=c), lambda a, b, c: a @ b + c, (4,), (4, 3), (3,)),
    "ragged": (lambda x, w: gm.ragged_matmul(x, w, ENDS), lambda x, w: ragged(x, w, ENDS), (10, 4), (3, 4, 5)),
    "partitioned": (
        lambda a, b: gm.partitioned_matmul(gm.Mapped(a, gm.ops.tanh), b, 2)[1],
        lambda a, b: jnp.tanh(a[:, 3:]) @ b[3:],
        (4, 7),
        (7, 5),
    ),
    "grouped": (lambda a, b: gm.grouped_matmul([a, a[:2]], [b, b])[1], lambda a, b: a[:2] @ b, (5, 4), (4, 3)),
}


def assert_close(ours, theirs):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-5), ours, theirs)


@pytest.mark.parametrize("name", PAIRS)
def test_grad_and_vmap(whole, name):
    *functions, shapes = *PAIRS[name][:2], PAIRS[name][2:]
    inputs = [whole(*shape) for shape in shapes]
    gradients = [jax.grad(lambda *x, f=f: (f(*x) ** 2).sum(), range(len(inputs))) for f in functions]
    assert_close(gradients[0](*inputs), gradients[1](*inputs))
    for axis in range(len(inputs)):
        batched = [whole(3, *x.shape) if i == axis else x for i, x in enumerate(inputs)]
        axes = [0 if i == axis else None for i in range(len(inputs))]
        for pair in (functions, gradients):
            assert_close(*(jax.jit(jax.vmap(function, axes))(*batched) for function in pair))


def test_changed_numbers_and_derivatives_are_followed(whole):
    a, gain = jnp.abs(whole(4, 4)) + 1, 1
    op = gm.ops.define("pass", cuda="x", numpy=lambda x: x, derivative=lambda x: gain)
    for gain in (1, 0.0, -0.0):
        assert_exact(jax.grad(lambda a: gm.matmul(a, jnp.eye(4), epilogue=op).sum())(a), np.full((4, 4), gain))
        assert (jnp.signbit(gm.matmul(a, a, epilogue=operator.mul, args=(gain,))) == np.signbit(gain)).all()


def test_vmap_makes_one_batched_product(whole):
    assert "scan" not in str(jax.make_jaxpr(jax.vmap(gm.matmul))(whole(3, 4, 5), whole(3, 5, 6)))


def test_quantize_and_the_emulator(whole):
    x = whole(20, 256)
    with gm.device("emulator"):
        result = gm.matmul(
            gm.quantize(x, block=(1, 128)),
            gm.quantize(x, block=(128, 128)).T,
            out_dtype="f32",
            config=gm.Config(split_k=2),
        )
    np.testing.assert_allclose(result, wide(x) @ wide(x).T, rtol=1e-3, atol=0.1)


def test_refusals(whole):
    a = whole(4, 4)
    for call, error in (
        (lambda: jax.jit(gm.matmul)(a, a[:3]), gm.ShapeError),
        (lambda: gm.matmul(a, a, out=a), gm.ConfigError),
        (lambda: gm.plan(gm.matmul, a, a), gm.ConfigError),
        (lambda: gm.matmul(a, a, out_dtype="f64"), gm.DTypeError),
        (lambda: jax.grad(lambda a: gm.matmul(a, gm.Scaled(a, 2.0)).sum())(a), gm.ConfigError),
    ):
        with pytest.raises(error):
            call()


def test_wrong_ends_on_the_host():
    x, w, ends = jax.device_put(
        (np.ones((8, 4), np.float32), np.ones((2, 4, 4), np.float32), np.array([5, 3], np.int32)), jax.devices("cpu")[0]
    )
    with pytest.raises(gm.ShapeError, match="cumulative"):
        gm.ragged_matmul(x, w, ends)
