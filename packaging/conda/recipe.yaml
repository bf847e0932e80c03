# rattler-build build --recipe packaging/conda --channel conda-forge
package:
  name: kiln
  version: 0.1.0

source:
  path: ../..

build:
  script:
    - cmake -B build -G Ninja $CMAKE_ARGS -DCMAKE_INSTALL_PREFIX=$PREFIX -DCMAKE_INSTALL_LIBDIR=lib
      -DPython_EXECUTABLE=$PYTHON -DKILN_INSTALL_PYTHONDIR=$SP_DIR -DKILN_BUILD_TESTS=OFF
      -DCUDAToolkit_ROOT=$PREFIX -DKILN_INSTALL_DEPENDENCIES=OFF
    - cmake --build build --parallel $CPU_COUNT
    - cmake --install build --strip
    - $PYTHON -B scripts/notices.py $PREFIX/share/doc/kiln

requirements:
  build:
    - gcc_${{ target_platform }} 14.4.*
    - gxx_${{ target_platform }} 14.4.*
    - sysroot_${{ target_platform }} 2.28.*
    - cmake
    - ninja
    - patchelf
    - pkg-config
  host:
    - cli11 2.7.*
    - cuda-cudart-dev 12.9.*
    - cuda-nvrtc-dev 12.9.*
    - cuda-version 12.9.*
    - dlpack 1.3.*
    - flatbuffers 25.9.*
    - libabseil
    - libgomp
    - libgrpc 1.83.1.*
    - libhiredis 1.3.*
    - libprotobuf 7.35.1.*
    - llvmdev 22.1.0.*
    - nanobind 2.12.*
    - nlohmann_json 3.12.*
    - numpy 2.*
    - openssl 3.*
    - prometheus-cpp 1.3.*
    - python 3.12.*
    - spdlog 1.17.*
    - zlib
    - zstd
  run:
    - cuda-nvrtc >=12.6,<14
    - ml_dtypes >=0.5
    - numpy
  ignore_run_exports:
    from_package:
      - cuda-cudart-dev
      - cuda-nvrtc-dev
      - flatbuffers
      - llvmdev

tests:
  - script:
      - kiln --version
      - grep -q ^llvmdev $PREFIX/share/doc/kiln/THIRD_PARTY_NOTICES.txt
      - python examples/demo.py
    files:
      source:
        - examples/

about:
  summary: A JIT compiler of fused tensor graphs and event kernels, for CPUs and CUDA
