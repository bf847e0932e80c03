"""What users stored with a release still opens. A folder's number is its format's version."""

import subprocess
from pathlib import Path

import kiln

STORED = Path(__file__).with_name("stored")


def test_recordings_of_the_first_release_compile():
    folder = STORED / "recordings-1"
    text = subprocess.check_output([kiln.PROGRAM, "compile", folder], text=True)
    assert sorted(line.split()[-1] for line in text.splitlines()) == sorted(
        map(str, folder.iterdir())
    )
