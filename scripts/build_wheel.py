#!/usr/bin/env python3
"""Makes a manylinux wheel of the build, and keeps it only if auditwheel agrees with its tag."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import bundle
import notices
import private_libstdcxx
from scikit_build_core.build import build_wheel

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PACKAGE = BUILD / "wheel/kiln"  # pyproject.toml takes it from here.
GLIBC_MINOR = 28  # That of the sysroot in pixi.toml.

# A process has one libgomp.so.1, whichever package loads first. So prefer PyTorch's, then the
# environment's, and only then the program's.
EXTENSION_RUN_PATH = "$ORIGIN/../torch/lib:$ORIGIN/../../..:$ORIGIN/lib"


def stage_package() -> None:
    shutil.rmtree(PACKAGE, ignore_errors=True)
    with tempfile.TemporaryDirectory() as prefix:
        install = ["cmake", "--install", str(BUILD), "--component", "python", "--strip"]
        subprocess.run([*install, "--prefix", prefix], check=True, stdout=subprocess.DEVNULL)
        (extension,) = Path(prefix).rglob("_kiln.*.so")
        subprocess.run(["patchelf", "--set-rpath", EXTENSION_RUN_PATH, extension], check=True)
        shutil.copytree(extension.parent, PACKAGE)

    program = BUILD / "bin/kiln"
    libraries = bundle.libraries_of([program])
    bundle.copy_programs([program], PACKAGE)
    bundle.copy_libraries(libraries, PACKAGE / "lib")
    private_libstdcxx.rename_in([PACKAGE / "bin/kiln", *(PACKAGE / "lib").iterdir()])
    notices.write(PACKAGE / notices.FILE_NAME, libraries.values())
    subprocess.run([PACKAGE / "bin/kiln", "--version"], check=True, stdout=subprocess.DEVNULL)


def audit(wheel: Path) -> None:
    report = subprocess.check_output(["auditwheel", "show", wheel], text=True)
    verdict = re.search(r'following\s+platform\s+tag:\s+"(manylinux_2_(\d+)_\w+)"', report)
    if verdict is None or int(verdict[2]) > GLIBC_MINOR:
        sys.exit(f"{report}\n{wheel.name} needs more of the system than its tag says")
    print(f"auditwheel: consistent with {verdict[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put it")
    folder = parser.parse_args().folder.resolve()
    os.chdir(ROOT)

    stage_package()
    tag = f"cp312-abi3-manylinux_2_{GLIBC_MINOR}_{platform.machine()}"
    with tempfile.TemporaryDirectory() as drafts:
        wheel = Path(drafts, build_wheel(drafts, {"wheel.tags": tag}))
        audit(wheel)
        folder.mkdir(parents=True, exist_ok=True)
        print(shutil.move(wheel, folder / wheel.name))


if __name__ == "__main__":
    main()
