"""Eager calls through each interface that users call, beside what they would call otherwise."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import gemmery as gm
from gemmery.cli.benchmark.peers import relative_error
from gemmery.cli.benchmark.programs import ROUNDS, WARM_UP, Comparison, compare
from gemmery.cli.benchmark.run import TOLERANCES
from gemmery.torch import convert

CALLS, FEW_CALLS = 200, 20
BACKWARD = ", forward and backward"
GRAM_SHAPES = ((256, 640), (3000, 5000), (6144, 2304))


def _pair(
    case: str, ours: Callable[[], Any], name: str, peer: Callable[[], Any], calls: int, target: float
) -> Comparison:
    results = [each if isinstance(each, list | tuple) else [each] for each in (ours(), peer())]
    found, expected = (list(map(torch.as_tensor, each)) for each in results)
    right = relative_error(found, expected) <= TOLERANCES[2 if "autocast" in case else found[0].itemsize]
    return compare(case, ours, {name: peer}, calls, target, right)


def linear_layers(device: str, width: int = 1024) -> Iterator[Comparison]:
    for trains in (False, True):
        for kind in ("plain", "bias", "autocast"):
            dtype = torch.float32 if kind == "autocast" else torch.bfloat16
            stock = torch.nn.Linear(width, width, kind != "plain", device, dtype)
            x = torch.randn(16, width, device=device, dtype=dtype, requires_grad=trains)
            runs = [
                _step(layer, x) if trains else partial(layer, x) for layer in (convert(copy.deepcopy(stock)), stock)
            ]
            case = f"Linear, 16 tokens, {kind}" + BACKWARD * trains
            # A training step enters autocast anew, and so casts the weight again.
            with torch.set_grad_enabled(trains), torch.autocast(device, torch.bfloat16, kind == "autocast", not trains):
                found = _pair(case, runs[0], "nn.Linear", runs[1], CALLS, 0.9 if trains else 1.0)
            yield found


def _step(layer: Any, x: Any) -> Callable[[], Any]:
    inputs, upstream = [x, *layer.parameters()], x.detach().bfloat16()
    return lambda: torch.autograd.grad(layer(x), inputs, upstream)


def compiled_layers(device: str, width: int = 1024, depths: Sequence[int] = (1, 8)) -> Iterator[Comparison]:
    for depth, trains in itertools.product(depths, (False, True)):
        stock = torch.nn.Sequential(*(torch.nn.Linear(width, width, False) for _ in range(depth)))
        stock, x = stock.to(device, torch.bfloat16), torch.randn(16, width, device=device, dtype=torch.bfloat16)
        torch.compiler.reset()
        models = [torch.compile(each, fullgraph=True) for each in (convert(copy.deepcopy(stock)), stock)]
        ours, peer = (_step(each, x.requires_grad_()) if trains else partial(each, x) for each in models)
        with torch.set_grad_enabled(trains):
            case = f"{depth} Linear under torch.compile, 16 tokens" + BACKWARD * trains
            found = _pair(case, ours, "nn.Linear", peer, CALLS // depth, 0.9)
        yield found


def products(device: str, width: int = 1024) -> Iterator[Comparison]:
    x, w = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((16, width), (width, width)))
    a, b, ends = gm.quantize(x), gm.quantize(w).mT, torch.tensor([4, 4, 12, 16], device=device, dtype=torch.int32)
    scaled = partial(torch._scaled_mm, a.values, b.values, a.scale, b.scale, out_dtype=torch.bfloat16)
    yield _pair("A Scaled product", partial(gm.matmul, a, b), "_scaled_mm", scaled, CALLS, 1.0)
    experts = w.view(4, -1, width).mT
    ours, peer = (partial(product, x, experts, ends) for product in (gm.ragged_matmul, torch._grouped_mm))
    yield _pair("A ragged product", ours, "_grouped_mm", peer, CALLS, 1.0)


def symmetric_products(device: str, shapes: Sequence[tuple[int, int]] = GRAM_SHAPES) -> Iterator[Comparison]:
    def gram(product: Callable[..., Any], x: Any, upstream: Any) -> Any:
        result = product(x, x.mT)
        return torch.autograd.grad(result, x, upstream) if x.requires_grad else result

    for (rows, k), trains in itertools.product(shapes, (False, True)):
        x = torch.randn(rows, k, device=device, dtype=torch.bfloat16, requires_grad=trains)
        upstream = torch.randn(rows, rows, device=device, dtype=torch.bfloat16)
        ours, peer = (partial(gram, product, x, upstream) for product in (gm.matmul, torch.matmul))
        yield _pair(f"x @ x.T, {rows}x{k}" + BACKWARD * trains, ours, "cuBLAS", peer, FEW_CALLS, 1.0)


def frozen_layers(device: str, n: int = 11008, k: int = 4096) -> Iterator[Comparison]:
    """As under adapters, where only the input has a gradient. The peer holds the same values in bf16."""

    def step(layer: Any, x: Any, upstream: Any) -> Any:
        return torch.autograd.grad(layer(x), x, upstream)

    for format in ("int4", "mxfp4"):
        stock = torch.nn.Linear(k, n, False, device, torch.bfloat16).requires_grad_(False)
        own = convert(copy.deepcopy(stock), quantize_to=format)
        stock.weight.copy_(own.weight)
        for tokens in (16, 3000):
            x = torch.randn(tokens, k, device=device, dtype=torch.bfloat16, requires_grad=True)
            upstream = torch.randn(tokens, n, device=device, dtype=torch.bfloat16)
            ours, peer = (partial(step, layer, x, upstream) for layer in (own, stock))
            yield _pair(f"{format} Linear, {tokens} tokens{BACKWARD}", ours, "nn.Linear", peer, FEW_CALLS, 0.9)


def new_shapes(device: str, width: int = 1024, members: int = 500) -> Iterator[Comparison]:
    """No shape comes twice, to us or to the peer and its control."""
    random, calls = np.random.default_rng(0), 50
    x, w = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((4096, width), (width, width)))
    if device == "cuda":
        gm.precompile(gm.matmul, x, w.mT, rows=range(8, len(x) + 1, 8))
    rows = [x[:m] for m in random.permutation(len(x)).tolist() if m % 8]
    for_us, for_peer, b = iter(rows), iter(rows), w.mT
    ours, peer = lambda: gm.matmul(next(for_us), b), lambda: next(for_peer) @ b
    yield _pair("A new M on each call", ours, "cuBLAS", peer, calls, 3.0)

    pool = torch.randn(96 * 96, device=device, dtype=torch.float64)
    sizes = random.integers(4, 97, (2 * (1 + WARM_UP + ROUNDS), members, 3)).tolist()
    groups = [
        ([pool[: m * k].view(m, k) for m, _, k in own], [pool[: k * n].view(k, n) for _, n, k in own]) for own in sizes
    ]
    to_group, to_loop = iter(groups), iter(groups)
    ours, peer = lambda: gm.grouped_matmul(*next(to_group)), lambda: list(map(torch.matmul, *next(to_loop)))
    yield _pair(f"{members} small f64 problems of new shapes", ours, "a loop", peer, 1, 2.0)


def host_arrays(width: int = 1024) -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 8, 8))
    yield _pair("Host arrays, 8x8", partial(gm.matmul, a, b), "NumPy", partial(np.matmul, a, b), CALLS, 0.15)
    group = list(zip(*(random.standard_normal((2, m, m)) for m in random.integers(4, 33, 1000)), strict=True))
    ours, loop = partial(gm.grouped_matmul, *group), lambda: list(map(np.matmul, *group))
    yield _pair("Host arrays, 1000 small members", ours, "NumPy", loop, 1, 0.5)
    if find_spec("scipy"):
        from scipy.special import erf

        x, w = random.standard_normal((2, width, width), np.float32) / np.float32(width**0.25)

        def gelu() -> Any:
            y = x @ w
            return 0.5 * y * (1 + erf(y * 0.5**0.5))

        yield _pair("Host arrays, with gelu", partial(gm.matmul, x, w, epilogue=gm.ops.gelu), "SciPy", gelu, 1, 0.8)


def jax_programs(targets: dict[int, float]) -> Iterator[Comparison]:
    """By the side of the matrices."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def program(product: Callable[..., Any], x: Any, weights: list[Any]) -> Any:
        for w in weights:
            x = product(x, w.T)
        return x

    for side, target in targets.items():
        x, *weights = (jax.random.normal(jax.random.key(0), (9, side, side)) / side**0.5).astype("bfloat16")
        ours, peer = (partial(jax.jit(partial(program, each)), x, weights) for each in (gm.matmul, jax.numpy.matmul))
        found, expected = (torch.tensor(np.asarray(each(), np.float32)) for each in (ours, peer))
        runs = [lambda run=run: run().block_until_ready() for run in (ours, peer)]
        case, right = f"JAX jit, eight of x @ w.T, {side}x{side}", relative_error(found, expected) <= 2 * TOLERANCES[2]
        yield compare(case, runs[0], {"jnp.matmul": runs[1]}, 10, target, right)


def everything() -> Iterator[Comparison]:
    for cases in (linear_layers, compiled_layers, products, symmetric_products, frozen_layers, new_shapes):
        yield from cases("cuda")
    yield from host_arrays()
    if find_spec("jax"):
        yield from jax_programs({4096: 1.0, 128: 0.6})
