"""The released manual's programs still run. docs/compatibility.md says what may change."""

import functools
import json
import os
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kiln
from tests.docs.manual import Page
from tests.docs.user import as_one_script, help_of

RELEASE = Path(__file__).with_name("db674ce")
NAMES = json.loads((RELEASE / "names.json").read_text())
BUILT = os.environ.get("RELEASED_PROGRAMS")
needs_build = pytest.mark.skipif(not BUILT, reason="CTest names the C and C++ programs")

# What each page's program must have computed, in its own variables.
RESULTS = {
    "README.md": "np.testing.assert_allclose(y, np.ones((8, 4096)), 1e-5)",
    "python.md": "np.testing.assert_allclose(y, np.ones((8, 4096)), 1e-5)",
    "event-kernels.md": """
gap = 1.2**2 - np.linspace(1, 2, 100_000)
size = gap**2 + 0.12**2
np.testing.assert_allclose(nll, np.log(size).sum())
np.testing.assert_allclose(slopes, [((4.8 * gap + 0.024) / size).sum(), (0.288 / size).sum()])
""",
    "gradients.md": """
unit = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
np.testing.assert_allclose(grad_weight, (d_y * unit).sum(0), 1e-4)
""",
    "products.md": "assert 'attention' in kiln.explain(g)",
}


def page(name):
    return Page(RELEASE / "manual" / name)


@pytest.mark.parametrize("name", RESULTS)
def test_the_python(name, run):
    run(sys.executable, "-", stdin=as_one_script(page(name).runnable("python")) + RESULTS[name])


@pytest.mark.parametrize("name", ["frameworks.md", "gradients.md", "operating.md"])
def test_the_commands(name, run):
    run("bash", "-euxo", "pipefail", "-c", as_one_script(page(name).runnable("sh")))


@pytest.mark.parametrize("name", ["event-kernels.md", "graph-format.md"])
def test_the_graphs(name):
    (block,) = page(name).runnable("json")
    assert len(kiln.canonical_hash(json.loads(block.code))) == 64


def test_the_demo(run):
    assert run(sys.executable, "examples/demo.py").count("matches NumPy") == 2


def test_every_option_and_python_name_remains():
    for command, options in NAMES["options"].items():
        assert set(options.split()) <= set(re.findall(r"--[\w-]+", help_of(command)))
    for name in NAMES["python"].split():
        assert functools.reduce(getattr, name.split("."), kiln)


@needs_build
def test_the_cpp_example(run):
    assert run(f"{BUILT}/released_rms_norm") == "0 1.2 0 -1.6 \n"


@needs_build
def test_the_cpp_builders(run):
    graphs = json.loads(run(f"{BUILT}/released_manual"))
    norm, recurrence, backward, slopes = kiln.compile_batch(graphs, cache=False)
    assert (norm(np.full((2, 4096), 3, ml_dtypes.bfloat16))[0] == 1).all()
    a, b, c = np.float32([[2, 3], [4, 5], [6, 7]])
    assert [x.tolist() for x in recurrence(np.ones((), np.float32), a, b)] == [[6, 23], 23]
    assert [x.tolist() for x in backward(a, b, c)] == [[24, 35], [12, 21]]
    np.testing.assert_allclose(slopes(np.zeros(1), scalars=[1, 1])[0], [3, 1])


@needs_build
def test_the_client_that_has_only_the_proto_files_and_the_c_header(run):
    script = f"""
        protoc --proto_path={RELEASE}/proto --python_out=. {RELEASE}/proto/kiln/v1/*.proto
        kiln serve --listen unix:kiln.sock --workers 1 >/dev/null 2>&1 &
        kiln health --server unix:kiln.sock --connect-timeout 30
        launch={BUILT}/released_launch
        PYTHONPATH=. python examples/bare_client/request.py kiln.sock $($launch) >artifact
        $launch artifact
    """
    assert run("bash", "-euo", "pipefail", "-c", script) == "serving\n14 77\n"
