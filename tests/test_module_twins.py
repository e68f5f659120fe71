"""Modules against their plain PyTorch twins, under hooks, adapters and offloading."""

import copy
import functools
from contextlib import ExitStack

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.modules import module as modules  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmery.torch import Experts, GatedMLP, Linear, convert  # noqa: E402


class PlainMLP(nn.Module):
    def __init__(self, activation=nn.functional.silu):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 40, bias=False), nn.Linear(16, 40, bias=False)
        self.down_proj, self.activation = nn.Linear(40, 16, bias=False), activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def twins(kind, device):
    plain = PlainMLP().to(device, torch.float64)
    ours = convert(copy.deepcopy(plain)) if kind == "converted" else GatedMLP(16, 40, device=device).double()
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def flops(function):
    """In all, and of gemmery's products."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops(), counter.get_flop_counts()["Global"].get(torch.ops.gemmery.product, 0)


def replace_forward(mlp, stack):
    mlp.up_proj.forward = functools.partial(lambda forward, x: 2 * forward(x), mlp.up_proj.forward)


def replace_class_forward(mlp, stack):
    kind = type(mlp.up_proj)
    stack.callback(setattr, kind, "forward", forward := kind.forward)
    kind.forward = lambda self, x: 2 * forward(self, x)


def add_lora(mlp, stack):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, mlp)


def of_layers(change):
    return lambda layer, *values: change(*values) if isinstance(layer, nn.Linear) else None


ATTACHMENTS = {
    "nothing": lambda mlp, stack: None,
    "forward hook": lambda mlp, stack: mlp.gate_proj.register_forward_hook(lambda _, x, y: y + 1),
    "pre-hook": lambda mlp, stack: mlp.down_proj.register_forward_pre_hook(lambda _, x: (x[0].sin(),)),
    "backward hook": lambda mlp, stack: mlp.up_proj.register_full_backward_hook(lambda _, dx, dy: (3 * dx[0],)),
    "global hook": lambda mlp, stack: stack.enter_context(
        modules.register_module_forward_hook(of_layers(lambda x, y: 2 * y))
    ),
    "global pre-hook": lambda mlp, stack: stack.enter_context(
        modules.register_module_forward_pre_hook(of_layers(lambda x: (x[0] + 1,)))
    ),
    "global backward pre-hook": lambda mlp, stack: stack.enter_context(
        modules.register_module_full_backward_pre_hook(of_layers(lambda dy: (2 * dy[0],)))
    ),
    "instance forward": replace_forward,
    "class forward": replace_class_forward,
    "bias": lambda mlp, stack: setattr(mlp.down_proj, "bias", nn.Parameter(mlp.down_proj.weight[:, 0].detach() + 1)),
    "parametrisation": lambda mlp, stack: parametrizations.weight_norm(mlp.up_proj),
    "pruning": lambda mlp, stack: prune.l1_unstructured(mlp.gate_proj, "weight", 0.5),
    "lora": add_lora,
}


@pytest.mark.parametrize("kind", ["converted", "gated"])
@pytest.mark.parametrize("name", ATTACHMENTS)
def test_what_is_attached_is_honoured(device, kind, name):
    x, found = torch.randn(5, 16, device=device, dtype=torch.float64, requires_grad=True), []
    for mlp in twins(kind, device):
        with ExitStack() as stack:
            torch.manual_seed(1)
            ATTACHMENTS[name](mlp, stack)
            y = mlp(x)
            found.append(
                (y, torch.autograd.grad(y.square().sum(), [x, *(p for p in mlp.parameters() if p.requires_grad)]))
            )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["converted", "gated"])
def test_work_is_counted_as_in_the_twin(device, kind):
    x = torch.randn(5, 16, device=device, dtype=torch.float64, requires_grad=True)
    (total, ours), (expected, _) = (flops(lambda mlp=mlp: mlp(x).sum().backward()) for mlp in twins(kind, device))
    assert total == ours == expected > 0


def wrap_in_closures(model, device, folder):
    def wrapped(forward):
        return lambda x: forward(x)

    for layer in model.children():
        layer.forward = wrapped(layer.forward)


def hook(model, device, folder):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.attach_align_device_hook(model, execution_device=device)


OFFLOADS = {
    "closures": wrap_in_closures,
    "hooks": hook,
    "cpu": lambda model, device, folder: pytest.importorskip("accelerate").cpu_offload(model, device),
    "disk": lambda model, device, folder: pytest.importorskip("accelerate").disk_offload(model, folder, device),
}


@pytest.mark.parametrize("quantize_to", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("name", OFFLOADS)
@torch.no_grad()
def test_conversion_takes_under_wrappers_and_offloading(device, name, quantize_to, tmp_path):
    model, x = PlainMLP().to(device), torch.randn(5, 16, device=device)
    expected = convert(copy.deepcopy(model), quantize_to=quantize_to)(x)
    OFFLOADS[name](model, device, tmp_path)
    convert(model, quantize_to=quantize_to)
    for _ in range(2):
        assert torch.equal(model(x), expected)
    total, ours = flops(lambda: model(x))
    assert total == ours > 0


def test_an_offloaded_gated_mlp(device):
    (ours, plain), x = twins("gated", device), torch.randn(5, 16, device=device, dtype=torch.float64)
    torch.testing.assert_close(pytest.importorskip("accelerate").cpu_offload(ours, device)(x), plain(x))


def test_an_adapter_merges_equally_or_is_refused():
    peft = pytest.importorskip("peft")
    config, x = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), torch.randn(5, 16)
    with pytest.raises(gm.ConfigError, match="fused activation"):
        peft.get_peft_model(nn.Sequential(Linear(16, 8, activation="relu")), config)
    model = peft.get_peft_model(nn.Sequential(Linear(16, 8), nn.ReLU()), config)
    torch.testing.assert_close(model(x), model.merge_and_unload()(x))


@pytest.mark.parametrize("kind", ["linear", "gated", "experts"])
def test_a_compiled_second_derivative_never_vanishes(device, kind):
    routing = torch.zeros(1, 1, dtype=torch.long, device=device), torch.ones(1, 1, device=device)
    layer, more = {
        "linear": (Linear(4, 4, activation="tanh"), ()),
        "gated": (GatedMLP(4, 8), ()),
        "experts": (Experts(2, 4, 8), routing),
    }[kind]
    layer, x = layer.to(device), torch.randn(1, 4, device=device, requires_grad=True)
    y = torch.compile(layer, backend="aot_eager")(x, *more).sum()
    with pytest.raises(RuntimeError, match="double backward"):
        (y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()).backward()


def test_a_custom_gate_is_differentiated_at_unrounded_sums(device):
    layer = GatedMLP(128, 1, activation=gm.ops.sqrt, device=device, dtype=torch.float16)
    for weight, value in zip(layer.parameters(), (24, 2.0**-12, 1), strict=True):
        nn.init.constant_(weight, value)
    layer(torch.full((1, 128), 24.0, device=device, dtype=torch.float16))[0, 0].backward()
    assert layer.gate_proj.weight.grad.unique().item() == pytest.approx(0.0442 * 0.75, rel=2e-3)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_ids_of_any_integer_type_route_alike(device, dtype):
    layer, x, weights = (
        Experts(256, 8, 4, device=device),
        torch.randn(3, 8, device=device),
        torch.ones(3, 2, device=device),
    )
    ids = torch.tensor([[0, 127], [5, 255], [200, 1]], device=device).clamp(
        max=min(255, torch.iinfo(getattr(torch, dtype)).max)
    )
    expected = layer(x, ids, weights)
    assert expected.all()
    assert torch.equal(layer(x, ids.to(getattr(torch, dtype)), weights), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_fp8_layer_under_autocast_gives_the_twins_type(device, dtype):
    plain, x = nn.Linear(16, 8, device=device), torch.randn(3, 16, device=device, dtype=dtype)
    ours = convert(copy.deepcopy(plain), quantize_to="e4m3")
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert ours(x).dtype == plain(x).dtype == torch.bfloat16
