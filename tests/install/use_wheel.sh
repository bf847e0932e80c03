#!/usr/bin/env bash
# use_wheel.sh KILN [TORCH...] installs KILN, a wheel or a git URL, beside each PyTorch from PyPI in a
# plain virtual environment. Then it trains there, with the checkout out of sight.
# PYTHON chooses the interpreter. It downloads several gigabytes, so CTest does not run it.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
kiln=$1
if [[ -f $kiln ]]; then kiln=$(realpath "$kiln"); fi
releases=("${@:2}")
if ((${#releases[@]} == 0)); then releases=('torch==2.10.*' torch); fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$checkout/tests/install/train.py" "$work"
cd "$work"
unset PYTHONPATH

# The environment's Python would vanish with the checkout.
python=${PYTHON:-$(type -ap python3.{12..15} | grep -v -m 1 "^$checkout/" || true)}
if ! "$python" -c pass; then
  echo "use_wheel.sh: set PYTHON to a Python 3.12 or later that is outside the checkout" >&2
  exit 1
fi

# outside COMMAND... runs it with none of this environment, and an empty folder over the checkout.
outside() {
  unshare --map-root-user --mount bash -c 'mount -t tmpfs none "$0" && exec "$@"' "$checkout" \
    env -i PATH=/usr/bin:/bin HOME="$work/home" "$@"
}

for torch in "${releases[@]}"; do
  rm -rf home
  "$python" -m venv --clear venv
  venv/bin/pip install --quiet --no-compile "$torch" "$kiln"
  venv/bin/pip check
  # Either the extra accepts the NVRTC that PyTorch pins, or it is another package.
  venv/bin/pip install --quiet --dry-run "$torch" 'kiln-jit[cuda]' 'kiln-jit[cuda13]'
  grep -q '^llvmdev ' venv/lib/*/site-packages/kiln/THIRD_PARTY_NOTICES.txt
  outside venv/bin/python train.py
done
