"""`convert` fuses what is a gated MLP, whatever its names, and nothing else."""

import copy
import inspect
import pickle
from contextlib import ExitStack

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402, N812
from test_module_twins import ATTACHMENTS  # noqa: E402
from torch import nn  # noqa: E402

from gemmery.torch import convert, summary  # noqa: E402


class Block(nn.Module):
    def __init__(self, act=None, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(16, 16, bias) for _ in range(3))
        self.act, self.factor = act or nn.SiLU(), 2

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Misnamed(Block):
    def forward(self, x):
        up = self.gate_proj(x)
        return self.up_proj(up * F.gelu(self.down_proj(x), approximate="tanh"))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.w12, self.w3 = nn.Linear(16, 48, False), nn.Linear(24, 16, False)

    def forward(self, x):
        gate, up = self.w12(x).chunk(2, dim=-1)
        return self.w3(F.silu(gate) * up)


class UpFirst(Joined):
    def forward(self, x):
        up, gate = self.w12(x).chunk(2, dim=-1)
        return self.w3(F.silu(gate) * up)


class Scaled(Block):
    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x)) * self.factor


class Branching(Block):
    def forward(self, x, plain=True):
        gate = self.act(self.gate_proj(x))
        return self.down_proj(gate * self.up_proj(x) if plain else gate)


class Keeping(Block):
    def forward(self, x):
        self.hidden = self.act(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(self.hidden)


class Adding(Block):
    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) + self.up_proj(x))


class OtherSiLU(nn.SiLU):
    def forward(self, x):
        return 2 * x


def assert_alike(ours, plain, x):
    results = [model(x) for model in (ours, plain)]
    torch.testing.assert_close(*results)
    wanted = [[each for each in (x, *model.parameters()) if each.requires_grad] for model in (ours, plain)]
    torch.testing.assert_close(*map(torch.autograd.grad, results, wanted, [results[0].detach()] * 2))


FUSED = [Block, Misnamed, Joined, lambda: Block(nn.GELU()), lambda: Block(nn.ReLU(inplace=True))]
LEFT = [UpFirst, Scaled, Branching, Keeping, Adding, lambda: Block(OtherSiLU()), lambda: Block(bias=True)]


@pytest.mark.parametrize("make", FUSED + LEFT)
def test_what_is_fused(device, make):
    plain = make().to(device, torch.float64)
    ours = convert(convert(copy.deepcopy(plain)))
    assert summary(ours).fused == (make in FUSED)
    assert isinstance(ours, type(plain)) and type(ours).__name__ == type(plain).__name__
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)
    for shape in ((16,), (0, 16), (3, 5, 16)):
        assert_alike(ours, plain, torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True))


@pytest.mark.parametrize("trained", ["gate_proj", "up_proj", "down_proj", "x"])
def test_frozen_parts(device, trained):
    plain = Block().to(device, torch.float64)
    for name, layer in plain.named_children():
        layer.requires_grad_(name == trained)
    x = torch.randn(5, 16, dtype=torch.float64, device=device, requires_grad=trained == "x")
    assert_alike(convert(copy.deepcopy(plain)), plain, x)


def test_a_fused_block_saves_less_than_its_layers():
    x, sizes = torch.randn(64, 16, requires_grad=True), []
    for model in (Block(), convert(Block())):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=saved: kept.setdefault(t.data_ptr(), t), id):
            model(x)
        sizes.append(sum(each.numel() == x.numel() for each in saved.values()))
    assert sizes == [5, 4]


def replace_activation(mlp, stack):
    mlp.act = nn.Tanh()


def hook_activation(mlp, stack):
    mlp.act.register_forward_hook(lambda module, args, result: result + 1)


def replace_block_forward(mlp, stack):
    stack.callback(setattr, Block, "forward", Block.forward)
    Block.forward = Adding.forward


@pytest.mark.parametrize("change", [replace_activation, hook_activation, replace_block_forward, *ATTACHMENTS.values()])
def test_a_later_change_is_followed(change):
    plain, x, results = Block(), torch.randn(5, 16), []
    for model in (convert(copy.deepcopy(plain)), plain):
        for _ in range(4):
            model(x)
        torch.manual_seed(0)
        with ExitStack() as stack:
            change(model, stack)
            results.append(model(x))
    torch.testing.assert_close(*results)


def test_a_fused_block_is_copied_traced_and_called_by_name():
    plain, x = Block(), torch.randn(5, 16)
    ours = pickle.loads(pickle.dumps(copy.deepcopy(convert(copy.deepcopy(plain)))))
    assert summary(ours).fused == 1
    exported = torch.export.export(ours, (x,)).module()
    for found in (ours(x), ours(x=x), torch.fx.symbolic_trace(ours)(x), exported(x)):
        torch.testing.assert_close(found, plain(x))
    assert_alike(exported, plain, x)
    assert_alike(torch.compile(ours, backend="aot_eager", fullgraph=True), plain, x)
    assert ours.to("meta")(x.to("meta")).shape == x.shape


def test_a_skipped_layer_keeps_its_block_unfused():
    assert summary(convert(Block(), skip="up_proj")).fused == 0
