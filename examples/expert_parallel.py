"""Spreads experts over ranks. torch.distributed moves the tokens, and each rank runs its own experts.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It takes a GPU for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single

from gemmery.torch import Experts

TOKENS, WIDTH, HIDDEN, EXPERTS_PER_RANK, TOP = 50, 32, 48, 3, 2


def expert_parallel(local: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sends each (token, choice) pair to the rank that has its expert, and brings the result back."""
    owners, order = (ids.flatten() // EXPERTS_PER_RANK).sort(stable=True)
    sent = owners.bincount(minlength=dist.get_world_size())
    received = all_to_all_single(torch.empty_like(sent), sent)

    def exchange(rows: torch.Tensor, outgoing: torch.Tensor, incoming: torch.Tensor) -> torch.Tensor:
        return all_to_all_single(
            rows.new_empty(int(incoming.sum()), *rows.shape[1:]), rows, incoming.tolist(), outgoing.tolist()
        )

    pairs = x[order // TOP], ids.view(-1, 1)[order] % EXPERTS_PER_RANK, weights.view(-1, 1)[order]
    results = exchange(local(*(exchange(each, sent, received) for each in pairs)), received, sent)
    return results[order.argsort()].view(len(x), TOP, -1).sum(dim=1)


on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()
mine = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)

torch.manual_seed(0)
everything = Experts(ranks * EXPERTS_PER_RANK, WIDTH, HIDDEN).to(device)  # Only to check against.
local = Experts(EXPERTS_PER_RANK, WIDTH, HIDDEN).to(device)
local.load_state_dict({name: weight[mine] for name, weight in everything.state_dict().items()})

torch.manual_seed(1 + rank)
x = torch.randn(TOKENS, WIDTH, device=device)
weights, ids = torch.rand(TOKENS, ranks * EXPERTS_PER_RANK, device=device).topk(TOP)
y, expected = expert_parallel(local, x, ids, weights), everything(x, ids, weights)
y.square().sum().backward()
expected.square().sum().backward()

dist.all_reduce(everything.down_proj.grad)
torch.testing.assert_close(y, expected)
torch.testing.assert_close(local.down_proj.grad, everything.down_proj.grad[mine])
print(f"rank {rank} on {device}: outputs and gradients match those of one device")
dist.barrier()
dist.destroy_process_group()
