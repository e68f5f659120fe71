"""Whole layers in bf16, forward and backward, beside eager and compiled PyTorch.

A step takes milliseconds, so it runs as in a training loop, with no graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import silu

from gemmery.cli.benchmark import peers
from gemmery.cli.benchmark.run import CONTROL, OURS, TOLERANCES, Result
from gemmery.runtime.cuda.timing import Replay, race
from gemmery.torch import Experts, GatedMLP

_ON_GPU: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}


def _plain_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def _plain_experts(x: Any, ids: Any, weights: Any, gate_up: Any, down: Any) -> Any:
    keys, order = ids.flatten().to(torch.uint8).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    ends = torch.searchsorted(
        keys, torch.arange(len(down), device=x.device, dtype=keys.dtype), right=True, out_int32=True
    )
    gate, up = torch._grouped_mm(x.index_select(0, order // ids.shape[1]), gate_up.mT, ends).chunk(2, dim=1)
    hidden = silu(gate) * up * weights.flatten().index_select(0, order)[:, None].to(x.dtype)
    return torch._grouped_mm(hidden, down.mT, ends).index_select(0, places).view(*ids.shape, -1).sum(dim=1)


def _measure(name: str, flops: float, layer: Any, plain: Callable[..., Any], inputs: Sequence[Any]) -> Result:
    peers.release_memory()
    weights, upstream = list(layer.parameters()), torch.randn_like(inputs[0])

    def step(forward: Callable[..., Any], *arguments: Any) -> list[Any]:
        result = forward(*arguments)
        return [
            result.detach(),
            *torch.autograd.grad(result, [x for x in (*inputs, *weights) if x.requires_grad], upstream),
        ]

    eager, compiled = (functools.partial(step, forward, *inputs, *weights) for forward in (plain, torch.compile(plain)))
    steps = {"eager": eager, "torch.compile": compiled, CONTROL: eager, OURS: functools.partial(step, layer, *inputs)}
    error = max(map(peers.relative_error, steps[OURS](), eager()))
    times = race({name: Replay(run, 1, torch.cuda.current_stream().cuda_stream) for name, run in steps.items()})
    result = Result(name, type(layer).__name__, error, error <= TOLERANCES[2], times[OURS], flops / times[OURS] / 1e6)
    result.compare(times)
    return result


def gated_mlp(tokens: int = 8192, width: int = 4096, hidden: int = 14336) -> Result:
    x = torch.randn(tokens, width, **_ON_GPU, requires_grad=True)
    name = f"gated MLP: {tokens} tokens, {width} wide, {hidden} hidden"
    return _measure(name, 18 * tokens * width * hidden, GatedMLP(width, hidden, **_ON_GPU), _plain_mlp, [x])


def experts(tokens: int = 4096, width: int = 2048, hidden: int = 768, top: int = 8, count: int = 128) -> Result:
    x = torch.randn(tokens, width, **_ON_GPU, requires_grad=True)
    weights, ids = torch.randn(tokens, count, device="cuda").softmax(dim=1).topk(top)
    name = f"experts: {tokens} tokens, {width} wide, {hidden} hidden, top {top} of {count}"
    layer = Experts(count, width, hidden, **_ON_GPU)
    return _measure(name, 18 * tokens * top * width * hidden, layer, _plain_experts, [x, ids, weights.requires_grad_()])
