"""JAX's transforms on two CPU devices, against jnp."""

import re
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import random_graph
from test_jax import PAIRS, assert_close

import gemmery as gm

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

THEIRS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("tanh", "abs", "sqrt", "log", "exp", "minimum", "maximum", "where")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "relu", "silu")},
    erf=jax.lax.erf,
    clamp=jnp.clip,
    gelu=partial(jax.nn.gelu, approximate=False),
    gelu_tanh=jax.nn.gelu,
)


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))


@pytest.fixture
def halves(rng, mesh):
    return lambda *shape: jnp.asarray(rng.integers(-2, 3, shape) / 2, jnp.float32)


def value_and_grads(function, *inputs):
    loss = lambda *x: (function(*x).astype(jnp.float32) ** 2).sum()  # noqa: E731
    return jax.jit(jax.value_and_grad(loss, range(len(inputs))))(*inputs)


def test_a_shared_weight_sums_its_gradient_over_the_devices(mesh):
    x, w = jnp.arange(4.0)[:, None], jnp.ones((1, 1))
    product = jax.shard_map(gm.matmul, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    assert jax.grad(lambda w: product(x, w).sum())(w).item() == 6
    inside = lambda x, w: jax.grad(lambda w: jax.lax.psum(gm.matmul(x, w).sum(), "d"))(w)  # noqa: E731
    assert jax.shard_map(inside, mesh=mesh, in_specs=(P("d"), P()), out_specs=P())(x, w).item() == 6


@pytest.mark.parametrize("function", [gm.matmul, lambda x, w: gm.quantize(x).scale], ids=["matmul", "quantize"])
def test_a_result_that_varies_is_not_taken_for_a_shared_one(mesh, function):
    with pytest.raises(ValueError, match=r"replicat|varying"):
        jax.shard_map(function, mesh=mesh, in_specs=(P("d"), P()), out_specs=P())(jnp.ones((4, 2)), jnp.ones((2, 2)))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_shard_map_with_each_input_split(mesh, halves, name, check_vma):
    *functions, shapes = *PAIRS[name][:2], PAIRS[name][2:]
    for split in range(len(shapes)):
        inputs = [halves(2, *shape) if i == split else halves(*shape) for i, shape in enumerate(shapes)]
        specs = tuple(P("d") if i == split else P() for i in range(len(shapes)))

        def sharded(function, split=split, specs=specs):
            local = lambda *x: function(*(each[0] if i == split else each for i, each in enumerate(x)))[None]  # noqa: E731
            return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("d"), check_vma=check_vma)

        assert_close(*(value_and_grads(sharded(function), *inputs) for function in functions))


def test_k_split_over_the_devices(mesh, halves):
    def summed(product):
        local = lambda a, b: jax.lax.psum(product(a, b), "d")  # noqa: E731
        return jax.shard_map(local, mesh=mesh, in_specs=(P(None, "d"), P("d")), out_specs=P())

    a, b = halves(3, 8), halves(8, 5)
    assert_close(value_and_grads(summed(gm.matmul), a, b), value_and_grads(summed(jnp.matmul), a, b))


TRANSFORMS = {
    "pmap": lambda f, mesh: lambda x, w: jax.pmap(f, in_axes=(0, None), devices=list(mesh.devices))(x, w),
    "scan": lambda f, mesh: lambda x, w: jax.lax.scan(lambda h, each: (f(h + each, w), None), x[0], x)[0],
    "checkpoint": lambda f, mesh: jax.checkpoint(f),
    "cond": lambda f, mesh: lambda x, w: jax.lax.cond(x.sum() > -99, f, lambda x, w: x, x, w),
    "vmap in shard_map": lambda f, mesh: jax.shard_map(
        jax.vmap(f, (0, None)), mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d")
    ),
    "sharded jit": lambda f, mesh: (
        lambda x, w: f(jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P("d"))), w)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(mesh, halves, name):
    x, w = halves(2, 3, 4), halves(4, 4)
    functions = partial(gm.matmul, epilogue=gm.ops.tanh), lambda x, w: jnp.tanh(x @ w)
    loss = lambda f: lambda x, w: (TRANSFORMS[name](f, mesh)(x, w) ** 2).sum()  # noqa: E731
    wrap = jax.jit if name != "pmap" else lambda f: f
    assert_close(*(wrap(jax.value_and_grad(loss(f), (0, 1)))(x, w) for f in functions))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("bfloat16", 1.2e-2)])
