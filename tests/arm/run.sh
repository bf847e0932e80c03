#!/usr/bin/env bash
# run.sh [CONFORMANCE_FOLDER [EVERY]] cross-builds the runtime and the Python package, and tests them
# under qemu on a core with SVE2 and on one with NEON alone. The native kiln program compiles for them.
# EVERY takes a sample of the cases and the random graphs.
set -euo pipefail
cases=${1:+$(realpath "$1")} every=${2:-1}
cd "$(dirname "$0")/../.."
tests/arm/build.sh
python=build-arm/python.sh
by_level=(tests/python/test_host_schedules.py tests/python/test_strided_access.py)

for cpu in neoverse-n2 neoverse-n1; do
  export QEMU_CPU=$cpu
  $python -m pytest -q -p no:cacheprovider tests/arm
  $python -m tests.reference --seeds 0:$((1000 / every)) --jobs "$(nproc)"
  $python -m tests.reference --seeds 1000:$((1000 + 300 / every)) --jobs "$(nproc)" --draw-schedules
  if ((every == 1)); then $python -m pytest -q -p no:cacheprovider -k aarch64 "${by_level[@]}"; fi
  if [[ $cases ]]; then $python scripts/conformance.py "$cases" --every "$every"; fi
done
