"""Draws the README's chart: python benchmarks/chart.py docs/speed.svg RESULTS.json..."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

CASES = {
    "broadcast.gpt2.4ranks": "Broadcast GPT-2, 4 ranks (MPI_Bcast)",
    "broadcast.window.4ranks": "The same (a shared MPI window)",
    "load.striped.4hosts": "Load from slow storage, 4 hosts (one reader)",
    "load.mmap.4ranks": "Load a cached GPT-2, 4 ranks (mmap)",
    "broadcast.gpt2.2hosts": "Broadcast it over 1 Gbit/s (MPI_Bcast)",
    "step.bf16.small.time": "A real AdamW step in bf16, lazily (MPI_Bcast)",
    "average.resnet50.4ranks": "Average ResNet-50, 4 ranks (MPI_Allreduce)",
    "torch.broadcast.gpt2": "Broadcast a PyTorch GPT-2, 2 ranks (Gloo)",
    "torch.average.gpt2": "Average its gradients, 2 ranks (Gloo)",
    "train.mlp.2ranks": "A whole training step, 2 ranks (DDP)",
}

output, *results = map(Path, sys.argv[1:])
ratios = {row["case"]: row["ratio"] for path in results for row in json.loads(path.read_text())}
if missing := [case for case in CASES if case not in ratios]:
    sys.exit(f"the results lack {', '.join(missing)}")

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "repliq"})
figure = Figure(figsize=(8, 3.8), layout="constrained")
axes = figure.subplots()
bars = axes.barh(list(CASES.values()), [ratios[case] for case in CASES], color="#3b75af")
axes.bar_label(bars, fmt="%.1f×", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.invert_yaxis()
axes.set_xlabel("Times as fast as the baseline in brackets, on CPUs")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(output, metadata={"Date": None, "Creator": None})
