"""The `kiln` command of the wheel, which hands over to the program inside the package."""

import os
import signal
import sys

from kiln import PROGRAM


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if sys.argv[1:2] == ["doctor"]:
        os.environ.setdefault("KILN_PYTHON", sys.executable)  # PATH may lead to another.
    os.execv(PROGRAM, ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
