#!/bin/bash
# run.sh [SECONDS [OUTDIR]]: fuzzes the six readers at once, for 10 seconds unless told otherwise.
# OUTDIR gets each one's log, any input that made it fail, and summary.txt. Corpora are kept beside
# this script, so a later run goes on from an earlier one.
set -u
here=$(dirname "$(realpath "$0")")
seconds=${1:-10}
out=${2:-$here/findings}
targets=(blob region json proto npy artifact)
mkdir -p "$out"

fuzz() {
  mkdir -p "$here/corpus/$1"
  KILN_FUZZ_TARGET=$1 KILN_FUZZ_SEEDS=$here/corpus/$1 "$here/bin/kiln_fuzz" "$here/corpus/$1" \
    -max_total_time="$seconds" -max_len=4096 -timeout=25 -print_final_stats=1 -print_funcs=0 \
    -artifact_prefix="$out/$1-" 2>&1 | tail -n 200 >"$out/$1.log"
  return "${PIPESTATUS[0]}"
}

declare -A jobs
for target in "${targets[@]}"; do
  fuzz "$target" &
  jobs[$target]=$!
done

status=0
for target in "${targets[@]}"; do
  if wait "${jobs[$target]}"; then
    echo "$target: ok, $(grep -E '^#[0-9]+\s+DONE' "$out/$target.log")"
  else
    echo "$target: FAILED"
    tail -n 60 "$out/$target.log"
    status=1
  fi
done >"$out/summary.txt"
cat "$out/summary.txt"
exit $status
