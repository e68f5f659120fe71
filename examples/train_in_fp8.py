"""Trains a small language model twice from one seed: in bf16 on PyTorch, and in block-scaled fp8 on gemmery.

The text is the source of Python's standard library, as bytes. Needs PyTorch, and Matplotlib for --plot.
"""

import argparse
import json
import math
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from gemmery.torch import convert

device = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS, BATCH = (512, 4, 64) if device == "cuda" else (128, 2, 8)
LENGTH, HEAD = 128, 64


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        angles = torch.arange(LENGTH)[:, None] * 1000 ** -torch.linspace(0, 1, HEAD // 2)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles)[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        qk, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).split([2, 1], dim=2)
        turned = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * self.turns  # Rotary positions.
        q, k = torch.view_as_real(turned).flatten(-2).to(v.dtype).transpose(1, 3).unbind(2)
        mixed = functional.scaled_dot_product_attention(q, k, v.squeeze(2).transpose(1, 2), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Linear(WIDTH, 6 * WIDTH, bias=False), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(functional.silu(gate) * up)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm, self.lm_head = nn.Embedding(256, WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)
        kinds = [Attention, MLP] * LAYERS
        self.blocks = nn.ModuleList(nn.Sequential(nn.RMSNorm(WIDTH), kind()) for kind in kinds)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.lm_head(self.norm(x))


def train(windows: Tensor, steps: int, in_fp8: bool) -> list[float]:
    """Gives each step's loss. The parameters and the optimiser's state are f32 either way."""
    torch.manual_seed(0)
    model, batches = Model().to(device), torch.randint(len(windows), (steps, BATCH)).to(device)
    if in_fp8:
        convert(model, train_in="float8_e4m3fn")
    optimiser, losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True), []
    for step, batch in enumerate(batches):
        warmed, decayed = min(1, 10 * (step + 1) / steps), (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = 1.5e-3 * warmed * decayed
        ids = windows[batch].long()
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name, linewidth=1, alpha=0.8)
    axes.set(xlabel="step", ylabel="training loss, nats per byte")
    axes.legend()
    axes.figure.savefig(path, dpi=120)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--plot", type=Path, metavar="FILE", help="draw both curves")
parser.add_argument("--json", type=Path, metavar="FILE", help="write both curves")
options = parser.parse_args()
if options.steps < 1:
    parser.error("--steps must be at least 1")

text = bytearray().join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
windows = torch.frombuffer(text, dtype=torch.uint8).to(device).unfold(0, LENGTH + 1, 1)
curves = {name: train(windows, options.steps, name == "fp8") for name in ("bf16", "fp8")}
if options.json:
    options.json.write_text(json.dumps(curves))
if options.plot:
    plot(curves, options.plot)

last = math.ceil(options.steps / 10)
bf16, fp8 = (sum(losses[-last:]) / last for losses in curves.values())
print(f"mean loss of the last {last} steps on {device}: bf16 {bf16:.4f}, fp8 {fp8:.4f} ({fp8 / bf16 - 1:+.2%})")
assert abs(fp8 / bf16 - 1) < 0.02
