"""`convert(train_in=...)` on single layers, against fp8_reference.py."""

import copy
import pickle
from contextlib import nullcontext

import pytest
from harness import wait_for_the_background

import gemmery as gm

torch = pytest.importorskip("torch")

import fp8_reference as reference  # noqa: E402
from test_fusion import Joined  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from gemmery.torch import Experts, GatedMLP, Linear, convert  # noqa: E402
from gemmery.torch.fp8.rows import Groups  # noqa: E402

FP8 = "float8_e4m3fn"
KINDS = ["linear", "mlp", "experts"]
ONE_PRODUCT, SEVERAL = 0.005, 0.02
"""The first is bf16's rounding. After a product, a last bit may change a code. No quantising would give 0.04."""


def error(found, expected):
    assert found.shape == expected.shape
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def case_of(kind, device, tokens=150, width=144, hidden=160, dtype=torch.bfloat16):
    """A converted module, its inputs, and its reference, which takes the inputs and then the parameters."""
    like = {"device": device, "dtype": dtype}
    ids = torch.tensor([0, 0, 0, 2, 3, 9], device=device)[torch.randint(6, (tokens, 2))]  # Expert 1 gets nothing.
    routing = ids, torch.rand(tokens, 2, **like, requires_grad=True)
    if kind == "joined":
        module = Joined()
        module.w12, module.w3 = nn.Linear(width, 2 * hidden, False, **like), nn.Linear(hidden, width, False, **like)
        plain, more = lambda x, both, down: reference.mlp(x, *both.chunk(2), down), ()
    else:
        module, plain, more = {
            "linear": lambda: (nn.Linear(width, hidden, **like), reference.linear, ()),
            "activation": lambda: (
                Linear(width, hidden, activation="relu", **like),
                lambda *given: reference.linear(*given).relu(),
                (),
            ),
            "mlp": lambda: (GatedMLP(width, hidden, **like), reference.mlp, ()),
            "experts": lambda: (Experts(4, width, hidden, **like), reference.experts, routing),
            "biased experts": lambda: (Experts(4, width, hidden, bias=True, **like), reference.experts, routing),
            "custom experts": lambda: (
                Experts(4, width, hidden, gate=lambda g, u: gm.ops.tanh(g) * (u + 0.5), **like),
                lambda *given: reference.experts(*given, function=lambda g, u: g.tanh() * (u + 0.5)),
                routing,
            ),
        }[kind]()
    x = (torch.randn(tokens, width, **like) * torch.rand(tokens, 1, **like) * 4).requires_grad_()
    return convert(module, train_in=FP8), [x, *more], plain


def results(function, inputs, learning):
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return [y, *torch.autograd.grad(y, [each for each in learning if each.requires_grad], dy)]


def own_results(module, inputs, run=None):
    return results(module if run is None else run, inputs, [*inputs, *module.parameters()])


def assert_like_reference(module, inputs, plain, tolerance=SEVERAL):
    given = [*inputs, *module.parameters()]
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in given]
    found = own_results(module, inputs)
    errors = [error(*pair) for pair in zip(found, results(plain, wide, wide), strict=True)]
    assert max(errors) < tolerance, errors
    return found


def assert_equal(found, expected):
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("sizes", [(300, 256, 128), (131, 37, 141), (1, 16, 8)], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "activation", "joined", "biased experts", "custom experts"])
def test_all_three_products(kind, sizes, device):
    assert_like_reference(*case_of(kind, device, *sizes), ONE_PRODUCT if kind == "linear" else SEVERAL)


@pytest.mark.parametrize(("kind", "sizes"), [("experts", (150, 128, 128)), ("mlp", (131, 32, 141))])
def test_on_the_emulator(kind, sizes):
    torch.manual_seed(0)
    module, inputs, plain = case_of(kind, "cpu", *sizes)
    with gm.device("emulator", sms=4):
        assert_like_reference(module, inputs, plain)
    wait_for_the_background()


