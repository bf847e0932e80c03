import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sample_graphs import axpy, flip

import kiln

X = np.arange(6, dtype=np.float32)


def scaled(value):
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", ["n"]) * value)
    return g


def test_a_dict_bytes_a_path_and_a_builder_are_one_graph(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(json.dumps(flip().to_dict()))
    graphs = flip(), flip().to_dict(), path.read_bytes(), path, str(path)
    kernels = [kiln.compile(graph) for graph in graphs]
    assert len({kernel.key for kernel in kernels}) == 1
    assert kernels[-1].origin == "memory"
    assert (kernels[0].input_names, kernels[0].output_names) == (["x"], ["y"])
    assert kiln.compile(flip(), cache=False).origin == "compiled"


def test_examples_bind_the_symbols():
    kernel = kiln.compile(flip(), inputs=[X])
    assert kernel.key != kiln.compile(flip()).key
    np.testing.assert_array_equal(kernel(X)[0], X[::-1])
    with pytest.raises(kiln.InvalidError, match=r"x. has shape \[5\], but the kernel takes \[6\]"):
        kernel(X[:5])


@pytest.mark.parametrize("value", [float("-inf"), np.float32(1.5), np.int64(3)])
def test_a_graph_may_hold_what_json_lacks(value):
    np.testing.assert_array_equal(kiln.compile(scaled(value))(X + 1)[0], (X + 1) * value)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ({"inputs": [], "nodes": [{"name": "y", "op": "nope"}], "outputs": ["y"]}, {}, "nope"),
        ("missing.json", {}, "missing.json: cannot read"),
        ('{"inputs": []}', {}, "json.loads"),
        (3, {}, "not int"),
        (flip(), {"target": "tpu"}, "unknown target"),
        (flip(), {"inputs": [X, X]}, "1 inputs, but got 2"),
        (flip(), {"inputs": [X.astype(np.float64)]}, "its example is f64"),
    ],
)
def test_bad_requests_say_why(graph, options, message):
    with pytest.raises(kiln.InvalidError, match=message):
        kiln.compile(graph, **options)


def test_a_batch_keeps_its_order_and_names_a_bad_graph():
    kernels = kiln.compile_batch([scaled(k) for k in (2, 3, 4)], inputs=[None, [X], None])
    assert [kernel(X)[0][1] for kernel in kernels] == [2, 3, 4]
    with pytest.raises(kiln.InvalidError, match=r"^graph 1: "):
        kiln.compile_batch([flip(), {}])
    assert kiln.compile_batch([]) == []


def test_explain_and_hash():
    assert kiln.compile(axpy()).key in kiln.explain(axpy())
    assert "digraph" in kiln.explain(axpy(), picture=True)
    assert kiln.canonical_hash(scaled(2)) != kiln.canonical_hash(scaled(3))


def test_a_dead_child_is_replaced_and_finds_the_disk_cache():
    kiln.compile(flip())
    os.kill(kiln._agent._connection._child.pid, signal.SIGKILL)
    assert kiln.compile(flip()).origin == "disk"


def test_a_missing_program_is_named(monkeypatch):
    monkeypatch.setenv("KILN_PROGRAM", "/no/such/kiln")
    with pytest.raises(kiln.UnavailableError, match="KILN_PROGRAM"):
        kiln.compile(flip())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_compiles_and_launches():
    x = np.arange(1 << 20, dtype=np.float32)
    kernel = kiln.compile(flip())
    kernel(x)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            os._exit(0 if kernel(x)[0][0] == x[-1] and kiln.compile(scaled(7))(X)[0][1] == 7 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert kiln.compile(flip()).origin == "memory"


def test_threads_compile_and_launch_together():
    x = np.ones(1 << 19, np.float32)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda k: kiln.compile(scaled(k % 3))(x)[0].sum() / x.size, range(24))
        assert list(sums) == [k % 3 for k in range(24)]
