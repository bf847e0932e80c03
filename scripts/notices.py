#!/usr/bin/env python3
"""Writes the licence notices of the third-party code in a distribution of kiln.

The texts are those that came with the conda packages of the build.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import bundle

FILE_NAME = "THIRD_PARTY_NOTICES.txt"

# Linked statically, or compiled in from their headers.
COMPILED_IN = [
    "cli11",
    "cuda-cudart-dev",
    "cuda-nvrtc-dev",
    "dlpack",
    "flatbuffers",
    "fmt",
    "gcc_impl",
    "libabseil",
    "libgrpc",
    "libhiredis",
    "libprotobuf",
    "llvmdev",
    "nanobind",
    "nlohmann_json",
    "numpy",
    "openssl",
    "prometheus-cpp",
    "python",
    "spdlog",
]


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    build: str
    licence: str
    files: tuple[Path, ...]
    info: Path
    """The folder of its metadata in the package cache, which an environment does not receive."""

    def licence_folder(self) -> Path:
        if not self.info.is_dir():
            sys.exit(f"{self.info} is gone from the package cache: run `pixi reinstall`")
        return self.info / "licenses"

    def texts(self) -> list[str]:
        found = [file for file in self.licence_folder().rglob("*") if file.is_file()]
        # GCC's packages install theirs instead.
        found = found or [file for file in self.files if "/share/licenses/" in str(file)]
        if not found:
            sys.exit(f"the package {self.name} has no licence text")
        # prometheus-cpp holds CivetWeb, whose notice is only at the top of its header.
        headers = [file for file in self.files if file.name == "civetweb.h"]
        return [*map(read, sorted(found)), *(read(file).partition("*/")[0] for file in headers)]

    def heading(self) -> str:
        home = json.loads((self.info / "about.json").read_bytes()).get("home", "")
        return f"{self.name} {self.version} ({self.build}), {self.licence}\n  {home}".rstrip()


def read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace").strip("\n")


def installed_packages(environments: Iterable[Path]) -> Iterator[Package]:
    for environment in map(Path.resolve, environments):
        for path in sorted(environment.glob("conda-meta/*.json")):
            record = json.loads(path.read_bytes())
            yield Package(
                name=record["name"].partition("_linux-")[0],
                version=record["version"],
                build=record["build"],
                licence=record.get("license", ""),
                files=tuple(environment / file for file in record["files"]),
                info=Path(record["extracted_package_dir"], "info"),
            )


def named(packages: Sequence[Package], name: str) -> Package:
    found = next((package for package in packages if package.name == name), None)
    return found or sys.exit(f"the environment has no package {name}")


def owners(packages: Sequence[Package], files: Iterable[Path]) -> list[Package]:
    owner = {file: package for package in packages for file in package.files}
    return [owner.get(file.resolve()) or sys.exit(f"no package has {file}") for file in files]


def write(output: Path, bundled: Iterable[Path]) -> None:
    """`bundled` are the files of the environment that the distribution has copies of."""
    # A conda recipe keeps the compiler in an environment of its own.
    recipe = [Path(os.environ[name]) for name in ("PREFIX", "BUILD_PREFIX") if name in os.environ]
    in_recipe = "CONDA_BUILD" in os.environ
    packages = list(installed_packages(recipe if in_recipe else [bundle.ENVIRONMENT]))
    used = [named(packages, name) for name in COMPILED_IN] + owners(packages, bundled)
    # GCC's packages have only their exception to the GPL, and not the GPL itself.
    gpl = read(named(packages, "binutils_impl").licence_folder() / "COPYING3")

    headings_of: dict[str, list[str]] = {}
    for _, package in sorted({package.name: package for package in used}.items()):
        for text in package.texts() + [gpl] * package.licence.startswith("GPL-3.0"):
            headings_of.setdefault(text, []).append(package.heading())

    sections = ["kiln includes code of these projects, from conda-forge's packages of them."]
    for text, headings in headings_of.items():
        sections.append("\n".join(["=" * 80, *dict.fromkeys(headings), "-" * 80, text]))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help=f"where to write {FILE_NAME}")
    add("--bundled", nargs="*", type=Path, default=[], help="files copied from the environment")
    add("--libraries-of", type=Path, metavar="PROGRAM", help="its libraries are bundled too")
    options = parser.parse_args()
    libraries = bundle.libraries_of([options.libraries_of]) if options.libraries_of else {}
    write(options.folder / FILE_NAME, [*options.bundled, *libraries.values()])


if __name__ == "__main__":
    main()
