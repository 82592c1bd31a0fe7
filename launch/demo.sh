#!/usr/bin/env bash
# Usage: demo.sh [--simulator] [CHECKPOINT]
#
# Builds repliq, and replicates a checkpoint on 4 ranks. Each saves its replica under build/demo/,
# and those files are compared with the checkpoint. CHECKPOINT is a path, or the name of a model on
# the Hugging Face Hub such as openai-community/gpt2. Without one it makes a small one of its own.
# It uses GPUs where there are any. With --simulator it runs the CUDA and NCCL code without them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/build/bin
out=$root/build/demo
"$root/launch/setup.sh" repliq_cli example_02_checkpoint
"$root/launch/packages.sh" python3-venv

devices=(env)
if [[ ${1:-} == --simulator ]]; then
  shift
  "$root/launch/setup.sh" sim_cudart sim_nccl
  devices+=(LD_LIBRARY_PATH="$root/build/sim" REPLIQ_DEVICES=cuda)
  echo "The GPUs are simulated, so the times below say nothing of real ones." >&2
fi

# Prints the folder of the model's safetensors files, in the Hub's cache.
download() {
  [[ -x $out/venv/bin/hf ]] || { python3 -m venv "$out/venv" && "$out/venv/bin/pip" install --quiet huggingface_hub >&2; }
  "$out/venv/bin/python" -c 'import sys, huggingface_hub
patterns = ["*.safetensors", "*.safetensors.index*.json"]
try:
    print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=patterns))
except Exception as error:
    sys.exit(f"{sys.argv[1]} is no path here, and cannot be downloaded: {error}")' "$1"
}

checkpoint=${1:-$out/model.safetensors}
if [[ $# -eq 0 ]]; then
  "$root/launch/local-mpirun.sh" -np 1 "$bin/example_02_checkpoint" "$checkpoint" >/dev/null
elif [[ $checkpoint =~ ^[[:alnum:]][[:alnum:]._-]*/[[:alnum:]._-]+$ && ! -e ${checkpoint%/*} ]]; then
  checkpoint=$(download "$checkpoint")
fi
"$root/launch/local-mpirun.sh" -np 4 "${devices[@]}" "$bin/repliq" replicate \
  --save "$out/out-{rank}.safetensors" -- "$checkpoint"
python3 "$root/launch/same_arrays.py" "$bin/repliq" "$checkpoint" "$out"/out-{0..3}.safetensors
