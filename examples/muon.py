"""Muon's Newton-Schulz iteration, which brings a matrix's singular values close to 1.

Two of each step's three products are symmetric, so only half of each is computed.
"""

import torch

import gemmery as gm


def orthogonalize(gradient: torch.Tensor, steps: int = 5) -> torch.Tensor:
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = gradient.shape[-2] > gradient.shape[-1]
    x = (gradient.mT if tall else gradient).bfloat16()
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = gm.matmul(x, x.mT)  # Seen to be symmetric.
        polynomial = gm.matmul(gram, gram, alpha=c, c=gram, beta=b, symmetric=True)  # Promised to be.
        x = gm.matmul(polynomial, x, c=x, beta=a)
    return x.mT if tall else x


if __name__ == "__main__":
    torch.manual_seed(0)
    gradients = torch.randn(4, 1024, 256, device="cuda" if torch.cuda.is_available() else "cpu")
    values = torch.linalg.svdvals(orthogonalize(gradients).float())
    print(f"singular values from {values.min():.2f} to {values.max():.2f}")
    assert values.min() > 0.6 and values.max() < 1.3
