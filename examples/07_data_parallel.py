"""Data-parallel training of a small network, which learns to tell three spirals apart.

repliq-run -n 4 python examples/07_data_parallel.py
"""

import repliq
import repliq.torch
import torch
from torch import nn


def spirals(count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(3, (count,))
    radius = 0.1 + torch.rand(count)
    angle = 4 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    points = radius[:, None] * torch.stack([angle.sin(), angle.cos()], dim=1)
    return points.to(device), labels.to(device)


with repliq.Context() as context:
    device = repliq.torch.device(context)
    torch.manual_seed(context.rank)  # Each rank draws its own batches.
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    weights = repliq.torch.lend(context, model)
    weights.broadcast(repliq.Store(context, "weights"))  # All start from rank 0's.

    for step in range(1, 201):
        points, labels = spirals(64, device)
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        weights.average_gradients()
        optimizer.step()
        if context.rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    drift = weights.verify().mismatches
    if context.rank == 0:
        points, labels = spirals(2000, device)
        accuracy = (model(points).argmax(dim=1) == labels).float().mean()
        print(f"accuracy {accuracy:.1%}; {len(drift)} tensors differ among {context.ranks} ranks")
