#!/usr/bin/env bash
# Usage: layers.sh [ROOT]
#
# Checks the layering of docs/architecture.md, and prints each line that breaks it.
set -euo pipefail
cd "${1:-$(dirname "$0")/..}"
status=0

# forbid RULE PATTERN GREP_ARGUMENTS...
forbid() {
  local found=0
  grep -rnE "${@:2}" || found=$?
  [[ $found -eq 1 ]] || { echo "layers.sh: $1" >&2 && status=1; }
}

layers=(core device memory telemetry codec net group model replication working reduce api io cli)
later=$(IFS='|' && echo "${layers[*]}")
forbid "public headers include only each other" '#include ("|<(cuda|nccl|fmt|spdlog))' include
for layer in "${layers[@]::${#layers[@]}-1}"; do
  later=${later#*|}
  forbid "src/$layer includes only the layers before it" "#include \"($later)/" "src/$layer"
done
forbid "MPI is called only in net/mpi/ and by the command" '\bMPI_[A-Z][a-z_0-9]+\(' \
  --exclude-dir=mpi --exclude-dir=cli src python/src
forbid "only src/model and later layers include a store's headers" \
  '#include <repliq/(repliq|context|store|snapshot|transaction|working_copy|average)\.hpp>' \
  src/{core,device,memory,telemetry,codec,net,group}
forbid "the bindings use the public headers alone" '#include "[a-z]+/|detail::' python/src
forbid "CUDA is called only in device/cuda/" '\b(cuda[A-Z]|cu[A-Z][a-z]|nvtx[A-Z])\w+\(' \
  --exclude-dir=cuda src python/src
forbid "NCCL is called only in group/nccl/" '\bnccl[A-Z]\w+\(' --exclude-dir=nccl src python/src
forbid "Asio and OpenSSL are used only in net/tcp/" '#include <(asio|openssl)' --exclude-dir=tcp src python/src
forbid "backends are chosen at link time" '^#\s*if.*(CUDA|NCCL)' --exclude=host_device.hpp \
  --exclude=bits.hpp --exclude-dir=cuda src
exit $status
