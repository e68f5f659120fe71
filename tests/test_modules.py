"""gemmery.torch."""

import copy
import pickle

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from gemmery.torch import Experts, GatedMLP, Linear, QuantizedLinear, convert  # noqa: E402


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, weights, retain_graph=True) for each in (ours, theirs))
    )


def maybe_compiled(module, compiled):
    return torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module


@pytest.mark.parametrize(
    ("activation", "function"), [(None, lambda x: x), ("GELU", functional.gelu), (lambda x: x * x, torch.square)]
)
@pytest.mark.parametrize("bias", [True, False])
def test_linear(device, bias, activation, function):
    layer = Linear(16, 24, bias, device, torch.float64, activation=activation)
    x = torch.randn(2, 5, 16, device=device, dtype=torch.float64, requires_grad=True)
    layer.load_state_dict(nn.Linear(16, 24, bias).state_dict())
    assert_same_with_gradients(
        layer(x), function(functional.linear(x, layer.weight, layer.bias)), [x, *layer.parameters()]
    )


def gated(x, gate, up, down):
    return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.mark.parametrize("compiled", [False, True])
def test_gated_mlp(device, compiled):
    layer = GatedMLP(16, 40, device=device, dtype=torch.float64)
    x = torch.randn(2, 5, 16, device=device, dtype=torch.float64, requires_grad=True)
    assert list(layer.state_dict()) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    expected = gated(x, *layer.parameters())
    assert_same_with_gradients(maybe_compiled(layer, compiled)(x), expected, [x, *layer.parameters()])
    with torch.no_grad():
        torch.testing.assert_close(maybe_compiled(pickle.loads(pickle.dumps(layer)), compiled)(x), expected)


def test_gated_mlp_obeys_what_is_done_to_its_layers(device):
    layer, x = GatedMLP(16, 40, device=device, dtype=torch.float64), torch.randn(2, 5, 16, device=device).double()
    layer.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    assert_same_with_gradients(layer(x), 2 * gated(x, *layer.parameters()), list(layer.parameters()))


def routed(x, ids, weights, layer):
    each = torch.stack(
        [gated(x, *gate_up.chunk(2), down) for gate_up, down in zip(layer.gate_up_proj, layer.down_proj, strict=True)],
        dim=-2,
    )
    shares = (ids[..., None] == torch.arange(len(layer.down_proj), device=x.device)) * weights[..., None]
    return (shares.sum(dim=-2)[..., None] * each).sum(dim=-2)


@pytest.mark.parametrize("compiled", [False, True])
def test_experts(device, compiled):
    layer = Experts(5, 16, 24, device=device, dtype=torch.float64)
    x, weights = (torch.randn(2, 9, n, device=device, dtype=torch.float64, requires_grad=True) for n in (16, 3))
    ids = torch.tensor([0, 1, 3, 4, -1, 5, 300], device=device)[torch.randint(7, (2, 9, 3))]  # Expert 2 gets nothing.
    expected = routed(x, ids, weights, layer)
    assert_same_with_gradients(
        maybe_compiled(layer, compiled)(x, ids, weights), expected, [x, weights, *layer.parameters()]
    )
    with torch.no_grad():
        torch.testing.assert_close(maybe_compiled(layer, compiled)(x, ids, weights), expected)


@pytest.mark.parametrize("where", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("gate", [None, lambda g, u: g * g * (u + 1)])
def test_experts_with_biases_and_a_gate_of_their_own(where, gate):
    device = "cuda" if where == "cuda" else "cpu"
    layer = Experts(5, 16, 24, gate=gate, bias=True, device=device, dtype=torch.float64)
    x, weights = (torch.randn(300, n, device=device, dtype=torch.float64, requires_grad=True) for n in (16, 3))
    ids = torch.tensor([0, 1, 3, 4, -1, 5, 2**32], device=device)[torch.randint(7, (300, 3))]
    g, u = (x @ layer.gate_up_proj.mT + layer.gate_up_proj_bias[:, None]).chunk(2, dim=-1)
    each = (gate(g, u) if gate else functional.silu(g) * u) @ layer.down_proj.mT + layer.down_proj_bias[:, None]
    expected = torch.einsum(
        "tk,tke,etd->td", weights, (ids[..., None] == torch.arange(5, device=device)).double(), each
    )
    with gm.device("emulator" if where == "emulator" else "cpu"):
        for _ in range(3):
            assert_same_with_gradients(layer(x, ids, weights), expected, [x, weights, *layer.parameters()])


def test_experts_save_only_x_the_preactivations_and_the_routing():
    layer, x, saved = Experts(4, 64, 32), torch.randn(100, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x, torch.randint(4, (100, 2)), torch.rand(100, 2))
    activations = sum(each.numel() for each in saved) - sum(each.numel() for each in layer.parameters())
    assert activations <= x.numel() + 200 * 2 * 32 + 6 * 200


@pytest.mark.gpu
def test_one_token_takes_experts_four_launches():
    layer, x = (
        Experts(128, 256, 128, device="cuda", dtype=torch.bfloat16),
        torch.randn(1, 256, device="cuda").bfloat16(),
    )
    weights, ids = torch.rand(1, 128, device="cuda").topk(8)
    with torch.no_grad():
        expected = routed(x, ids, weights, layer)
        layer(x, ids, weights)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            found = layer(x, ids, weights)
            torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 4
    torch.testing.assert_close(found.float(), expected, rtol=0.03, atol=0.02)


@pytest.mark.gpu
def test_experts_never_sync_and_give_equal_bits():
    layer, x = Experts(16, 256, 128, device="cuda"), torch.randn(500, 256, device="cuda", requires_grad=True)
    weights, ids = torch.rand(500, 16, device="cuda", requires_grad=True).topk(4)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x, ids, weights)
        return y, *torch.autograd.grad(y, [x, weights, *layer.parameters()], y)

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first[0].float(), routed(x, ids, weights, layer), rtol=0.02, atol=0.01)


