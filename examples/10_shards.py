"""An FSDP2 trainer whose weights vLLM follows in bf16, with no gather. See docs/shards.md.

export REPLIQ_TOKEN=$(openssl rand -hex 32)
torchrun --nproc-per-node 2 examples/10_shards.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import os
import time
import urllib.request
from pathlib import Path

import repliq
import repliq.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("--listen", default="127.0.0.1:7000", help="where followers find the trainer")
parser.add_argument("--vllm", nargs="*", default=[], help="the URLs of servers to keep up to date")
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()


def update(server: str, version: int) -> None:
    """The server generates until its pause, which lasts for only a local copy."""
    for route, body in [
        ("pause?mode=keep", {}),
        ("start_weight_update", {}),
        ("update_weights", {"update_info": {"version": version}}),
        ("finish_weight_update", {"weight_version": str(version)}),
        ("resume", {}),
    ]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{server}/{route}", json.dumps(body).encode(), headers)
        urllib.request.urlopen(request, timeout=600).close()


if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
context = repliq.Context()
device = repliq.torch.device(context)
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
mesh = init_device_mesh(device.type, (context.ranks,))
for part in [*model.model.layers, model]:
    fully_shard(part, mesh=mesh)

store = repliq.Store(context, "weights", lazy=True)
weights = repliq.torch.lend(context, model)
weights.commit(store, dtype=torch.bfloat16)
if context.rank == 0:
    print(f"serving at {store.serve(arguments.listen)}", flush=True)

text = (Path(__file__).parents[1] / "LICENSE").read_text()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
windows = torch.tensor(tokenizer(" ".join(text.split())).input_ids, device=device).unfold(0, 32, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
torch.manual_seed(context.rank)
for _ in range(arguments.steps):
    batch = windows[torch.randint(len(windows), (2,))]
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    version = weights.commit(store, dtype=torch.bfloat16)  # Each rank keeps its own shard.
    if context.rank == 0:
        print(f"version {version}: loss {loss.item():.3f}", flush=True)
        deadline = time.monotonic() + 10
        while any(each.lag for each in store.status().followers) and time.monotonic() < deadline:
            time.sleep(0.01)  # The servers are fetching it.
        for server in arguments.vllm:
            update(server, version)
context.close()
dist.destroy_process_group()
