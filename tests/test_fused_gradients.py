"""Gradients through gm.reduce and gm.Gathered, against the frameworks' own operations, and in their compilers."""

import numpy as np
import pytest

import gemmery as gm

torch = pytest.importorskip("torch")

OWN = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    pairs = [(a, b, torch.randn_like(b)) for a, b in zip(found, expected, strict=True) if b.is_floating_point()]
    ours, theirs, upstream = zip(*pairs, strict=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, upstream, retain_graph=True) for each in (ours, theirs))
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("axis", [-1, -2, (-2, -1)])
def test_reductions_beside_the_matrix_and_an_index(device, axis, compiled):
    a, b, bias = inputs = leaves(device, (2, 7, 5), (5, 9), (9,))

    def epilogue(s, bias):
        y = gm.ops.clamp(s + bias, -1, 1)  # Many ties.
        return (
            y,
            gm.reduce.argmax(s),
            *[each(y, axis) for each in (gm.reduce.sum, gm.reduce.max, gm.reduce.min, gm.reduce.logsumexp)],
        )

    def ours(a, b, bias):
        return gm.matmul(a, b, epilogue=epilogue, args=(bias,))

    run, y = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours, (a @ b + bias).clamp(-1, 1)
    for _ in range(3):
        assert_same(run(*inputs), (y, (a @ b).argmax(-1), *(each(y, axis) for each in OWN.values())), inputs)


def test_a_compiled_reduction_takes_abs_and_refuses_a_real_tensor():
    x = torch.randn(3, 4)
    torch.compiler.reset()
    largest = torch.compile(lambda x: gm.matmul(x, x.T, epilogue=lambda s: gm.reduce.max(abs(s))), backend="eager")
    torch.testing.assert_close(largest(x), (x @ x.T).abs().amax(dim=-1))
    with pytest.raises(gm.ConfigError, match="its own library"):
        torch.compile(lambda x: gm.reduce.sum(x), backend="eager")(x)


def routed(x, w, index, ends):
    def epilogue(s):
        return gm.reduce.logsumexp(s, -1), gm.reduce.max(s, -2), gm.reduce.sum(s * s, (-2, -1)), gm.reduce.argmin(s)

    return gm.ragged_matmul(gm.Gathered(x, index), w, ends, epilogue=epilogue)


@pytest.mark.parametrize("where", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradcheck_of_a_gathered_ragged_reduction(where):
    torch.manual_seed(0)
    device = "cuda" if where == "cuda" else "cpu"
    x, w = leaves(device, (4, 3), (2, 3, 2))
    index, ends = torch.tensor([3, 0, -1, 3, 1, 4, 2], device=device), torch.tensor([2, 5], device=device)

    def function(x, w):
        return routed(x, w, index, ends)[:3]

    with gm.device("emulator" if where == "emulator" else "cpu"):
        assert torch.autograd.gradcheck(function, (x, w), check_forward_ad=where != "emulator", fast_mode=True)
        assert where == "emulator" or torch.autograd.gradgradcheck(function, (x, w), fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_gathers_along_every_axis(device, compiled):
    x, w = inputs = leaves(device, (6, 5), (4, 5))
    i, j = torch.tensor([5, 5, -1, 0, 6, 5, 2], device=device), torch.tensor([1, 1, 3, 9, 0, 0, 2], device=device)

    def ours(x, w):
        a, b = gm.Gathered(x, i), gm.Gathered(w, j)
        return gm.matmul(a, b.T), gm.matmul(a.T, b), *gm.grouped_matmul([a, b], [w.T, x.T], epilogue=gm.reduce.sum)

    a, b = (((k[:, None] == torch.arange(len(y), device=device)).double() @ y) for y, k in ((x, i), (w, j)))
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    for _ in range(3):
        assert_same(run(x, w), (a @ b.T, a.T @ b, (a @ w.T).sum(1), (b @ x.T).sum(1)), inputs)


def test_vmap_and_jvp(device):
    a, b, tangent = leaves(device, (3, 4, 5), (5, 6), (3, 4, 5))

    def ours(a):
        return gm.matmul(a, b, epilogue=lambda s: (gm.reduce.argmax(s, -2), gm.reduce.logsumexp(s, -2)))

    torch.testing.assert_close(torch.vmap(ours)(a), ((a @ b).argmax(-2), (a @ b).logsumexp(-2)))
    functions = lambda a: ours(a)[1], lambda a: (a @ b).logsumexp(-2)
    torch.testing.assert_close(*(torch.func.jvp(each, (a,), (tangent,)) for each in functions))


def test_jax_under_jit_grad_and_jvp():
    jax = pytest.importorskip("jax")
    x, w = (jax.random.normal(jax.random.key(0), shape) for shape in ((6, 5), (5, 7)))
    index = jax.numpy.array([5, 5, 0, 6, 2, -1])

    def ours(x, w):
        def epilogue(s):
            return gm.reduce.argmax(s), gm.reduce.logsumexp(s), gm.reduce.max(s, -2)

        place, *values = gm.matmul(gm.Gathered(x, index), w, epilogue=epilogue)
        return (place * values[0]).sum() + values[1].sum()

    def theirs(x, w):
        s = jax.numpy.matmul(jax.nn.one_hot(index, 6), jax.numpy.matmul(x, w, precision="highest"), precision="highest")
        return (s.argmax(-1) * jax.nn.logsumexp(s, -1)).sum() + s.max(-2).sum()

    for transform in (lambda f: jax.jit(jax.value_and_grad(f, (0, 1))), lambda f: lambda *p: jax.jvp(f, p, p)):
        for found, expected in zip(*(jax.tree.leaves(transform(f)(x, w)) for f in (ours, theirs)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_plans_and_precompiling():
    x, w, index = np.ones((9, 16), np.float16), np.ones((16, 24), np.float16), np.arange(40)
    with gm.device("emulator"):
        assert gm.precompile(gm.matmul, gm.Gathered(x, index), w, epilogue=gm.reduce.sum, rows=[40, 50]) >= 2
        plan = gm.plan(gm.matmul, gm.Gathered(x, index), w, epilogue=gm.reduce.sum)
    assert plan(gm.Gathered(x, index), w).tolist() == [384] * 9 + [0] * 31


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 65536])
def test_200_runs_and_a_graph_give_equal_bits(k):
    x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((100, k), (k, 300)))
    a = gm.Gathered(x.requires_grad_(), torch.randint(100, (700,), device="cuda"))

    def run():
        found = gm.matmul(a, w, epilogue=lambda s: (gm.reduce.sum(s, -2), gm.reduce.logsumexp(s / 99)))
        return *(each.detach() for each in found), *torch.autograd.grad(found[1].sum(), x)

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(200))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        sums = gm.matmul(a, w, epilogue=lambda s: (gm.reduce.sum(s, -2), gm.reduce.logsumexp(s / 99)))
    graph.replay()
    assert all(map(torch.equal, first, sums))
