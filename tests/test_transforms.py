"""Second derivatives, forward mode and torch.func, against finite differences and PyTorch's own layers."""

import copy

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
from test_autograd import PRODUCTS, leaves  # noqa: E402
from test_module_twins import PlainMLP  # noqa: E402
from torch import func, nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.autograd import functional as autograd  # noqa: E402

from gemmery.torch import Experts, GatedMLP, Linear, convert  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_in_forward_mode_in_batches_and_twice(device, name):
    function, *shapes = PRODUCTS[name]
    inputs, options = leaves(device, *shapes), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("name", PRODUCTS)
def test_vmap_of_every_product_over_each_input(device, name):
    function, *shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    for index, tensor in enumerate(inputs):

        def of_one(value, index=index):
            results = function(*inputs[:index], value, *inputs[index + 1 :])
            return torch.cat([each.flatten() for each in torch.utils._pytree.tree_leaves(results)])

        values = [tensor, tensor / 2]
        found = func.vmap(of_one, in_dims=-1)(torch.stack(values, dim=-1))
        torch.testing.assert_close(found, torch.stack([*map(of_one, values)]))


class PlainExperts(Experts):
    def forward(self, x, ids, weights):
        gate, up = torch.einsum("...d,...khd->...kh", x, self.gate_up_proj[ids]).chunk(2, dim=-1)
        return torch.einsum("...kh,...kdh,...k->...d", nn.functional.silu(gate) * up, self.down_proj[ids], weights)


class Routed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 3), kind(3, 16, 4)

    def forward(self, x):
        weights, ids = self.router(x).softmax(dim=-1).topk(2)
        return self.experts(x, ids, weights)


def twins(kind, device):
    plain = {
        "linear": lambda: nn.Sequential(nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 4), nn.GELU()),
        "converted": lambda: PlainMLP(nn.SiLU()),
        "gated": PlainMLP,
        "experts": lambda: Routed(PlainExperts),
    }[kind]()
    ours = {
        "linear": lambda: nn.Sequential(
            Linear(16, 5, activation="relu"), nn.Identity(), Linear(5, 4, activation="gelu")
        ),
        "converted": lambda: convert(copy.deepcopy(plain)),
        "gated": lambda: GatedMLP(16, 40),
        "experts": lambda: Routed(Experts),
    }[kind]()
    ours.load_state_dict(plain.state_dict())
    return [model.to(device, torch.float64) for model in (ours, plain)]


def loss_of(model):
    return lambda x: model(x).square().sum()


def penalty(model, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(
        loss_of(model)(model(x) if model(x).shape == x.shape else x), x, create_graph=True
    )
    return torch.autograd.grad(gradient.square().sum(), list(model.parameters()))


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


def per_sample_gradients(model, x):
    gradient = func.grad(lambda weights, row: func.functional_call(model, weights, row).square().sum())
    return list(func.vmap(gradient, in_dims=(None, 0))(dict(model.named_parameters()), x).values())


def ensemble(model, x):
    weights = {name: torch.stack([each, each / 2]) for name, each in model.named_parameters()}
    return func.vmap(lambda own: func.functional_call(model, own, x))(weights)


def mapped_backward_pass(model, x):
    y = model(x := x.clone().requires_grad_())
    return func.vmap(lambda scale: torch.autograd.grad(y, x, scale * y.detach()))(x[0, :2].detach())


TRANSFORMS = {
    "penalty": penalty,
    "dual": dual,
    "per-sample gradients": per_sample_gradients,
    "ensemble": ensemble,
    "vjp": lambda model, x: func.vjp(model, x)[1](model(x).detach()),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "hessian": lambda model, x: func.hessian(loss_of(model))(x[0]),
    "jacfwd twice": lambda model, x: func.jacfwd(func.jacfwd(loss_of(model)))(x[0]),
    "grad of jvp": lambda model, x: func.grad(lambda y: func.jvp(loss_of(model), (y,), (x,))[1])(x),
    "vectorised Jacobian": lambda model, x: autograd.jacobian(model, x, vectorize=True),
    "vectorised Hessian": lambda model, x: autograd.hessian(loss_of(model), x[0], vectorize=True),
    "mapped backward pass": mapped_backward_pass,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["linear", "converted", "experts"])
def test_layers_give_pytorchs_values(device, kind, transform):
    x = torch.randn(2, 16, dtype=torch.float64, device=device)
    torch.testing.assert_close(*(TRANSFORMS[transform](model, x) for model in twins(kind, device)))


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_transforms_inside_torch_compile(device, transform):
    x = torch.randn(2, 16, dtype=torch.float64, device=device)
    ours, plain = (
        {
            "grad": func.grad(loss_of(model)),
            "vmap": func.vmap(model),
            "jvp": lambda x, model=model: func.jvp(model, (x,), (x.flip(0),))[1],
        }[transform]
        for model in twins("gated", device)
    )
    torch.testing.assert_close(torch.compile(ours, backend="aot_eager")(x), plain(x))


def test_a_second_derivative_under_a_dispatch_mode_and_in_a_checkpoint(device):
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.randn(2, 16, dtype=torch.float64, device=device)
    for kind in ("linear", "gated"):
        ours, plain = twins(kind, device)
        with FlopCounterMode(display=False):
            y = x.clone().requires_grad_() * 1
            found = torch.autograd.grad(loss_of(ours)(y), y, create_graph=True)[0]
        torch.testing.assert_close(
            torch.autograd.grad(found.sum(), y)[0], autograd.hessian(loss_of(plain), x).sum((0, 1))
        )
        hessian = autograd.hessian(lambda y, ours=ours: checkpoint(loss_of(ours), y, use_reentrant=False), x[0])
        torch.testing.assert_close(hessian, autograd.hessian(loss_of(plain), x[0]))


def test_out_and_plans_refuse_a_tangent(device):
    a = torch.ones(8, 8, device=device)
    plan = gm.plan(gm.matmul, a, a)
    for call in (lambda x: gm.matmul(x, a, out=torch.empty_like(a)), lambda x: plan(x, a), gm.quantize):
        with forward_ad.dual_level(), pytest.raises(gm.ConfigError, match="gradient"):
            call(forward_ad.make_dual(a.clone(), a))
