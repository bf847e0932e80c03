#!/usr/bin/env python3
"""Packs the build for a GPU machine that has Python 3.12 and NVRTC, but no package registry.

Copy the folder dist/gpu there, and run dist/gpu/run.
"""

import argparse
import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import bundle

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ["scripts", "tests/python", "tests/reference", "bench", "examples"]
IGNORED = shutil.ignore_patterns("__pycache__", ".*_cache")


def compress(folder: Path, archive: Path, level: int) -> None:
    draft = archive.with_suffix(".draft")
    subprocess.run(["tar", "-I", f"xz -T0 -{level}", "-cf", draft, "-C", folder, "."], check=True)
    draft.replace(archive)


def pack_libraries(programs: list[Path], output: Path) -> None:
    """They rarely change, so their archive is kept until they do."""
    libraries = bundle.libraries_of(programs)
    facts = sorted((name, path.stat().st_size, path.name) for name, path in libraries.items())
    archive = output / f"libraries-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}.tar.xz"
    if archive.exists():
        return
    for stale in output.glob("libraries-*"):
        stale.unlink()
    with tempfile.TemporaryDirectory() as stage:
        bundle.copy_libraries(libraries, Path(stage, "lib"))
        compress(Path(stage), archive, level=2)


def pack_project(build: Path, programs: list[Path], folders: list[Path], output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        stage = Path(name)
        bundle.copy_programs(programs, stage)
        package = stage / "python/kiln"
        skipped = shutil.ignore_patterns("__pycache__", "bin", "_kiln_simulator*")
        shutil.copytree(build / "python", package.parent, ignore=skipped)
        (package / "bin").symlink_to("../../bin")
        for source in SOURCES:
            if (ROOT / source).exists():
                shutil.copytree(ROOT / source, stage / source, ignore=IGNORED)
        for folder in folders:
            shutil.copytree(folder, stage / folder.resolve().name, ignore=IGNORED)
        compress(stage, output / "kiln.tar.xz", level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs="*", type=Path, help="more to take, such as conformance and yardstick")
    add("--program", action="append", type=Path, default=[], help="another program, such as a test")
    add("--build", type=Path, default=ROOT / "build")
    add("--output", type=Path, default=ROOT / "dist/gpu")
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    programs = [options.build / "bin/kiln", *options.program]
    pack_libraries(programs, options.output)
    pack_project(options.build, programs, options.folders, options.output)
    shutil.copy(ROOT / "scripts/run_packed.sh", options.output / "run")
    size = sum(file.stat().st_size for file in options.output.iterdir())
    print(f"{options.output}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
