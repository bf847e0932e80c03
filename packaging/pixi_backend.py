"""The build backend: scikit-build-core, run in the project's own pixi environment.

pip cannot supply LLVM, gRPC or a C++ compiler, so a build from source gets them as ./dev does.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core.build import build_sdist

__all__ = ["build_sdist", "build_wheel"]


def build_wheel(wheel_directory: str, *_arguments: Any, **_options: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["bash", "dev", "wheel", folder], check=True, env=_without_pips_isolation())
        (wheel,) = Path(folder).glob("*.whl")
        shutil.move(wheel, Path(wheel_directory, wheel.name))
    return wheel.name


def _without_pips_isolation() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
