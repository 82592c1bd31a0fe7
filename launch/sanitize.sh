#!/usr/bin/env bash
# Usage: sanitize.sh [asan] [tsan]
#
# Runs the C++ suites under AddressSanitizer with UndefinedBehaviorSanitizer, and the tests that use
# threads under ThreadSanitizer: on the host, and on the simulator where it can be built.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh repliq

# Before GCC 14, the leak check guesses where a library's thread-local data lies, and can crash.
export ASAN_OPTIONS=allocator_may_return_null=1:intercept_tls_get_addr=0
export LSAN_OPTIONS="suppressions='$PWD/tests/support/leaks.supp':print_suppressions=0"
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS="suppressions='$PWD/tests/support/races.supp':allocator_may_return_null=1"

# GCC 12's sanitizers cannot place their shadow memory among a newer kernel's random addresses.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

[[ $# -gt 0 ]] || set -- asan tsan
for preset in "$@"; do
  cmake --preset "$preset" >&2
  cmake --build "build-$preset" --parallel "$(nproc)" --target "${preset}_suites" >&2
  "${fixed_addresses[@]}" ctest --test-dir "build-$preset" --label-regex "$preset" \
    --no-tests=error --output-on-failure --parallel 2
done
