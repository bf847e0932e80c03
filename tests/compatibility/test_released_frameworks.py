"""The released programs that need PyTorch or Matplotlib.

They are slow, so each runs here only once the current manual no longer has it word for word.
"""

import sys
from pathlib import Path

import pytest

from tests.docs.manual import ROOT, Page
from tests.docs.user import as_one_script, skip_without_its_frameworks

RELEASE = Path(__file__).with_name("db674ce")
UNCHANGED = "it is unchanged, and the current manual's tests run it"


def test_the_backends_first_program(run):
    (block,) = Page(RELEASE / "manual/pytorch.md").runnable("python")
    if block.code in [now.code for now in Page(ROOT / "docs/pytorch.md").runnable("python")]:
        pytest.skip(UNCHANGED)
    skip_without_its_frameworks(block.code)
    assert "forward" in run(sys.executable, "-", stdin=as_one_script([block]))


@pytest.mark.parametrize(
    ("files", "result"),
    [(["fit_resonances.py"], "wrote"), (["torchrun/run.py", "torchrun/train.py"], "final loss")],
)
def test_an_example(files, result, run):
    def texts(root):
        paths = [root / "examples" / file for file in files]
        return [path.read_text() for path in paths if path.exists()]

    if texts(RELEASE) == texts(ROOT):
        pytest.skip(UNCHANGED)
    skip_without_its_frameworks("".join(texts(RELEASE)))
    assert result in run(sys.executable, f"examples/{files[0]}")
