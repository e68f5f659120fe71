"""PyTorch's autograd, compiler and autocast."""

import operator
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from test_epilogues import BINARY, UNARY

import gemmery as gm

torch = pytest.importorskip("torch")


def leaves(device, *shapes, dtype=torch.float64):
    return [(torch.rand(shape, dtype=dtype, device=device) + 0.5).requires_grad_() for shape in shapes]


def gated(gate, up, bias):
    return gm.ops.silu(gate + bias) * up


def cube(x):
    return x * x * x


def ends_like(tensor, *ends):
    return torch.tensor(ends, device=tensor.device)


# A function, and the shapes of its arguments.
PRODUCTS = {
    "plain": (gm.matmul, (3, 4), (4, 5)),
    "c": (lambda a, w, c: gm.matmul(a, w.mT, c=c, alpha=2, beta=-3), (2, 3, 4), (5, 4), (3, 1)),
    "broadcast": (gm.matmul, (2, 1, 3, 4), (3, 4, 2)),
    "vector by matrices": (gm.matmul, (4,), (2, 4, 5)),
    "matrices by vector": (gm.matmul, (2, 3, 4), (4,)),
    "dot": (lambda a, b: gm.matmul(a, b, epilogue=gm.ops.tanh, alpha=0.1), (4,), (4,)),
    "no K": (lambda a, b, c: gm.matmul(a, b, c=c, epilogue=cube), (3, 0), (0, 2), (2,)),
    "bias": (lambda a, b, bias: gm.matmul(a, b, epilogue=operator.add, args=(bias,)), (3, 4), (4, 5), (5,)),
    "outputs": (
        lambda a, b, x, y: gm.matmul(a, b, epilogue=lambda s, x, n, y: (s * x, s, n * y, 1), args=(x, 2, y)),
        (3, 4),
        (4, 5),
        (),
        (3, 5),
    ),
    "tuple": (
        lambda a, g, u, bias: gm.matmul(a, (g, u), epilogue=gated, args=(bias,)),
        (2, 3, 4),
        (4, 5),
        (4, 5),
        (5,),
    ),
    "mapped": (
        lambda a, w, v: gm.matmul(gm.Mapped(a, gm.ops.tanh), (gm.Mapped(w.mT, cube), gm.Mapped(v, cube))),
        (2, 3, 4),
        (5, 4),
        (4, 5),
    ),
    "grouped": (
        lambda a, b, x, y, bias, c: tuple(
            gm.grouped_matmul(
                [a, x, x[:0], x[:, :0]],
                [b, y.mT, y.mT, y.mT[:0]],
                c=[c] * 4,
                epilogue=lambda s, t: s * s * t,
                args=(bias,),
            )
        ),
        *((3, 4), (4, 2), (5, 3), (2, 3), (2,), (1, 2)),
    ),
    "grouped tuple": (
        lambda a, g, u: tuple(gm.grouped_matmul([gm.Mapped(a, cube)] * 2, [(g, u), (u, g)], epilogue=operator.mul)),
        (3, 4),
        (4, 2),
        (4, 2),
    ),
    "ragged rows": (lambda x, w: gm.ragged_matmul(x, w, ends_like(x, 2, 2, 5)), (7, 3), (3, 3, 4)),
    "ragged c": (lambda x, w, c: gm.ragged_matmul(x, w.mT, ends_like(x, 2, 2, 5), c=c), (7, 3), (3, 4, 3), (4,)),
    "ragged gated": (
        lambda x, w, bias: gm.ragged_matmul(
            gm.Mapped(x, cube), (w[:, :2].mT, w[:, 2:].mT), ends_like(x, 0, 4, 5), epilogue=gated, args=(bias,)
        ),
        *((6, 3), (3, 4, 3), (3, 1, 2)),
    ),
    "ragged K": (
        lambda a, b, c: gm.ragged_matmul(
            gm.Mapped(a.mT, cube), gm.Mapped(b, cube), ends_like(a, 2, 2, 5), c=c, epilogue=gm.ops.sqrt
        ),
        *((7, 3), (7, 4), (3, 3, 4)),
    ),
    "partitioned": (lambda a, b: gm.partitioned_matmul(a, b, 3, multiple=2, epilogue=cube), (3, 9), (9, 2)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_gradcheck_of_every_product(device, name):
    function, *shapes = PRODUCTS[name]
    assert torch.autograd.gradcheck(function, leaves(device, *shapes))


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_gradient_alone_is_the_same(device, name):
    function, *shapes = PRODUCTS[name]

    def gradients(inputs):
        results = [each for each in torch.utils._pytree.tree_leaves(function(*inputs)) if each.requires_grad]
        return torch.autograd.grad(sum(each.square().sum() for each in results), [x for x in inputs if x.requires_grad])

    inputs = leaves(device, *shapes)
    for wanted, expected in zip(inputs, gradients(inputs), strict=True):
        torch.testing.assert_close(gradients([x if x is wanted else x.detach() for x in inputs])[0], expected)


@pytest.mark.parametrize("name", ["tuple", "ragged gated"])
def test_gradients_on_the_emulator(name):
    function, *shapes = PRODUCTS[name]
    inputs, found = leaves("cpu", *shapes), []
    for place in (nullcontext(), gm.device("emulator")):
        with place:
            found.append(torch.autograd.grad(function(*inputs).square().sum(), inputs))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("op", [*UNARY, *BINARY, gm.ops.clamp, gm.ops.where], ids=lambda op: op.__name__)
def test_gradcheck_of_every_op(device, op):
    arity = 1 if op in UNARY else 2 if op in BINARY else 3
    signs = 1 if op in (gm.ops.log, gm.ops.sqrt, operator.pow) else torch.tensor([[1], [-1], [1]], device=device)

    def epilogue(x, y, z):
        return op(x > y, y, z) if op is gm.ops.where else op(x, -y, z) if arity == 3 else op(*(x, y)[:arity])

    def function(a, b, y, z):
        return gm.matmul(a * signs, b, alpha=0.5, epilogue=epilogue, args=(y, z))

    assert torch.autograd.gradcheck(function, leaves(device, (3, 2), (2, 4), (3, 4), (4,)))


@pytest.mark.parametrize(
    "select",
    [gm.ops.relu, lambda x: gm.ops.clamp(x, 0, 9), lambda x: gm.ops.where(x > 0, x, 0)],
    ids=["relu", "clamp", "where"],
)
def test_a_value_that_was_not_selected_gets_no_gradient_even_from_an_infinite_one(device, select):
    a = torch.tensor([[4.0, -2.0], [-3.0, 1.0]], device=device, requires_grad=True)
    gm.matmul(a, torch.eye(2, device=device), epilogue=lambda x: gm.ops.sqrt(select(x))).sum().backward()
    assert a.grad.tolist() == [[0.25, 0], [0, 0.5]]


def test_each_op_keeps_its_own_derivative_and_follows_its_closure(device):
    def passing(derivative):
        return gm.ops.define("pass", cuda="x", numpy=lambda x: x, derivative=derivative)

    (a,), gain = leaves(device, (2, 2)), 1
    reversing, changing = passing(lambda x: -1), passing(lambda x: x if gain is None else gain)
    for gain in (1, 3, None):
        for op, expected in ((reversing, -1), (changing, a.detach() if gain is None else gain)):
            result = gm.matmul(a, torch.eye(2, dtype=a.dtype, device=device), epilogue=op)
            assert (torch.autograd.grad(result.sum(), a)[0] == expected).all()


def test_the_backward_pass_uses_the_numbers_of_its_own_forward_pass(device):
    (a,), results = leaves(device, (2, 2)), []
    for gain in (2, 3):
        results.append(gm.matmul(a, torch.eye(2, dtype=a.dtype, device=device), epilogue=lambda x: x * gain))  # noqa: B023
    assert [torch.autograd.grad(result.sum(), a)[0].unique().item() for result in results] == [2, 3]


def test_a_compiled_epilogue_follows_its_closure(device):
    a, settings = torch.ones(4, 4, device=device), SimpleNamespace()
    compiled = torch.compile(lambda a: gm.matmul(a, a, epilogue=lambda x: x * settings.gain), backend="aot_eager")
    for settings.gain in (2.0, 3.0, 0.5):
        assert (compiled(a) == 4 * settings.gain).all()


def test_a_weights_gradient_has_its_layout_and_equal_bits_each_time(device):
    x, w, bias = leaves(device, (4, 300, 64), (96, 64), (96,), dtype=torch.bfloat16)
    first, second = (
        torch.autograd.grad(
            gm.matmul(x, w.T, epilogue=lambda s, b: gm.ops.gelu(s / 64 + b), args=(bias,)).sum(), (x, w, bias)
        )
        for _ in range(2)
    )
    assert first[1].is_contiguous()
    assert all(map(torch.equal, first, second))
    expected = torch.autograd.grad(
        torch.nn.functional.gelu(x.double() @ w.double().T / 64 + bias.double()).sum(), (x, w, bias)
    )
    torch.testing.assert_close(first, expected)


def test_what_has_no_gradient_raises(device):
    (a,), opaque = leaves(device, (16, 16), dtype=torch.bfloat16), gm.ops.define("opaque", cuda="x", numpy=lambda x: x)
    eight = a.detach().to(torch.float8_e4m3fn)
    for call in (
        lambda: gm.matmul(a, a, out=torch.empty_like(a)),
        lambda: gm.matmul(a, a.to(eight.dtype)),
        lambda: gm.matmul(a, gm.Scaled(eight, a[:1])),
        lambda: gm.matmul(a, gm.Scaled(a.detach(), 2.0)),
        lambda: gm.matmul(a, a, out_dtype="e4m3"),
        lambda: gm.quantize(a),
        lambda: gm.matmul(a, a, epilogue=opaque),
        lambda: gm.matmul(gm.Mapped(a, opaque), a),
        lambda: gm.matmul(a, a, epilogue=lambda *x: sum(x), args=(a,) * 63),
        lambda: gm.plan(gm.matmul, a, a),
    ):
        with pytest.raises(gm.ConfigError, match=r"gradient|derivative"):
            call()


@pytest.mark.parametrize("name", ["c", "outputs", "tuple", "grouped", "ragged gated", "ragged K", "partitioned"])
def test_opcheck(device, name, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    from gemmery.interop.torch import operator as custom

    function, *shapes = PRODUCTS[name]
    calls, real = [], custom.product
    with monkeypatch.context() as patch, FlopCounterMode(display=False):
        patch.setattr(custom, "product", lambda *args: calls.append(args) or real(*args))
        function(*leaves(device, *shapes))
    (tensors, *rest), *_ = calls
    tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    assert set(torch.library.opcheck(real, (tensors, *rest)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "name",
    ["c", "vector by matrices", "outputs", "tuple", "mapped", "grouped", "ragged gated", "ragged K", "partitioned"],
)
def test_compile_traces_every_product_whole(device, name):
    function, *shapes = PRODUCTS[name]
    inputs, found = leaves(device, *shapes), []
    for version in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        results = version(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        found.append((results, torch.autograd.grad(sum(result.square().sum() for result in results), inputs)))
    torch.testing.assert_close(*found)


def test_compile_with_dynamic_shapes_and_inductor(device):
    def layer(x, w, bias):
        return gm.matmul(x * 2, w.T, epilogue=lambda acc, bias: gm.ops.gelu(acc * 0.01 + bias), args=(bias,)).sin()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    w, bias = leaves(device, (24, 16), (24,), dtype=torch.float32)
    for index, rows in enumerate((5, 33, 70)):
        (x,) = leaves(device, (rows, 16), dtype=torch.float32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = compiled(x, w, bias)
        expected = torch.nn.functional.gelu(x @ w.T * 0.02 + bias).sin()
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each.sum(), (x, w, bias)) for each in (result, expected)), rtol=1e-4, atol=1e-5
        )


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older Inductor always calls the custom op")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_inductor_launches_without_the_dispatcher(device, dtype):
    def chain(product, x, w):
        return product(product(x, w.mH), w)

    compiled = torch.compile(lambda x, w: chain(gm.matmul, x, w), fullgraph=True)
    for _ in range(4):  # The later calls are replayed.
        x, w = (torch.randint(-3, 4, (*shape, 2), device=device).float() for shape in ((5, 16), (24, 16)))
        x, w = ((torch.view_as_complex(each) if dtype.is_complex else each[..., 0]).clone() for each in (x, w))
        assert torch.equal(compiled(x, w), chain(torch.matmul, x, w))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, w)
        torch.cos(x)
    assert {"aten::cos", "gemmery::product"} & {event.name for event in profile.events()} == {"aten::cos"}


def test_compile_with_out_quantize_and_a_config(device):
    config = gm.Config(split_k=1) if device == "cuda" else None

    def function(x, w, out):
        return gm.matmul(gm.quantize(x, block=(1, 128)), gm.quantize(w.T, block=(128, 128)), out=out, config=config)

    x, w = torch.randn(20, 256, device=device), torch.randn(130, 256, device=device)
    outs = [torch.empty(20, 130, device=device) for _ in range(2)]
    with torch.inference_mode():
        torch.compile(function, fullgraph=True, backend="aot_eager")(x, w, outs[0])
    assert torch.equal(outs[0], function(x, w, outs[1]))


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    compiled = torch.compile(lambda a, b: gm.matmul(a, b, epilogue=gm.ops.relu), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        a = torch.randint(-2, 3, (100, 100), device="cuda").half()
        assert torch.equal(compiled(a, a), (a @ a).relu())


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, compiled):
    (a, b), function = leaves(device, (8, 16), (16, 8), dtype=torch.float32), lambda a, b: gm.matmul(a, b)
    with torch.autocast(device, torch.bfloat16):
        result = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(a, b)
        expected = a @ b
        assert gm.matmul(a.double(), b.double()).dtype == torch.float64
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), (a, b)) for each in (result, expected)), rtol=1e-2, atol=0
    )


def test_other_tracers_see_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b = torch.ones(4, 4), torch.arange(16.0).view(4, 4)
    assert torch.equal(make_fx(lambda x: gm.matmul(x, x))(a)(b), b @ b)
    with torch.autocast("cpu"):
        assert gm.matmul(np.ones((2, 2)), np.ones((2, 2))).dtype == np.float64
