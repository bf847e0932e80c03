"""Kernels that leave their process, as artifacts and as pickles."""

import copy
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sample_graphs import flip

import kiln

X = np.arange(6, dtype=np.float32)


def compile_command(*arguments):
    return subprocess.run([kiln.PROGRAM, "compile", *arguments], capture_output=True, text=True)


@pytest.fixture
def graph(tmp_path):
    path = tmp_path / "flip.json"
    path.write_text(json.dumps(flip().to_dict()))
    return path


def test_the_command_writes_what_load_runs_with_no_compiler(graph, tmp_path, monkeypatch):
    path = tmp_path / "flip.kiln"
    assert compile_command(graph, "--output", path).returncode == 0
    assert path.read_bytes() == kiln.compile_artifact(graph)
    monkeypatch.setenv("KILN_PROGRAM", "/no/such/kiln")
    for kernel in kiln.load(path), kiln.load(str(path)), kiln.load(path.read_bytes()):
        np.testing.assert_array_equal(kernel(X)[0], X[::-1])
        assert (kernel.input_names, kernel.output_names) == (["in0"], ["out0"])


def test_the_command_writes_one_artifact_and_never_over_its_graph(graph, tmp_path):
    text, path = graph.read_text(), tmp_path / "out"
    for arguments, message in [
        ([graph, graph, "--output", path], "one graph and one target"),
        ([graph, "--target", "host,cuda:sm_90", "--output", path], "one graph and one target"),
        ([graph, "--output", graph], "flip.json"),
        ([graph, "--output", path, "--export", path], "another output"),
    ]:
        result = compile_command(*arguments)
        assert result.returncode == 2
        assert message in result.stderr
    assert graph.read_text() == text
    assert not path.exists()


def test_load_says_what_is_wrong(graph):
    artifact = kiln.compile_artifact(flip())
    for given, message in [
        (graph, "flip.json: the bytes are not a kiln artifact"),
        ("missing.kiln", "missing.kiln: cannot read the artifact"),
        (artifact[:-40], "damaged"),
        (3, "not int"),
    ]:
        with pytest.raises(kiln.InvalidError, match=message):
            kiln.load(given)
    with pytest.raises(kiln.InvalidError, match="no graph to compile again"):
        kiln.load(artifact)(X[::2])


def test_a_pickle_runs_in_a_process_with_no_compiler():
    kernels = [kiln.compile(flip()), kiln.load(kiln.compile_artifact(flip()))]
    script = """
import pickle, sys, numpy
for kernel in pickle.load(sys.stdin.buffer):
    print(kernel.input_names, *kernel(numpy.arange(3, dtype="f")))
"""
    environment = os.environ | {"KILN_PROGRAM": "/no/such/kiln"}
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, input=pickle.dumps(kernels), env=environment)
    assert printed == b"['x'] [2. 1. 0.]\n['in0'] [2. 1. 0.]\n"


def test_a_copy_keeps_its_key_and_compiles_for_new_strides():
    kernel = kiln.compile(flip())
    twin = copy.deepcopy(kernel)
    assert twin.key == kernel.key
    np.testing.assert_array_equal(twin(X[::2])[0], X[::2][::-1])


def test_a_pickle_whose_code_does_not_suit_is_compiled_again():
    artifact = kiln.compile_artifact(flip())
    root = int.from_bytes(artifact[:4], "little")
    table = root - int.from_bytes(artifact[root : root + 4], "little", signed=True)
    abi = root + int.from_bytes(artifact[table + 4 : table + 6], "little")
    newer = artifact[:abi] + b"\xff" + artifact[abi + 1 :]

    def from_a_newer_kiln(kernel):
        return pickle.loads(pickle.dumps(kernel).replace(artifact, newer))

    np.testing.assert_array_equal(from_a_newer_kiln(kiln.compile(flip()))(X)[0], X[::-1])
    with pytest.raises(kiln.IncompatibleError, match="ABI 255"):
        from_a_newer_kiln(kiln.load(artifact))
