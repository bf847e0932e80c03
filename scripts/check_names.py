#!/usr/bin/env python3
"""Fails if two files define one type. C++ then lets the linker mix up their functions, silently."""

import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# clang-format keeps what is at the level of a namespace in the first column.
SCOPE_OR_TYPE = re.compile(
    r"^namespace ?(?P<opens>[\w:]*) \{$|^(?P<closes>\})  // namespace"
    r"|^(?:struct|class|union|enum class|enum) (?P<type>[\w:]+)(?: final)?(?: : [^;{]*)? \{",
    re.MULTILINE,
)


def main() -> int:
    files = subprocess.check_output(["git", "ls-files", "src", "python/extension"], text=True)
    homes = defaultdict(set)
    for path in (x for x in map(Path, files.splitlines()) if x.suffix in (".h", ".cc")):
        scopes: list[str] = []
        for match in SCOPE_OR_TYPE.finditer(path.read_text()):
            if match["opens"] is not None:
                scopes.append(match["opens"])
            elif match["closes"]:
                scopes.pop()
            elif all(scopes):  # An unnamed namespace is its file's own.
                homes["::".join([*scopes, match["type"]])].add(str(path))
    clashes = {name: paths for name, paths in homes.items() if len(paths) > 1}
    for name, paths in clashes.items():
        print(f"{name} is defined in {' and '.join(sorted(paths))}")
    return bool(clashes)


if __name__ == "__main__":
    sys.exit(main())
