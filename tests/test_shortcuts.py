"""A repeated call takes a shortcut, and anything unlike that call does not."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
from harness import wait_for_the_background

import gemmery as gm

torch = pytest.importorskip("torch")
from test_autograd import PRODUCTS, leaves  # noqa: E402
from test_transforms import twins  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402

from gemmery.runtime.memo import MEMO  # noqa: E402
from gemmery.torch import GatedMLP, Linear, convert  # noqa: E402

ROUNDS = 4
"""Enough for a call and both its passes to be recorded."""


@pytest.fixture(autouse=True)
def _no_shortcuts_yet():
    MEMO.forget()


@pytest.fixture
def a(device):
    return torch.randint(-3, 4, (32, 32), device=device).float()


@pytest.fixture(params=["matmul", "plan", "plan with out"])
def product(request, a):
    """Has seen such operands before."""
    out = torch.empty_like(a)
    plan = gm.plan(gm.matmul, a, a, out=out if request.param == "plan with out" else None)
    run = {"matmul": gm.matmul, "plan": plan, "plan with out": lambda x, y: plan(x, y, out=out)}[request.param]
    for _ in range(2):
        run(a, a.clone())
    return run


@pytest.fixture(autouse=True)
def _after_earlier_rehearsals():
    wait_for_the_background()


def test_a_repeated_call_is_not_looked_up(a, product, monkeypatch):
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    assert torch.equal(product(a + 1, a - 1), (a + 1) @ (a - 1))


def test_other_addresses_and_lazy_negation(a, product):
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    assert torch.equal(product(shifted, a), a @ a)
    assert torch.equal(product(a, shifted), a @ a)
    assert torch.equal(product(a._neg_view(), a), -a @ a)
    assert torch.equal(product(a, a), a @ a)


def test_freed_storage_is_refused(a, product):
    freed = a.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(gm.DTypeError, match="no memory"):
        product(a, freed)


def test_other_layouts_types_and_modes(a):
    weight = torch.nn.Parameter(a.clone())
    for _ in range(ROUNDS):
        assert torch.equal(gm.matmul(a, a), a @ a)
        assert torch.equal(gm.matmul(a, a.T), a @ a.T)
        assert torch.equal(gm.matmul(a.double(), a.double()), a.double() @ a.double())
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(a.device.type, dtype):
                assert gm.matmul(a, a).dtype == gm.matmul(a.bfloat16(), a.bfloat16()).dtype == dtype
        with torch.no_grad():
            assert not gm.matmul(a, weight).requires_grad
        assert gm.matmul(a, weight).requires_grad
        with forward_ad.dual_level():
            assert torch.equal(forward_ad.unpack_dual(gm.matmul(forward_ad.make_dual(a.clone(), a), a))[1], a @ a)


def with_gradients(function, inputs):
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    return results, torch.autograd.grad(results, inputs, [each.detach().cos() for each in results])


@pytest.mark.parametrize("name", [name for name in PRODUCTS if "grouped" not in name])
def test_both_passes_of_every_product_are_replayed_with_the_same_bits(device, name, monkeypatch):
    function, *shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    expected = with_gradients(function, inputs)
    for _ in range(ROUNDS):
        with_gradients(function, leaves(device, *shapes))
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    torch.testing.assert_close(with_gradients(function, inputs), expected, rtol=0, atol=0)


MODES = {
    "training": lambda device: nullcontext(),
    "no gradient": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "default device": torch.device,
    "emulator": lambda device: gm.device("emulator"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["linear", "converted", "gated", "experts"])
def test_layers_are_replayed_with_the_same_bits(device, kind, mode, monkeypatch):
    if mode == "emulator" and kind != "gated":
        pytest.skip("one layer on the emulator shows that replays launch kernels")
    model, x = twins(kind, device)[0].float(), torch.randn(2, 3, 16, device=device, requires_grad=True)
    other = copy.deepcopy(model)
    for weight in other.parameters():
        torch.nn.init.normal_(weight)

    def step(model, x):
        with MODES[mode](device):
            y = model(x)
        return y, torch.autograd.grad(y, [x, *model.parameters()], y.detach().cos()) if y.requires_grad else ()

    expected = step(model, x)
    wait_for_the_background()  # Nothing is replayed while a converted model is being rehearsed.
    for _ in range(ROUNDS):
        step(other, torch.randn_like(x, requires_grad=True))
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)


def test_scaled_products_and_quantised_layers_are_replayed(device, monkeypatch):
    layer, xs = (
        convert(torch.nn.Linear(32, 16, device=device), quantize_to="e4m3"),
        torch.randn(ROUNDS, 4, 32, device=device),
    )

    def step(x):
        q, qt = gm.quantize(x, block=(1, 128), with_transpose=True)
        y = gm.matmul(gm.quantize(x, block=(1, None)), gm.quantize(x + 1).mT)
        return layer(x), y, gm.matmul(qt, qt.T), q.values

    with torch.no_grad():
        expected, *_ = map(step, xs)
        monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
        torch.testing.assert_close(step(xs[0]), expected, rtol=0, atol=0)


def test_a_changed_closure_is_followed(a):
    factor, slope, x = 1.0, 1.0, a.clone().requires_grad_()
    op = gm.ops.define("same", cuda="x", numpy=lambda x: x, derivative=lambda x: slope)
    layer, mlp = (
        Linear(32, 32, False, a.device, activation=lambda s: s * factor),
        GatedMLP(32, 8, activation=lambda g: factor),
    )
    layer.weight.data, mlp = a.T, mlp.to(a.device)
    for factor, slope in [(1.0, 1.0)] * ROUNDS + [(0.0, 2.0)] * ROUNDS + [(-0.0, 3.0), (2.0, 3.0)]:
        expected = a @ a * factor
        for found in (gm.matmul(x, a, epilogue=lambda s: s * factor), layer(x)):  # noqa: B023
            assert torch.equal(found, expected) and torch.equal(found.signbit(), expected.signbit())
        assert torch.equal(torch.autograd.grad(gm.matmul(x, a, epilogue=op), x, a)[0], slope * a @ a.T)
        torch.testing.assert_close(mlp(x), mlp.down_proj(factor * mlp.up_proj(x)))


def test_what_depends_on_addresses_is_checked_on_every_call(a):
    values, scales = a.to(torch.float8_e4m3fn), [2.0 ** torch.randint(0, 3, (32, 1), device=a.device) for _ in range(2)]
    for other, scale, is_in_place in [(a, scales[0], True)] * ROUNDS + [
        (a + 1, scales[1], False),
        (a, scales[0], True),
    ] * ROUNDS:
        assert torch.equal(gm.matmul(a, other.T), a @ other.T)
        found = gm.matmul(gm.Scaled(values, scales[0]), gm.Scaled(values, scale).mT, out_dtype="f32")
        assert torch.equal(found, (a * scales[0]) @ (a * scale).T)
        c, b = a.clone(), a.clone()
        assert torch.equal(gm.matmul(a, other, c=c, out=c if is_in_place else b), a @ other + a)
        b.copy_(a)
        assert torch.equal(gm.matmul(a, b, out=b[:] if not is_in_place else c), a @ a)


@pytest.mark.parametrize("kind", ["plan", "layer"])
def test_dynamo_stays_out_of_what_runs_eagerly_under_it(a, kind):
    """It compiles the callees of a function that it has given up on."""
    layer = Linear(32, 32, False, a.device).requires_grad_(False)
    layer.weight.data, plan = a.T, gm.plan(gm.matmul, a, a)
    skipped = torch.compiler.disable({"plan": lambda x: plan(x, a), "layer": layer.forward}[kind], recursive=False)
    compiled = torch.compile(lambda x: skipped(x + 1) + 1, backend="eager")
    for x in [a.clone() + index for index in range(2 * ROUNDS)]:
        assert torch.equal(compiled(x), (x + 1) @ a + 1)


def test_wrong_ends_on_the_host_are_still_refused():
    a, b = torch.ones(4, 8), torch.ones(2, 8, 8)
    for _ in range(ROUNDS):
        gm.ragged_matmul(a, b, torch.tensor([1, 4]))
    with pytest.raises(gm.ShapeError, match="ends"):
        gm.ragged_matmul(a, b, torch.tensor([3, 2]))


def test_no_tensor_is_kept_and_a_frozen_layer_saves_no_input(a):
    layer, references = Linear(32, 32, device=a.device), []
    for is_frozen in [False] * ROUNDS + [True] * ROUNDS:
        x = a.clone().requires_grad_() + 0
        y, reference = layer.requires_grad_(not is_frozen)(x), weakref.ref(x.untyped_storage())
        del x
        assert (reference() is None) == is_frozen
        y.backward(a)
        references += [reference, weakref.ref(y), weakref.ref(layer.weight)]
    del y, layer
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_plan_follows_overlap_versions_and_numbers(a):
    out, expected = torch.empty_like(a), 2 * a @ a
    plan, version = gm.plan(gm.matmul, a, a, out=out, alpha=2), out._version
    assert plan(a, a, out=out) is out
    assert out._version > version
    assert torch.equal(plan(a, a, out=out, alpha=3), 3 * a @ a)
    assert torch.equal(plan(a, a, out=out), expected)
    assert torch.equal(plan(a, a), expected)
    assert torch.equal(plan(a, a, out=a), expected)