def test_experts_load_fused_or_separate_weights():
    each = nn.ModuleDict({"experts": nn.ModuleList(GatedMLP(8, 4) for _ in range(3))})
    model = nn.ModuleDict({"experts": Experts(3, 8, 4)})
    model.load_state_dict(each.state_dict())
    again, x = Experts(3, 8, 4), torch.randn(5, 8)
    again.load_state_dict(model["experts"].state_dict())
    torch.testing.assert_close(again(x, torch.full((5, 1), 2), torch.ones(5, 1)), each["experts"][2](x))
    assert again(x[:0], torch.zeros(0, 2, dtype=torch.long), torch.ones(0, 2)).shape == (0, 8)
    with pytest.raises(gm.ShapeError, match="topk_ids"):
        again(x, torch.zeros(4, 2, dtype=torch.long), torch.ones(4, 2))
    with pytest.raises(gm.DTypeError, match="integers"):
        again(x, torch.ones(5, 2), torch.zeros(5, 2, dtype=torch.long))


@pytest.fixture
def model(device):
    layers = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Sequential(nn.Linear(64, 64, bias=False)), GatedMLP(64, 32)
    ).to(device)
    layers[2][0].weight = layers[0].weight
    return layers


def test_convert_keeps_parameters_ties_and_hooks(model, device):
    x, parameters, seen = torch.randn(7, 64, device=device), list(model.parameters()), []
    expected, keys = model(x), list(model.state_dict())
    model[0].register_forward_hook(lambda *_: seen.append(True))
    assert convert(model) is model
    assert (type(model[0]), type(model[2][0]), list(model.state_dict())) == (Linear, Linear, keys)
    assert all(map(torch.Tensor.is_set_to, parameters, model.parameters()))
    assert model[0].weight is model[2][0].weight
    assert_same_with_gradients(model(x), expected, parameters)
    assert seen


def test_convert_to_fp8(model, device):
    x = torch.randn(3, 7, 64, device=device)
    expected, served = model(x), convert(copy.deepcopy(model), quantize_to="float8_e4m3fn")
    assert type(served[0]) is QuantizedLinear
    assert served[0].weight_bits is served[2][0].weight_bits
    with torch.inference_mode():
        for result in (served(x), served.bfloat16()(x.bfloat16())):
            assert (result - expected).norm() < 0.15 * expected.norm()  # Five layers of 3 mantissa bits.
    found, wanted = (torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (served.float(), model))
    assert (found - wanted).norm() < 0.15 * wanted.norm()
    with pytest.raises(gm.DTypeError, match="float8_e4m3fn"):
        convert(model, quantize_to="float16")


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_layers_refuse_unequal_types_as_pytorch_does(device, needs_gradient):
    x, like = torch.ones(4, 8, device=device), {"device": device, "dtype": torch.bfloat16}
    routing = torch.zeros(4, 1, dtype=torch.int64, device=device), x[:, :1]
    for layer, more in (
        (Linear(8, 8, **like), ()),
        (GatedMLP(8, 16, **like), ()),
        (Experts(2, 8, 16, **like), routing),
    ):
        with torch.set_grad_enabled(needs_gradient):
            with pytest.raises(gm.DTypeError, match=r"the input is torch\.float32 and a weight is torch\.bfloat16"):
                layer(x, *more)
            with torch.autocast(device, torch.bfloat16):
                assert layer(x, *more).dtype == torch.bfloat16