@pytest.mark.parametrize("seed", range(20, 26))
def test_random_epilogues(halves, seed, dtype, tolerance):
    graph, inputs = random_graph(seed, 3), [halves(24, 16), halves(16, 40), halves(40), halves(24, 40)]

    def ours(a, b, *args):
        return gm.matmul(a, b, epilogue=lambda *values: graph(gm.ops, 1, *values), args=args)[seed % 2]

    found = value_and_grads(ours, *(each.astype(dtype) for each in inputs))
    expected = value_and_grads(lambda a, b, *args: graph(THEIRS, 1, a @ b, *args)[seed % 2], *inputs)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float32(x) - y) <= tolerance * np.linalg.norm(y)


def test_unused_results_and_unrounded_sums(mesh):
    first = lambda a: gm.matmul(a, jnp.ones((1, 1)), epilogue=lambda s: (s, gm.ops.sqrt(s)))[0].sum()  # noqa: E731
    assert jax.grad(first)(jnp.zeros((1, 1))).item() == 1
    a = jnp.full((1, 128), 24, jnp.float16)
    root = jax.grad(lambda x: gm.matmul(x, a.T, epilogue=gm.ops.sqrt).sum())(a)
    np.testing.assert_allclose(np.float32(root), 0.0442, rtol=1e-3)


def squares(function):
    return lambda *x: (function(*x) ** 2).sum()


def penalty(function, inputs):
    gradient = jax.grad(squares(function), range(len(inputs)))
    return jax.grad(lambda *x: sum((each**2).sum() for each in gradient(*x)), range(len(inputs)))(*inputs)


def linearised(function, inputs):
    tangent = jax.linearize(function, *inputs)[1]
    return tangent(*inputs), jax.linear_transpose(tangent, *inputs)(function(*inputs))


