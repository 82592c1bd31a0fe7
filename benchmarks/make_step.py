"""Saves a language model's weights before and after one real optimizer step, for bench_steps.

The model trains with fp32 master weights and AdamW without weight decay, on Python's own manual.
Files that exist already are kept.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = 5
TOKENS_PER_STEP = 64
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def save(model: torch.nn.Module, folder: Path, moment: str) -> None:
    for label, dtype in DTYPES.items():
        partial = folder / "partial"
        save_file({name: p.detach().to(dtype) for name, p in model.named_parameters()}, partial)
        partial.rename(folder / f"{label}.{moment}.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rate", type=float)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if all((arguments.folder / f"{label}.after.safetensors").exists() for label in DTYPES):
        return
    arguments.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    text = " ".join(topics["objects"].split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : STEPS * TOKENS_PER_STEP]
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate, weight_decay=0)
    for step, batch in enumerate(tokens.split(TOKENS_PER_STEP, dim=1), start=1):
        if step == STEPS:
            save(model, arguments.folder, "before")
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    save(model, arguments.folder, "after")


if __name__ == "__main__":
    main()
