#!/usr/bin/env bash
# Unpacks what scripts/pack.py made, unless that was done before, and runs a command in it.
#   run check [OPTION...]   the Python tests, then the conformance cases on the GPU if they are packed
#   run bench [OPTION...]   the packed yardstick on the GPU
#   run COMMAND...          anything, with kiln on PATH and PYTHONPATH
set -euo pipefail

pack=$(dirname "$(realpath "$0")")
root=${TMPDIR:-/tmp}/kiln-$UID-$(cat "$pack"/*.tar.xz | cksum | cut -d' ' -f1)
if [[ ! -O $root ]]; then
  draft=$(mktemp -d "$root.XXXXXX")
  printf '%s\0' "$pack"/*.tar.xz | xargs -0 -P2 -n1 tar -C "$draft" -I 'xz -T0' -xf
  mv -T "$draft" "$root"
fi
cd "$root"
export PATH=$root/bin:$PATH PYTHONPATH=$root/python${PYTHONPATH:+:$PYTHONPATH}

case ${1:-check} in
  check)
    status=0
    python3 -m pytest -q tests/python || status=1
    if [[ -d conformance ]]; then
      python3 scripts/conformance.py conformance --target cuda "${@:2}" || status=1
    fi
    exit $status
    ;;
  bench) exec python3 yardstick/run.py --device cuda "${@:2}" ;;
  *) exec "$@" ;;
esac
