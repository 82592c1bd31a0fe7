#!/usr/bin/env bash
# Usage: [SECONDS_EACH=600] fuzz.sh [checkpoint] [manifest] [delta] [handshake] [heartbeat] [messages]
#
# Fuzzes those decoders, or all of them, with libFuzzer under ASan and UBSan. What it learns stays in
# build-fuzz/ for the next run, and so does an input that fails.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh repliq
launch/packages.sh clang libclang-rt-dev
cmake --preset fuzz >&2

# seed FILE HEADER DATA, for a header of under 256 bytes.
seed() { printf "\\x$(printf %x ${#2})\\0\\0\\0\\0\\0\\0\\0%s%s" "$2" "$3" >"$1"; }

[[ $# -gt 0 ]] || set -- checkpoint manifest delta handshake heartbeat messages
for name in "$@"; do
  cmake --build build-fuzz --parallel "$(nproc)" --target "fuzz_$name" >&2
  mkdir -p "build-fuzz/$name/corpus"
  (
    cd "build-fuzz/$name"
    if [[ $name == checkpoint ]]; then
      seed corpus/file '{"__metadata__":{"k":"v\u00e9"},"a":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]},"b":{"dtype":"F4","shape":[2],"data_offsets":[4,5]}}' 12345
      echo '{"metadata":{"total_size":6},"weight_map":{"a":"s","b":"s"}}' >corpus/index
    fi
    setarch --addr-no-randomize "../bin/fuzz_$name" -max_total_time="${SECONDS_EACH:-600}" \
      -timeout=10 -use_value_profile=1 -print_final_stats=1 -verbosity=0 corpus
  )
done
