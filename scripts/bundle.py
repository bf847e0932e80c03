#!/usr/bin/env python3
"""Copies programs to FOLDER/bin and their libraries to FOLDER/lib, to run where neither is."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

ENVIRONMENT = Path(os.environ.get("CONDA_PREFIX", sys.prefix))


def libraries_of(programs: Sequence[Path]) -> dict[str, Path]:
    """The libraries that come from this environment, by the names that the programs ask for."""
    listing = subprocess.check_output(["ldd", *programs], text=True)
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    return {
        name: path for name, path in found.items() if path.is_relative_to(ENVIRONMENT.resolve())
    }


def copy_libraries(libraries: Mapping[str, Path], folder: Path) -> None:
    for name, path in libraries.items():
        copy = folder / name
        _copy_stripped(path, copy)
        _forget_environment(copy)


def copy_programs(programs: Sequence[Path], folder: Path) -> None:
    for program in programs:
        copy = folder / "bin" / program.name
        _copy_stripped(program, copy)
        subprocess.run(
            ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", copy], check=True
        )


def _forget_environment(library: Path) -> None:
    """Rewrites the paths that the installer wrote into a library, such as OpenSSL's.

    On another machine, whoever could create that folder would choose the library's configuration.
    """

    def relocate(match: re.Match[bytes]) -> bytes:
        root = b"/etc" if match[1].startswith(b"/ssl/cert") else b"/usr"
        return (root + match[1]).ljust(len(match[0]), b"\0")

    path = re.escape(bytes(ENVIRONMENT)) + rb"(/[^\0]*)"
    library.write_bytes(re.sub(path, relocate, library.read_bytes()))


def _copy_stripped(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([os.environ.get("STRIP", "strip"), "-o", destination, source], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="+", type=Path)
    parser.add_argument("--only-libraries", action="store_true", help="and into FOLDER itself")
    options = parser.parse_args()
    folder = options.folder
    if not options.only_libraries:
        copy_programs(options.programs, folder)
        folder /= "lib"
    copy_libraries(libraries_of(options.programs), folder)


if __name__ == "__main__":
    main()
