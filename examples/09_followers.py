"""One trainer, and any number of servers that generate text from its newest weights.

Each is a process of its own. Start them in any order, kill them, and start them again:

    export REPLIQ_TOKEN=$(openssl rand -hex 32)
    python examples/09_followers.py train 127.0.0.1:7000 &
    python examples/09_followers.py generate 127.0.0.1:7000
"""

import argparse
import itertools
import signal
import sys
import time
from pathlib import Path

import repliq
import repliq.torch
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("role", choices=["train", "generate"])
parser.add_argument("address", help="the trainer's HOST:PORT")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--checkpoint", type=Path, help="where the trainer saves, and resumes from")
parser.add_argument("--pause", type=float, default=1, help="seconds between two texts of a server")
arguments = parser.parse_args()


class ByteModel(torch.nn.Module):
    """Predicts the next byte of a text."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, 32)
        self.recurrence = torch.nn.GRU(32, 192, batch_first=True)
        self.head = torch.nn.Linear(192, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.recurrence(self.embedding(text))[0])
        return logits


def train() -> None:
    context = repliq.Context()
    store = repliq.Store(context, "weights", lazy=True)
    device = repliq.torch.device(context)
    model = ByteModel().to(device)
    weights = repliq.torch.lend(context, model)
    if arguments.checkpoint and arguments.checkpoint.exists():
        store.load(arguments.checkpoint)
        weights.pull(store)
    else:
        weights.commit(store)
    print(f"serving at {store.serve(arguments.address)}", flush=True)

    text = torch.tensor(list(b" ".join(arguments.text.read_bytes().split())), device=device)
    windows = text.unfold(0, min(49, len(text)), 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in itertools.count(1):
        batch = windows[torch.randint(len(windows), (16,))]
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            version = weights.commit(store)  # It waits for nobody.
            followers = len(store.status().followers)
            print(f"version {version}: loss {loss.item():.3f}, {followers} followers", flush=True)
            if arguments.checkpoint:
                store.save(arguments.checkpoint)


def generate() -> None:
    store = repliq.follow(arguments.address)  # It waits for the trainer.
    device = repliq.torch.device(store.context)
    model = ByteModel().to(device)
    weights = repliq.torch.lend(store.context, model)
    version = weights.pull(store)
    staged = None
    while True:
        try:
            # The newest weights come in the background, and only `apply` holds up the serving.
            if staged is not None and staged.done():
                version, staged = staged.apply(), None
            if staged is None and store.version > version:
                staged = weights.stage(store)
        except (repliq.EvictedError, repliq.TransportError):
            staged = None  # The model still has its old weights, whole.

        text = list(b"Licensed under ")
        with torch.no_grad():
            for _ in range(48):
                text.append(int(model(torch.tensor([text], device=device))[0, -1].argmax()))
        state = "" if store.connected else " (cut off)"
        print(f"version {version}{state}: {bytes(text).decode(errors='replace')!r}", flush=True)
        time.sleep(arguments.pause)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
train() if arguments.role == "train" else generate()
