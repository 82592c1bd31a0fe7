"""Rank 0 fine-tunes GPT-2 in bf16, while the other ranks generate text from its newest weights.

repliq-run -n 3 python examples/08_generate.py
"""

import argparse
from pathlib import Path

import repliq
import repliq.torch
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--prompt", default="Licensed under the")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
parser.add_argument("--keep", type=Path, help="a folder for each version's checkpoint and logits")
arguments = parser.parse_args()

# These two make the ranks of one host act as if they were apart, so that there are bytes to count.
context = repliq.Context(shared_memory=False, deltas="always")
store = repliq.Store(context, "weights", lazy=True)
device = repliq.torch.device(context)

transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
if context.rank == 0:
    model = transformers.GPT2LMHeadModel.from_pretrained(arguments.model)
else:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(arguments.model))
model = model.to(device, torch.bfloat16).eval()

weights = repliq.torch.lend(context, model)
first_version = weights.broadcast(store).version
store.sync()
last_version = first_version + arguments.steps


def megabytes(direction: str) -> float:
    counters = context.counters()
    return float(sum(counters[way][direction] for way in ["mpi", "tcp", "nccl"])) / 1e6


def train() -> None:
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig").split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    length = min(64, len(tokens))
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate)
    parameters = dict(model.named_parameters())
    elements = sum(parameter.numel() for parameter in parameters.values())
    sent, summary = megabytes("bytes_sent"), ""

    def report_last_version() -> None:  # Its bytes go when they are asked for, after its commit.
        nonlocal sent
        before, sent = sent, megabytes("bytes_sent")
        if summary:
            print(f"{summary}; {sent - before:.1f} MB sent while it was the newest", flush=True)

    for step in range(arguments.steps):
        start = step * length % (len(tokens) - length + 1)
        batch = tokens[None, start : start + length]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        with store.snapshot() as last:
            changed = sum(
                int((p != torch.from_dlpack(last[n])).sum()) for n, p in parameters.items()
            )
        report_last_version()
        version = weights.commit(store)  # It waits for nobody.
        summary = f"version {version}: loss {loss.item():.3f}, {changed / elements:.2%} changed"
        if arguments.keep:
            store.save(arguments.keep / f"version-{version}.safetensors")
    store.sync()
    report_last_version()


@torch.inference_mode()
def generate() -> None:
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    version = first_version
    while version < last_version:
        if not store.wait_for(version + 1, timeout=600):
            raise TimeoutError("the trainer has stopped")
        before = megabytes("bytes_received")
        version = weights.pull(store)  # The newest, which may skip some.
        fetched = megabytes("bytes_received") - before
        output = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
        text = tokenizer.decode(output[0])
        print(
            f"  rank {context.rank} got version {version} in {fetched:.1f} MB: {text!r}", flush=True
        )
        if arguments.keep:
            logits = model(**prompt).logits.cpu()
            torch.save(logits, arguments.keep / f"logits-{version}-{context.rank}.pt")
    store.sync()


if arguments.keep:
    arguments.keep.mkdir(parents=True, exist_ok=True)
train() if context.rank == 0 else generate()
