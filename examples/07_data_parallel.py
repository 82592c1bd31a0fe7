"""The usual DistributedDataParallel script, with its wrapper changed. It learns three spirals.

torchrun --nproc-per-node 4 examples/07_data_parallel.py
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


context = repliq.Context()
device = repliq.torch.device(context)  # This rank's GPU, or the CPU.
torch.manual_seed(context.rank)  # Each rank draws its own batches.
layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)]
module = nn.Sequential(*layers).to(device)
model = repliq.torch.DataParallel(context, module)  # Was DistributedDataParallel(module).
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(1, 201):
    points, labels = spirals(64, device)
    loss = nn.functional.cross_entropy(model(points), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if context.rank == 0 and step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

drift = model.verify().mismatches
if context.rank == 0:
    points, labels = spirals(2000, device)
    accuracy = (model(points).argmax(dim=1) == labels).float().mean()
    print(f"accuracy {accuracy:.1%}; {len(drift)} tensors differ among {context.ranks} ranks")
