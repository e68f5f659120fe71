"""transformers' own models, randomly initialised in bf16, converted beside stock. The two share their parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from gemmery.cli.benchmark.peers import capture, relative_error
from gemmery.cli.benchmark.programs import Comparison, compare, peak_bytes
from gemmery.torch import convert

TOLERANCE = 0.05
"""Of the logits' norm. Roundings add up over the layers, and may send a token to another expert."""
LOSS_TOLERANCE = 0.005
FP8, FP8_TOLERANCE = "float8_e4m3fn", 0.4
"""Of the logits' norm. Four random Llama layers amplify fp8's roundings to 0.25, and unrelated logits give 1.4."""
NEW_TOKENS, CACHE_LENGTH = 16, 256


class Model(NamedTuple):
    family: str
    sizes: dict[str, int]
    jobs: dict[str, tuple[tuple[int, int], float]]
    """Each with the shape of its input, and its target."""
    experts: tuple[str | None, ...] = (None,)
    """Stock's implementations, of which the fastest counts."""
    training_targets: tuple[float, ...] = ()
    """With fuse_loss, and with train_in too."""
    quantize_to: str = "int4"
    skip: tuple[str, ...] = ("lm_head",)
    """These two are for QUANTIZED_MODELS."""


_LLAMA = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
_DECODER_JOBS = {"train": ((2, 2048), 1.03), "prefill": ((1, 4096), 1.04), "generate": ((1, 16), 1.0)}
MODELS = {
    "Llama-3-8B, 4 layers": Model(
        "llama",
        {**_LLAMA, "num_hidden_layers": 4},
        _DECODER_JOBS,
        training_targets=(1.12, 1.28),
    ),
    "Qwen3-30B-A3B, 2 layers": Model(
        "qwen3_moe", {"num_hidden_layers": 2, "head_dim": 128}, _DECODER_JOBS, ("grouped_mm", "eager"), (1.25, 1.3)
    ),
    "BERT-base": Model("bert", {}, {"train": ((32, 128), 0.95), "encode": ((1, 128), 1.0)}),
}
QUANTIZED_MODELS = {
    "Llama-3-8B, 16 layers, int4": Model(
        "llama",
        {**_LLAMA, "num_hidden_layers": 16},
        {"decode in a graph": ((1, 1), 1.3), "generate": ((1, 16), 1.0), "prefill": ((1, 4096), 0.97)},
    ),
    "Llama-3-8B, 4 layers, fp8": Model(
        "llama",
        {**_LLAMA, "num_hidden_layers": 4},
        {"generate": ((1, 16), 0.95), "prefill": ((1, 4096), 1.35)},
        quantize_to=FP8,
        skip=(),
    ),
    "BERT-base, fp8": Model("bert", {}, {"encode": ((64, 512), 1.05)}, quantize_to=FP8, skip=()),
}


def build(model: Model, device: str) -> Any:
    config = transformers.AutoConfig.for_model(model.family, **model.sizes)
    kind = transformers.AutoModelForMaskedLM if model.family == "bert" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return kind.from_config(config, dtype=torch.bfloat16)


def _twin(model: Any, experts: str | None = None) -> Any:
    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if experts:
        twin.set_experts_implementation(experts)
    return twin


def job_of(job: str, model: Any, ids: Any, optimiser: Any) -> Callable[[], Any]:
    model.train(job == "train")

    def train() -> None:
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    def generate() -> None:
        model.generate(ids, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)

    return {"train": train, "generate": generate}.get(job) or torch.no_grad()(lambda: model(ids))


def _logits_agree(ours: Any, stock: Any, ids: Any, format: str | None = None) -> bool:
    with torch.no_grad():
        error = relative_error(*(each.eval()(ids).logits for each in (ours, stock)))
    return error <= (FP8_TOLERANCE if format == FP8 else TOLERANCE)


def comparisons(name: str, model: Model, device: str) -> Iterator[Comparison]:
    stock = build(model, device)
    ours, peers = convert(_twin(stock)), {each or "stock": _twin(stock, each) for each in model.experts}
    for job, (shape, target) in reversed(model.jobs.items()):  # Training comes last, since it moves the weights.
        ids = torch.randint(1, stock.config.vocab_size, shape, device=device)
        right = _logits_agree(ours, stock, ids)
        optimiser = torch.optim.AdamW(stock.parameters(), 1e-5, fused=True)
        runs = {key: job_of(job, each, ids, optimiser) for key, each in peers.items()}
        contenders = {"": (ours, target, right)}
        for train_in, goal in zip((None, FP8), model.training_targets if job == "train" else (), strict=False):
            fused = convert(_twin(stock), train_in=train_in, fuse_loss=True)
            losses = [each.train()(ids, labels=ids).loss.detach() for each in (fused, stock)]
            is_right = relative_error(*losses) <= LOSS_TOLERANCE and _logits_agree(fused, stock, ids, train_in)
            contenders[", fuse_loss" + ", train_in fp8" * bool(train_in)] = fused, goal, is_right
        for suffix, (own, goal, is_right) in contenders.items():
            run = job_of(job, own, ids, optimiser)
            found = compare(f"{name}: {job} on {shape[0]}x{shape[1]}{suffix}", run, runs, 3, goal, is_right)
            if device == "cuda":
                found.peak_bytes = peak_bytes(run), peak_bytes(runs[found.peer])
            yield found


def _next_token(model: Any, ids: Any) -> Callable[[], Any]:
    """One step of decoding over a static cache. On a GPU it is a graph."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
    mask = torch.ones(1, 1, 1, CACHE_LENGTH, dtype=torch.bool, device=ids.device)
    inputs = {"position_ids": torch.zeros_like(ids), "attention_mask": mask, "past_key_values": cache}
    step: Callable[[], Any] = torch.no_grad()(lambda: model(ids, **inputs).logits)
    if not ids.is_cuda:
        return step
    step()
    graph = capture([step])
    return lambda: (graph.replay(), step)  # The step holds the cache and the inputs.


def quantized_comparisons(name: str, model: Model, device: str) -> Iterator[Comparison]:
    """Stock is given the same values, in bf16."""
    stock = build(model, device).eval().requires_grad_(False)
    ours = convert(copy.deepcopy(stock), quantize_to=model.quantize_to, skip=model.skip)
    for key, layer in stock.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(ours.get_submodule(key).weight)
    for job, (shape, target) in model.jobs.items():
        ids = torch.randint(1, stock.config.vocab_size, shape, device=device)
        right = _logits_agree(ours, stock, ids, model.quantize_to)
        graphed = job == "decode in a graph"
        own, peer = (_next_token(each, ids) if graphed else job_of(job, each, ids, None) for each in (ours, stock))
        yield compare(
            f"{name}: {job} on {shape[0]}x{shape[1]}", own, {"stock": peer}, 8 if graphed else 1, target, right
        )


def everything() -> Iterator[Comparison]:
    for name, model in QUANTIZED_MODELS.items():
        yield from quantized_comparisons(name, model, "cuda")
    for name, model in MODELS.items():
        yield from comparisons(name, model, "cuda")
