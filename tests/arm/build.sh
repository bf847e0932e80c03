#!/usr/bin/env bash
# Builds build-arm, whose python.sh is an Arm Python under qemu that imports that build.
set -euo pipefail
cd "$(dirname "$0")/../.."
native=$CONDA_PREFIX tools=$PWD/tests/arm/.pixi/envs/default arm=$PWD/tests/arm/.pixi/envs/arm
build=$PWD/build-arm

$PIXI_EXE install --quiet --manifest-path tests/arm
PIXI_OVERRIDE_PLATFORM=linux-aarch64 $PIXI_EXE install --quiet --manifest-path tests/arm --environment arm
if [[ ! -d $build/wheels ]]; then
  "$tools/bin/pip" install --quiet --no-deps --target "$build/wheels" \
    --platform manylinux_2_28_aarch64 --python-version 3.13 --only-binary :all: "ml_dtypes==0.5.*"
fi

ln -sfn ../build/bin "$build/bin"  # The compiler is the native one.

# It passes for the interpreter itself, so that its children are emulated too.
cat >"$build/python.sh" <<END
#!/bin/sh
exec "$tools/bin/qemu-execve-aarch64" -L "$tools/aarch64-conda-linux-gnu/sysroot" -0 "$build/python.sh" \\
  -E PYTHONHOME="$arm" -E PYTHONPATH="$build/python:$build/wheels" \\
  -E KILN_PROGRAM="$PWD/build/bin/kiln" -E OPENBLAS_NUM_THREADS=1 "$arm/bin/python" "\$@"
END
chmod +x "$build/python.sh"

# The headers and generators come from the native environment, but not its compiler's flags.
unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS
cmake --preset default -B "$build" --log-level WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_LINKER_TYPE=DEFAULT \
  -DCMAKE_C_COMPILER="$tools/bin/aarch64-conda-linux-gnu-gcc" \
  -DCMAKE_CXX_COMPILER="$tools/bin/aarch64-conda-linux-gnu-g++" \
  -DCMAKE_CROSSCOMPILING_EMULATOR=env -DCMAKE_PREFIX_PATH="$arm;$native" \
  -DOPENSSL_ROOT_DIR="$arm" -DPython_EXECUTABLE="$build/python.sh" \
  -DKILN_BUILD_CLIENT=OFF -DKILN_BUILD_COMPILER=OFF -DKILN_BUILD_TESTS=OFF
cmake --build "$build"
