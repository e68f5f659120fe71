"""Whole layers in bf16, beside eager and compiled PyTorch. Each is timed as a loop calls it, unless it says "graph"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy, silu

import gemmery as gm
from gemmery.cli.benchmark import peers
from gemmery.cli.benchmark.run import CONTROL, OURS, TOLERANCES, Result
from gemmery.runtime.cuda.timing import Replay, race
from gemmery.torch import Experts, GatedMLP, linear_cross_entropy

_ON_GPU: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
WIDTH, HIDDEN, TOP, EXPERTS = 2048, 768, 8, 128
WARM_UP = 3

Step = Callable[[], list[Any]]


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


def measure(name: str, flops: float, steps: dict[str, Step], in_graph: bool = False, calls: int = 1) -> Result:
    """The first step is the reference. Each holds so many `calls`."""
    peers.release_memory()
    steps = steps | {CONTROL: next(iter(steps.values()))}
    error, stream = max(map(peers.relative_error, steps[OURS](), steps[CONTROL]())), torch.cuda.current_stream()
    for step in [*steps.values()] * WARM_UP:
        step()
    times = race(
        {name: peers.capture([run]) if in_graph else Replay(run, 1, stream.cuda_stream) for name, run in steps.items()}
    )
    times = {name: time / calls for name, time in times.items()}
    name += ", graph" * in_graph
    result = Result(name, "several", error, error <= TOLERANCES[2], times[OURS], flops / times[OURS] / 1e6)
    result.compare(times)
    return result


def _training(ours: Callable[[], Any], plain: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Step]:
    """Forward and backward. `plain` takes the inputs."""
    upstream, learning = torch.randn_like(ours()), [each for each in inputs if each.requires_grad]

    def step(forward: Callable[[], Any]) -> list[Any]:
        result = forward()
        return [result.detach(), *torch.autograd.grad(result, learning, upstream)]

    forwards = {
        "eager": partial(plain, *inputs),
        "torch.compile": partial(torch.compile(plain, dynamic=False), *inputs),
    }
    return {name: partial(step, forward) for name, forward in (forwards | {OURS: ours}).items()}


def gated_mlp(tokens: int = 8192, width: int = 4096, hidden: int = 14336) -> Result:
    x, layer = torch.randn(tokens, width, **_ON_GPU, requires_grad=True), GatedMLP(width, hidden, **_ON_GPU)
    steps = _training(lambda: layer(x), _plain_mlp, [x, *layer.parameters()])
    return measure(f"gated MLP: {tokens} tokens, {width} wide, {hidden} hidden", 18 * tokens * width * hidden, steps)


def _routed(tokens: int) -> list[Any]:
    weights, ids = torch.randn(tokens, EXPERTS, device="cuda").softmax(dim=1).topk(TOP)
    return [torch.randn(tokens, WIDTH, **_ON_GPU), ids, weights]


def experts(tokens: int) -> Result:
    (x, ids, weights), layer = _routed(tokens), Experts(EXPERTS, WIDTH, HIDDEN, **_ON_GPU)
    inputs = x.requires_grad_(), ids, weights.requires_grad_()
    steps = _training(lambda: layer(*inputs), _plain_experts, [*inputs, *layer.parameters()])
    return measure(f"experts: {tokens} tokens", 18 * tokens * TOP * WIDTH * HIDDEN, steps, in_graph=True)


@torch.no_grad()  # type: ignore[untyped-decorator]
def decoding_experts(in_graph: bool) -> Result:
    """The tokens take turns, so that no expert stays in the cache."""
    tokens, layer = [_routed(1) for _ in range(16)], Experts(EXPERTS, WIDTH, HIDDEN, **_ON_GPU)
    weights = list(layer.parameters())
    steps = {"eager": lambda: [_plain_experts(*x, *weights) for x in tokens], OURS: lambda: [layer(*x) for x in tokens]}
    return measure("experts: 1 token, forward", 6 * TOP * WIDTH * HIDDEN, steps, in_graph, len(tokens))


def _plain_loss(x: Any, weight: Any, target: Any) -> Any:
    return cross_entropy((x @ weight.T).float(), target)


def loss(tokens: int, width: int, classes: int) -> Result:
    x, weight = torch.randn(tokens, width, **_ON_GPU), torch.randn(classes, width, **_ON_GPU) / width**0.5
    inputs = x.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (tokens,), device="cuda")
    steps = _training(partial(linear_cross_entropy, *inputs), _plain_loss, inputs)
    return measure(f"loss: {tokens}x{width}x{classes}", 6 * tokens * width * classes, steps)


def nearest_centres(points: int = 1 << 20, centres: int = 1024, width: int = 64) -> Result:
    """Each point lies close to a centre, so that the peer's bf16 distances find the same one."""
    means = torch.randn(centres, width, **_ON_GPU)
    x = means[torch.randint(centres, (points,))] + torch.randn(points, width, **_ON_GPU) / 8
    half = means.square().sum(dim=1) / 2
    steps = {
        "eager": lambda: [torch.addmm(half, x, means.T, alpha=-1).argmin(dim=1)],
        OURS: lambda: [gm.matmul(x, means.T, epilogue=lambda s, h: gm.reduce.argmin(h - s), args=(half,))],
    }
    return measure(f"nearest of {centres} centres: {points} points of {width}", 2 * points * centres * width, steps)


CASES: list[Callable[[], Result]] = [
    gated_mlp,
    *(partial(experts, tokens) for tokens in (4096, 32768)),
    *(partial(decoding_experts, in_graph) for in_graph in (True, False)),
    partial(loss, 8192, 4096, 128256),
    partial(loss, 16384, 1024, 151936),
    nearest_centres,
]
