#!/usr/bin/env bash
# Runs every linter, after a build, and fails if any does.
set -uo pipefail
cd "$(dirname "$0")/.."

status=0
git ls-files -z '*.c' '*.cc' '*.h' | xargs -0 clang-format --dry-run --Werror || status=1
scripts/check_names.py || status=1
ruff format --check || status=1
ruff check || status=1
mypy || status=1
# Only GCC has omp.h here. Generated code and nanobind's sources are not ours.
run-clang-tidy -p build -quiet -j "$(nproc)" -extra-arg="-idirafter$("${CXX:-g++}" -print-file-name=include)" \
  "^$PWD/(?!build/|\.pixi/)" || status=1
exit $status
