"""Training in block-scaled fp8, in plain PyTorch with f64 sums."""

import torch
from torch.nn import functional


def rounded(x, rows=1, columns=128):
    """The values that a matrix has after its blocks are scaled to e4m3's range and rounded."""
    (m, n), x = x.shape, x.detach().float()
    blocks = functional.pad(x, (0, -n % columns, 0, -m % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    largest = blocks.abs().amax(dim=(1, 3), keepdim=True)
    scale = torch.where(largest == 0, 1, (largest.double() / 448).float())
    codes = (blocks.double() / scale).float().to(torch.float8_e4m3fn)
    return (codes.double() * scale).flatten(2).flatten(0, 1)[:m, :n]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight, 128).T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return rounded(dy) @ rounded(weight, 128), rounded(dy.T) @ rounded(x.T).T


def linear(x, weight, bias=0):
    return _Product.apply(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], len(weight)) + bias


class _Gate(torch.autograd.Function):
    """Everything passes through bf16, and the derivative is taken at pre-activations in fp8."""

    @staticmethod
    def forward(ctx, gate, g, u, share):
        ctx.gate, g, u = gate, g.bfloat16().double(), u.bfloat16().double()
        ctx.save_for_backward(rounded(g), rounded(u), share)
        return (gate(g, u) * share).bfloat16().double()

    @staticmethod
    def backward(ctx, dh):
        g, u, share = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            dg, du, of_share = torch.autograd.grad(ctx.gate(g, u) * share, (g, u, share), dh.bfloat16().double())
        return None, dg.bfloat16().double(), du.bfloat16().double(), of_share


def swiglu(g, u):
    return functional.silu(g) * u


def mlp(x, gate, up, down, function=swiglu, share=None):
    share = x.new_ones(len(x), 1) if share is None else share
    return linear(_Gate.apply(function, linear(x, gate), linear(x, up), share), down)


def experts(x, ids, weights, gate_up, down, *biases, function=swiglu):
    total = 0 * (x + weights.sum() + gate_up.sum() + down.sum())
    for expert in range(len(down)):
        tokens, choices = torch.nonzero(ids == expert, as_tuple=True)
        if not len(tokens):
            continue
        share = weights[tokens, choices, None]
        if biases:
            both = through_bf16(linear(x[tokens], gate_up[expert], biases[0][expert]))
            hidden = through_bf16(function(*both.chunk(2, 1)))
            rows = through_bf16(linear(hidden, down[expert], biases[1][expert])) * share
        else:
            rows = mlp(x[tokens], *gate_up[expert].chunk(2), down[expert], function, share)
        total = total.index_add(0, tokens, rows)
    return total


def through_bf16(x):
    """Its gradient is rounded too."""
    return x.bfloat16().double()
