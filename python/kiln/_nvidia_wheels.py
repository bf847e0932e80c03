"""Tells the `kiln` program where NVIDIA's wheels are, since it cannot see Python's path."""

import os
import sys


def announce(program: str) -> None:
    """It finds those beside a wheel by itself, but not a base environment's or a user's."""
    if os.path.islink(program):
        return  # A build or a prefix, which has an NVRTC of its own.
    beside = os.path.abspath(os.path.join(program, "../../../nvidia"))
    folders = [os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path]
    if others := [folder for folder in folders if folder != beside and os.path.isdir(folder)]:
        os.environ["KILN_NVIDIA_WHEELS"] = os.pathsep.join(others)
