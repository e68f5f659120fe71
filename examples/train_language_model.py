"""Trains a small Llama on the bytes of this file, with a loss that makes no logits. Needs PyTorch and transformers."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gemmery.torch import convert

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
model = convert(LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).to(device), fuse_loss=True)
windows = torch.tensor(list(Path(__file__).read_bytes()), device=device).unfold(0, 32, 1)
optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)

losses = []
for _ in range(60):
    ids = windows[torch.randint(len(windows), (16,))]
    with torch.autocast(device, torch.bfloat16):
        output = model(ids, labels=ids)
    optimiser.zero_grad()
    output.loss.backward()
    optimiser.step()
    losses.append(output.loss.item())

print(f"loss on {device}: {losses[0]:.2f} -> {losses[-1]:.2f}")
assert output.logits is None
assert losses[-1] < losses[0] / 2
