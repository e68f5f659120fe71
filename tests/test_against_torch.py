"""Values and gradients against PyTorch's own operations, eager and compiled."""

import operator
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from graphs import random_graph

import gemmery as gm

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

THEIRS = SimpleNamespace(
    **{name: getattr(torch, name) for name in "tanh abs sqrt log exp sigmoid relu erf minimum maximum".split()},  # noqa: SIM905
    clamp=torch.clamp,
    where=torch.where,
    gelu=functional.gelu,
    gelu_tanh=partial(functional.gelu, approximate="tanh"),
    silu=functional.silu,
)
# Of the norm of the error: a few roundings of the type.
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_near(ours, theirs, tolerance):
    assert (ours.double() - theirs).norm() <= tolerance * theirs.norm()


def gradients(results, inputs, weights):
    return torch.autograd.grad(results, inputs, [w.to(r.dtype) for w, r in zip(weights, results, strict=False)])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_random_epilogues(device, dtype, seed):
    """Inputs are multiples of a half, so that the sums are exact and kinks and ties are met often."""
    graph, bs = random_graph(seed, 4), 1 + seed % 2
    shapes = (24, 16), *[(16, 40)] * bs, *[(40,), (24, 1), (24, 40)][: 4 - bs]
    inputs = [(torch.randint(-2, 3, shape, device=device) / 2).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    weights = torch.randn(2, 24, 40, device=device).to(dtype)[: 1 + seed // 2 % 2]  # One result may go unused.

    def ours(n, a, *rest):
        return gm.matmul(a, rest[:bs], epilogue=lambda *values: graph(gm.ops, n, *values), args=rest[bs:])

    is_compiled = seed % 3 == list(TOLERANCES).index(dtype)
    function = compiled(ours) if is_compiled else ours
    for n in (1, 2, 1.5):
        results = function(n, *inputs)
        expected = graph(THEIRS, n, *(exact[0] @ b for b in exact[1 : 1 + bs]), *exact[1 + bs :])
        # A compiled function is given zeros for an unused result, and these graphs' derivatives are finite.
        found = gradients(results[: len(weights)], inputs, weights), gradients(expected[: len(weights)], exact, weights)
        for pair in (*zip(results, expected, strict=True), *zip(*found, strict=True)):
            assert_near(*pair, TOLERANCES[dtype])


OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor iadd isub imul".split()  # noqa: SIM905


@pytest.mark.parametrize("numbers", [(1, 2, 3), (1.0, 2.0, 3.5)], ids=["ints", "floats"])
def test_every_operator_follows_a_number_that_changes_under_compile(device, numbers):
    a, ids, operators = (
        torch.ones(4, 4, device=device),
        torch.arange(1, 5, device=device),
        [getattr(operator, name) for name in OPERATORS],
    )

    def function(pad):
        def epilogue(acc, ids):
            pairs = [result for op in operators for result in (op(ids, pad), op(pad, ids))]
            return *pairs, gm.ops.where(ids == pad, 0, acc), ~(ids == pad), pad * abs(-ids), +acc * gm.ops.erf(pad / 2)

        return gm.matmul(a, a, epilogue=epilogue, args=(ids,))

    traced = compiled(function)
    for pad in numbers:
        *_, masked, kept, _, _ = results = traced(pad)
        assert torch.equal(torch.stack(results), torch.stack(function(pad)))
        assert torch.equal(masked, torch.where(ids == pad, 0, a @ a))
        assert torch.equal(kept, (ids != pad).expand(4, 4).float())


def test_a_compiled_epilogue_that_breaks_the_graph_or_outlasts_the_recompile_limit(device):
    a, ids = torch.ones(4, 16, device=device), torch.arange(16, device=device)

    def function(a, pad, breaks):
        def epilogue(acc, ids):
            if breaks:
                torch._dynamo.graph_break()
            return gm.ops.where(ids == pad, 0, acc)

        return gm.matmul(a[:, :4], a, epilogue=epilogue, args=(ids,))

    for breaks in (False, True):
        torch.compiler.reset()
        traced = torch.compile(function, backend="eager")
        for pad in range(16):
            assert torch.equal(traced(a, pad, breaks), torch.where(ids == pad, 0, 4 * a))


def test_an_error_in_a_compiled_epilogue_is_the_usual_one():
    a = torch.ones(4, 4)
    for epilogue in (torch.relu, lambda x: x if x > 0 else 0, lambda x: x * a):
        torch.compiler.reset()
        with pytest.raises(gm.ConfigError):
            torch.compile(lambda a: gm.matmul(a, a, epilogue=epilogue), backend="eager")(a)  # noqa: B023


def test_a_compiled_backward_pass_follows_a_changed_derivative(tmp_path, monkeypatch):
    """The second process finds the first one's graphs on disk."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    program = """
import sys, torch, gemmery as gm
op = gm.ops.define("pass", cuda="x", numpy=lambda x: x, derivative=eval(sys.argv[1]))
a, identity = torch.full((2, 2), 3.0, requires_grad=True), torch.eye(2)
result = torch.compile(lambda a: gm.matmul(a, identity, epilogue=op), fullgraph=True)(a)
print(torch.autograd.grad(result, a, torch.ones(2, 2))[0][0, 0].item())
"""
    for derivative, expected in (("lambda x: x + 2", 5), ("lambda x: x * 2", 6)):
        assert float(subprocess.check_output([sys.executable, "-c", program, derivative])) == expected


def test_a_compiled_derivative_follows_its_closure(device):
    settings, a = SimpleNamespace(), torch.ones(2, 2, device=device, requires_grad=True)
    op = gm.ops.define("pass", cuda="x", numpy=lambda x: x, derivative=lambda x: settings.gain)
    function = compiled(lambda a: gm.matmul(gm.Mapped(a, op), torch.eye(2, device=device), epilogue=op))
    for settings.gain in (2, 3, 0.5):
        assert (torch.autograd.grad(function(a).sum(), a)[0] == settings.gain**2).all()


def test_the_backward_pass_sees_unrounded_sums(device):
    a = torch.full((1, 128), 24.0, dtype=torch.float16, device=device, requires_grad=True)
    gm.matmul(a, a.detach().T, epilogue=gm.ops.sqrt).sum().backward()  # The sum, 73728, is past f16's range.
    assert a.grad.unique().item() == pytest.approx(0.0442, rel=1e-3)

    a, b = (1 + torch.randn(2, 64, 256, device=device) / 16).bfloat16()
    exact = a.double().requires_grad_()
    sums = exact @ b.double().T
    lse, weights = sums.detach().logsumexp(1, keepdim=True).float(), torch.rand(64, 64, device=device)
    result = gm.matmul(
        a.requires_grad_(), b.T, epilogue=lambda s, lse: gm.ops.exp(s - lse), args=(lse,), out_dtype="f32"
    )
    assert_near(*gradients([result], a, [weights]), *gradients([(sums - lse).exp()], exact, [weights]), 0.005)


def test_a_tiny_derivative_survives_in_f16_under_a_loss_scale(device):
    a = torch.full((1, 128), 1000.0, dtype=torch.float16, device=device, requires_grad=True)
    (gm.matmul(a, a.detach().T, epilogue=gm.ops.log).float() * 2**15).sum().backward()
    assert a.grad.unique().item() == pytest.approx(2**15 / 128e3, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("epilogue", "bs", "arrays"),
    [
        (lambda s, bias: s + bias, 1, 0),
        (lambda s, bias: gm.ops.gelu(s + bias), 1, 1),
        (lambda g, u, bias: gm.ops.silu(g + bias) * u, 2, 2),
    ],
)
def test_an_activation_saves_one_16_bit_array_for_each_sum(dtype, epilogue, bs, arrays):
    a, b, bias = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((5, 3), (3, 7), (7,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        gm.matmul(a, (b,) * bs, epilogue=epilogue, args=(bias,))
    assert [each.dtype for each in saved if each.shape == (5, 7)] == [dtype] * arrays


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_what_is_unused_cannot_poison_a_gradient(device, dtype):
    zero, one = (torch.full((1, 1), x, dtype=dtype, device=device, requires_grad=True) for x in (0, 1))
    nan, epilogue = one.detach() * torch.nan, lambda acc: (acc, gm.ops.sqrt(acc))
    for result in (
        lambda: gm.matmul(zero, one, epilogue=epilogue)[0],
        lambda: compiled(lambda a: gm.matmul(a, one, epilogue=epilogue)[0])(zero),
        lambda: gm.matmul(zero, (one, nan))[0],
        lambda: gm.matmul(zero, (one, nan), epilogue=lambda first, _: first),
        lambda: gm.grouped_matmul([zero, zero], [one, nan])[0],
        lambda: (pairs := gm.grouped_matmul([zero, one], [one, one], epilogue=epilogue))[0][0] + pairs[1][1],
    ):
        assert torch.autograd.grad(result().sum(), zero)[0].item() == 1


def test_clamp_passes_the_whole_gradient_at_its_bounds(device):
    x = torch.tensor([[-1.0, 0, 3, 6, 7]], device=device, requires_grad=True)
    gm.matmul(x, torch.eye(5, device=device), epilogue=lambda s: gm.ops.clamp(s, 0, 6)).sum().backward()
    assert x.grad.tolist() == [[0, 1, 1, 1, 0]]


def test_a_wide_c_gets_a_gradient_of_its_own_precision(device):
    a, c = torch.ones(4, 4, device=device).bfloat16(), torch.rand(4, 4, device=device, requires_grad=True)
    gm.matmul(a, a, c=c, beta=3, epilogue=lambda s: s * 1.001, out_dtype="f32").sum().backward()
    torch.testing.assert_close(c.grad, torch.full_like(c, 3.003))


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_every_product_counts_its_work(device):
    a, b, w = (torch.ones(shape, device=device) for shape in ((6, 5), (5, 7), (2, 5, 7)))
    ends, plan = torch.tensor([2, 5], device=device), gm.plan(gm.matmul, a, b)
    for function, products in (
        (lambda: gm.matmul(a, w), 2),
        (lambda: gm.matmul(a, (b, b)), 2),
        (lambda: gm.matmul(a, b, out=a.new_empty(6, 7)), 1),
        (lambda: gm.grouped_matmul([a] * 3, [b] * 3), 3),
        (lambda: gm.ragged_matmul(a, w, ends), 1),
        (lambda: gm.ragged_matmul(a, b, ends), 1),
        (lambda: gm.partitioned_matmul(a, b, 2), 1),
        (lambda: plan(a, b), 1),
        (lambda: gm.quantize(a), 0),
    ):
        assert counted(function) == products * counted(lambda: a @ b)


def test_a_first_call_is_counted_too():
    program = """
import torch, gemmery as gm
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    gm.matmul(torch.ones(2, 3), torch.ones(3, 4))
print(counter.get_total_flops())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 48


def test_a_tracer_records_a_plan():
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b = torch.ones(4, 4), torch.arange(16.0).view(4, 4)
    plan = gm.plan(gm.matmul, a, a)
    assert torch.equal(make_fx(lambda x: plan(x, x))(a)(b), b @ b)
