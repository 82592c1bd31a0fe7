"""One rank of an FSDP2 trainer, which a test drives a call at a time."""

import os

import repliq
import repliq.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Trainer:
    def __init__(self, path, meeting):
        dist.init_process_group(
            "gloo", f"file://{meeting}", rank=int(os.environ["RANK"]), world_size=2
        )
        self.context = repliq.Context(devices="host")
        self.model, self.plain = (
            transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            for _ in range(2)
        )
        mesh = init_device_mesh("cpu", (2,))
        for part in [*self.model.model.layers, self.model]:
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)
        self.store = repliq.Store(self.context, "weights", lazy=True)
        self.weights = repliq.torch.lend(self.context, self.model)

    def commit(self):
        return self.weights.commit(self.store, dtype=torch.bfloat16)

    def step(self, prompt):
        """Teaches it a new way to go on, so that each version gives other tokens."""
        torch.manual_seed(self.store.version)
        batch = torch.tensor([prompt + torch.randint(10, 250, (8,)).tolist()])
        self.optimizer.zero_grad()
        self.model(batch, labels=batch).loss.backward()
        self.optimizer.step()
        return self.commit()

    @torch.no_grad()
    def greedy(self, prompt, count):
        """What transformers generates from the weights, gathered and rounded by PyTorch alone."""
        state = self.model.state_dict()
        self.plain.load_state_dict({name: t.full_tensor().bfloat16() for name, t in state.items()})
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.plain(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(prompt) :]
