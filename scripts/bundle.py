#!/usr/bin/env python3
"""Copies programs to FOLDER/bin and their libraries to FOLDER/lib, to run where neither is.

Usage: bundle.py FOLDER PROGRAM...
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


def libraries_of(programs: Sequence[Path]) -> dict[str, Path]:
    """The libraries that come from this environment, by the names that the programs ask for."""
    listing = subprocess.check_output(["ldd", *programs], text=True)
    environment = Path(os.environ.get("CONDA_PREFIX", sys.prefix)).resolve()
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    return {name: path for name, path in found.items() if path.is_relative_to(environment)}


def copy_libraries(libraries: Mapping[str, Path], folder: Path) -> None:
    for name, path in libraries.items():
        _copy_stripped(path, folder / "lib" / name)


def copy_programs(programs: Sequence[Path], folder: Path) -> None:
    for program in programs:
        copy = folder / "bin" / program.name
        _copy_stripped(program, copy)
        subprocess.run(
            ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", copy], check=True
        )


def _copy_stripped(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([os.environ.get("STRIP", "strip"), "-o", destination, source], check=True)


if __name__ == "__main__":
    folder, *programs = map(Path, sys.argv[1:])
    copy_programs(programs, folder)
    copy_libraries(libraries_of(programs), folder)
