#!/usr/bin/env bash
# Installs the build, then builds and runs the examples that use it from outside.
set -euo pipefail
source=$1
build=$2
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache PATH=$work/prefix/bin:$PATH
unset PYTHONPATH KILN_SERVER

cmake --install "$build" --prefix prefix >/dev/null
for example in cpp_sdk bare_client; do
  cmake -S "$source/examples/$example" -B $example -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
  cmake --build $example
done

diff <(cpp_sdk/rms_norm) <(echo "0 1.2 0 -1.6 ")

kiln serve --listen "unix:$work/kiln.sock" &
protoc --proto_path=prefix/share/kiln/proto --python_out=. prefix/share/kiln/proto/kiln/v1/*.proto
until [[ -S kiln.sock ]]; do kill -0 $! && sleep 0.05 || exit 1; done
read -r target abi < <(bare_client/launch)
PYTHONPATH=. python "$source/examples/bare_client/request.py" kiln.sock "$target" "$abi" >artifact
diff <(bare_client/launch artifact) <(echo "14 77")
