#!/usr/bin/env bash
# Installs the build and moves it. Then builds and runs the examples as a user would, with none of
# the project's environment.
set -euo pipefail
source=$1
build=$2
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH KILN_SERVER
export XDG_CACHE_HOME=$work/cache
prefix=$work/prefix

cmake --install "$build" --prefix first >/dev/null
mv first "$prefix"

# outside COMMAND... runs it with the system's PATH, on which there is no kiln.
outside() {
  env -i PATH=/usr/bin:/bin XDG_CACHE_HOME="$XDG_CACHE_HOME" PKG_CONFIG_PATH="$prefix/lib/pkgconfig" "$@"
}
# works COMPILER LANGUAGE HEADER...
works() { printf '#include <%s>\n' "${@:3}" | outside $1 -fsyntax-only -x "$2" -; }
# The system's compilers, unless it has none that will do.
cc=$(works cc c stdio.h 2>/dev/null && outside which cc || command -v "$CC")
cxx=$(works "c++ -std=c++20" c++ format 2>/dev/null && outside which c++ || command -v "$CXX")
cmake=$(command -v cmake)
pkg_config=$(PATH=/usr/bin:$PATH command -v pkg-config)
echo "compilers: $cc $cxx"

echo "No path leads into the checkout."
if grep -rIlF "$source" "$prefix"; then exit 1; fi
if find "$prefix" -type l -exec realpath {} + | grep -v "^$prefix/"; then exit 1; fi
if find "$prefix" -type f \( -name '*.so*' -o -name kiln \) -exec readelf --dynamic {} + |
  grep -F "$source"; then exit 1; fi
if outside ldd "$prefix"/{bin/kiln,lib/libkiln.so} | grep -F -e "$source" -e 'not found'; then exit 1; fi

echo "What it bundles or links statically has its notice."
for package in cuda-nvrtc libgrpc libstdcxx llvmdev nlohmann_json; do
  grep -q "^$package " "$prefix/share/doc/kiln/THIRD_PARTY_NOTICES.txt"
done

echo "libkiln.so needs none of the compiler's libraries, and exports only the C API."
if outside ldd "$prefix/lib/libkiln.so" | grep -iE 'lib(grpc|protobuf|absl|llvm|stdc)'; then exit 1; fi
if nm --dynamic --defined-only "$prefix/lib/libkiln.so" | grep -v ' kiln_'; then exit 1; fi

echo "pkg-config finds the library, the program and every header."
outside "$cc" "$source/examples/c_api/row_norms.c" $(outside "$pkg_config" --cflags --libs kiln) -o row_norms
diff <(outside ./row_norms) <(echo "5 13")
outside "$(outside "$pkg_config" --variable=program kiln)" compile "$source/examples/rms_norm.wire.json" --target cuda:sm_90
works "$cxx -std=c++20 $(outside "$pkg_config" --cflags kiln)" c++ $(find "$prefix/include" -name '*.h')

echo "So does find_package."
for example in c_api cpp_sdk bare_client; do
  outside CC="$cc" CXX="$cxx" "$cmake" -S "$source/examples/$example" -B $example -G Ninja \
    -DCMAKE_MAKE_PROGRAM="$(command -v ninja)" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
  outside "$cmake" --build $example
done
diff <(outside c_api/row_norms) <(echo "5 13")
diff <(outside cpp_sdk/rms_norm) <(echo "0 1.2 0 -1.6 ")

if [[ -d $prefix/lib/python ]]; then
  echo "The Python package finds the program."
  outside PYTHONPATH="$prefix/lib/python" "$(command -v python)" -c \
    "import kiln; kiln.compile('$source/examples/rms_norm.wire.json')"
fi

echo "A client needs only the .proto files to compile."
"$prefix/bin/kiln" serve --listen "unix:$work/kiln.sock" &
protoc --proto_path=prefix/share/kiln/proto --python_out=. prefix/share/kiln/proto/kiln/v1/*.proto
until [[ -S kiln.sock ]]; do kill -0 $! && sleep 0.05 || exit 1; done
read -r target abi < <(bare_client/launch)
PYTHONPATH=. python "$source/examples/bare_client/request.py" kiln.sock "$target" "$abi" >artifact
diff <(bare_client/launch artifact) <(echo "14 77")