def test_each_group_has_the_bits_that_quantising_it_alone_gives(backend):
    torch.manual_seed(0)
    device, sizes = "cuda" if backend.name == "cuda" else "cpu", [3, 0, 128, 130, *[0] * 33, 1]
    x = (torch.randn(40, 150) * 2.0 ** torch.linspace(-130, 120, 40)[:, None]).bfloat16()
    x[1], x[2, 5], x[3, 140] = 0, torch.nan, -torch.inf
    index, ends = torch.arange(sum(sizes) + 5, dtype=torch.int32) // 7, torch.tensor(sizes).cumsum(0)
    with gm.device("emulator") if backend.name == "emulator" else nullcontext():
        groups = Groups.of(ends.to(device), index.to(device))
        plain, turned = groups.copies(x.to(device), True, True, index.to(device))

    def assert_same(values, scale, matrix):
        expected = gm.quantize(matrix, FP8, block=(1, 128))
        pairs = (values.cpu().float(), expected.values.float()), (scale.cpu(), expected.scale)
        torch.testing.assert_close(*zip(*pairs, strict=True), rtol=0, atol=0, equal_nan=True)

    rows, start = x[index].index_fill(0, torch.arange(sum(sizes), len(index)), 0), 0
    assert_same(plain.values, plain.scale, rows)
    for own, end in zip(rows[: sum(sizes)].split(sizes), groups.padded_ends.tolist(), strict=True):
        padded = nn.functional.pad(own.T, (0, -len(own) % 128))
        assert end - start == padded.shape[1]
        if len(own):
            assert_same(turned.values[:, start:end], turned.scale[:, start // 128 : end // 128], padded)
        start = end


@pytest.mark.parametrize("kind", [*KINDS, "biased experts"])
def test_no_tokens_and_zeros_give_zeros(kind, device):
    module, inputs, _ = case_of(kind, device, tokens=0)
    assert not any(each.any() for each in own_results(module, inputs))
    module, inputs, _ = case_of(kind, device)
    if "experts" in kind:
        assert not any(each[1].any() for each in own_results(module, inputs)[3:])
    for each in (inputs[0], *module.parameters()):
        each.detach().zero_()
    assert not any(each.any() for each in own_results(module, inputs)[: 3 if kind == "linear" else 5])


@pytest.mark.parametrize("kind", ["linear", "joined", "mlp", "experts"])
def test_any_input_may_be_frozen(kind, device):
    module, inputs, _ = case_of(kind, device, hidden=128)
    learning = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    y, *gradients = own_results(module, inputs)
    for place, only in enumerate(learning):
        for each in learning:
            each.requires_grad_(each is only)
        assert_equal(own_results(module, inputs), [y, gradients[place]])
    with torch.no_grad():
        assert torch.equal(module(*inputs), y)


@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_step_follows_a_weight_that_changed_unseen(kind, device, monkeypatch):
    module, inputs, plain = case_of(kind, device)
    own_results(module, inputs)
    wait_for_the_background()
    first, *_, last = (own_results(module, inputs) for _ in range(4))
    assert_equal(first, last)
    for each in module.parameters():
        each.data.normal_(std=0.1)
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    assert_like_reference(module, inputs, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_and_accumulation(kind, dtype, device):
    module, inputs, plain = case_of(kind, device, dtype=torch.float32)
    inputs[0] = inputs[0].detach().bfloat16().float().requires_grad_()
    with torch.autocast(device, dtype):
        y, *gradients = assert_like_reference(module, inputs, plain)
        first, second = module(*inputs), module(*inputs)
    assert y.dtype == dtype and {each.dtype for each in gradients} == {torch.float32}
    first.sum().backward()
    once = [each.grad.clone() for each in module.parameters()]
    second.sum().backward()
    assert_equal([each.grad for each in module.parameters()], [2 * each for each in once])


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_saved_is_fp8(kind, device):
    (module, inputs, _), saved = case_of(kind, device, 512, 256, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        module(*inputs)
    codes = sum(each.nbytes for each in saved if each.dtype == torch.float8_e4m3fn)
    assert sum(each.nbytes for each in saved) < 1.06 * codes


@pytest.mark.parametrize("kind", KINDS)
def test_checkpointing_and_copies(kind, device):
    module, inputs, _ = case_of(kind, device)
    expected = own_results(module, inputs)
    assert_equal(own_results(module, inputs, lambda *given: checkpoint(module, *given, use_reentrant=False)), expected)
    assert torch.equal(checkpoint(module, *inputs, use_reentrant=True), expected[0])
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), convert(module, train_in=FP8)):
        assert_equal(own_results(twin, inputs), expected)


@pytest.mark.parametrize("kind", [*KINDS, "biased experts"])
def test_compiled_with_any_number_of_tokens(kind, device):
    module = case_of(kind, device, hidden=128)[0]
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in (150, 300):
        inputs = case_of(kind, device, tokens)[1]
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        assert_equal(own_results(module, inputs, compiled), own_results(module, inputs))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_get_through(kind, bad, device):
    module, inputs, _ = case_of(kind, device)
    token = int((inputs[1][:, 0] == 0).nonzero()[0]) if kind == "experts" else 3
    matrices = [each for each in module.parameters() if each.dim() > 1]

    def spoiled(tensors):
        return not any(each.isfinite().all() for each in tensors)

    dy = torch.ones_like(y := module(*inputs))
    dy[token, 5] = bad
    assert spoiled(torch.autograd.grad(y, [inputs[0], *matrices], dy))
    for tensor, place in ((inputs[0], token * inputs[0].shape[1]), *((each, 0) for each in matrices)):
        flat = tensor.detach().view(-1)
        own, flat[place] = flat[place].clone(), bad
        loss = module(*inputs).square().sum()
        assert spoiled([loss, *torch.autograd.grad(loss, [inputs[0], *matrices])])
        flat[place] = own


@pytest.mark.parametrize("kind", KINDS)
def test_higher_derivatives_are_right_or_refused(kind, device):
    module, (x, *more), _ = case_of(kind, device, 5, dtype=torch.float32)
    with pytest.raises(gm.ConfigError, match="no second derivative"):
        torch.autograd.grad(module(x, *more).sum(), x, create_graph=True)
    found = torch.func.grad(lambda x: module(x, *more).square().sum())(x)
    assert error(found, torch.autograd.grad(module(x, *more).square().sum(), x)[0].double()) < 0.15


def test_inputs_of_any_layout_and_rank(device):
    layer, (x,), _ = case_of("linear", device, 12)
    for view in (x.view(3, 4, -1).transpose(0, 1), x[0], x.T.contiguous().T, x[:1].expand(5, -1)):
        assert_like_reference(layer, [view], reference.linear, ONE_PRODUCT)
    with pytest.raises(gm.ShapeError, match=r"\(\.\.\., 144\)"):
        layer(x[:, :143])
    assert layer.to("meta")(x.to("meta")).shape == (12, 160)


@pytest.mark.parametrize(
    ("keywords", "outcome"),
    [
        ({"train_in": torch.float8_e4m3fn}, nullcontext()),
        *(({"train_in": each}, pytest.raises(gm.DTypeError, match=FP8)) for each in ("e5m2", "int8", "bf16", True)),
        ({"train_in": FP8, "quantize_to": "int4"}, pytest.raises(gm.ConfigError, match="not both")),
    ],
)
def test_formats(keywords, outcome):
    layer = nn.Linear(4, 4)
    with outcome:
        convert(layer, **keywords)
    assert (type(layer) is nn.Linear) != isinstance(outcome, nullcontext)
