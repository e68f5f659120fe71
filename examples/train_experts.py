"""Trains a small mixture of experts, router included. Needs PyTorch, and uses a GPU if there is one."""

import torch

from gemmery.torch import Experts, Linear

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 512, 64, 128, 8, 2

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
router, experts = Linear(WIDTH, EXPERTS, device=device), Experts(EXPERTS, WIDTH, HIDDEN, device=device)
optimiser = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=3e-3)
x = torch.randn(TOKENS, WIDTH, device=device)
target = x.roll(1, dims=1).tanh()

losses = []
for _ in range(40):
    with torch.autocast(device, torch.bfloat16):
        scores, ids = router(x).float().topk(TOP)
        y = experts(x, ids, scores.softmax(dim=-1))
    loss = (y - target).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

print(f"loss on {device}: {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 2
assert router.weight.grad.any()