DERIVATIVES = {
    "jvp": lambda f, x: jax.jvp(f, x, [jnp.cos(each) for each in x]),
    "penalty": penalty,
    "linearize": linearised,
    "hessian": lambda f, x: jax.hessian(squares(f), 1)(*x),
    "jacfwd twice": lambda f, x: jax.jacfwd(jax.jacfwd(squares(f)), 1)(*x),
    "grad of jvp": lambda f, x: jax.grad(lambda x: jax.jvp(squares(f), x, x)[1])(x),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", PAIRS)
def test_forward_mode_and_higher_orders(halves, name, derivative):
    inputs = [halves(*shape) for shape in PAIRS[name][2:]]
    assert_close(*(jax.jit(partial(DERIVATIVES[derivative], function))(inputs) for function in PAIRS[name][:2]))


@pytest.mark.parametrize("derivative", ["jvp", "hessian"])
def test_derivatives_without_jit(halves, derivative):
    inputs = [halves(*shape) for shape in PAIRS["vector"][2:]]
    with jax.disable_jit():
        assert_close(*(DERIVATIVES[derivative](function, inputs) for function in PAIRS["vector"][:2]))


def test_a_linear_product_is_transposed(halves):
    w, x, y = halves(4, 3), halves(5, 4), halves(5, 3)
    assert_close(jax.linear_transpose(lambda x: gm.matmul(x, w, alpha=2), x)(y), (2 * y @ w.T,))


def test_traced_factors_and_numpy_constants(halves):
    inputs, constant = (halves(3, 4), halves(5), jnp.float32(0), jnp.float32(-2)), np.arange(20.0).reshape(4, 5) / 8

    def ours(a, c, alpha, beta):
        return gm.matmul(constant, gm.matmul(a, constant, c=c, alpha=alpha, beta=beta, epilogue=gm.ops.tanh).T)

    def theirs(a, c, alpha, beta):
        return constant @ jnp.tanh(alpha * (a @ constant) + beta * c).T

    assert_close(value_and_grads(ours, *inputs), value_and_grads(theirs, *inputs))


def compiled_text(function, *inputs):
    return jax.jit(function).lower(*inputs).compile().as_text()


def test_a_transposed_operand_is_not_copied(halves):
    x, w = halves(6, 8), halves(5, 8)
    for function in (lambda x, w: gm.matmul(x, w.T), jax.grad(squares(lambda x, w: gm.matmul(x, w.T)))):
        assert not re.search(r" (transpose|copy)\(", compiled_text(function, x, w))
    assert_close(jax.jit(lambda x, w: gm.matmul(w.T.T, x.T, c=x[:, :5].T))(x, w), w @ x.T + x[:, :5].T)


def collectives(function, *inputs):
    return Counter(re.findall(r" (all-\w+|reduce-scatter|collective-\w+)\(", compiled_text(function, *inputs)))


LAYERS = {
    "plain": (lambda x, w, b: gm.matmul(x, w.T) + b, lambda x, w, b: x @ w.T + b),
    "fused": (lambda x, w, b: gm.matmul(x, w.T, c=b, epilogue=gm.ops.tanh), lambda x, w, b: jnp.tanh(x @ w.T + b)),
}
SPLITS = {
    "batch": (P("d"), P(), P()),
    "rows": (P(None, "d"), P(), P()),
    "columns": (P(), P("d"), P("d")),
    "K": (P(None, None, "d"), P(None, "d"), P()),
}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("layer", LAYERS)
def test_sharded_arrays_stay_sharded(mesh, halves, layer, split, kind):
    (ours, theirs), whole = LAYERS[layer], (halves(2, 4, 6), halves(8, 6), halves(8))
    own = jax.sharding.Mesh(mesh.devices, ("d",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    inputs, automatic = (
        [jax.device_put(each, jax.NamedSharding(on, spec)) for each, spec in zip(whole, SPLITS[split], strict=True)]
        for on in (own, mesh)
    )
    step, their_step = (jax.value_and_grad(squares(function), (0, 1, 2)) for function in (ours, theirs))
    expected = theirs(*automatic), their_step(*automatic)
    limits = collectives(theirs, *automatic), collectives(their_step, *automatic)
    with jax.set_mesh(own):
        found = ours(*inputs), jax.jit(step)(*inputs)
        assert collectives(ours, *inputs) <= limits[0] and collectives(step, *inputs) <= limits[1]
    assert_close(found, expected)
    assert found[0].addressable_shards[0].data.shape == expected[0].addressable_shards[0].data.shape


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", PAIRS)
def test_every_product_takes_sharded_arrays(mesh, halves, name, kind):
    own = jax.sharding.Mesh(mesh.devices, ("d",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    (ours, theirs), whole = PAIRS[name][:2], [halves(*shape) for shape in PAIRS[name][2:]]
    specs = [P(*(None,) * each.shape.index(4), "d") if 4 in each.shape else P() for each in whole]
    inputs = [jax.device_put(each, jax.NamedSharding(own, spec)) for each, spec in zip(whole, specs, strict=True)]
    assert_close(value_and_grads(ours, *inputs), value_and_grads(theirs, *whole))


def test_an_axis_that_does_not_divide_among_the_devices(mesh, halves):
    def program(product, a, b):
        a, b = (
            jax.lax.with_sharding_constraint(each, jax.NamedSharding(mesh, spec))
            for each, spec in ((a, P(None, "d")), (b, P("d")))
        )
        return product(jnp.exp(a), jnp.exp(b))  # Padding is then not zero.

    inputs = halves(3, 7), halves(7, 5)
    assert_close(*(value_and_grads(partial(program, product), *inputs) for product in (gm.matmul, jnp.matmul)))


def test_a_symmetric_result_whose_k_is_split(mesh, halves):
    a, b = halves(4, 6), halves(6, 4)
    inputs = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in ((a, P(None, "d")), (b, P("d")))]
    assert_close(gm.matmul(*inputs, c=(a @ b).T, symmetric=True), a @ b + (a @ b).T)
