"""What users stored in format version 1 opens, whole. What was only cached is passed over.

Each line of graphs.jsonl is a conformance case: a graph or a region, with inputs and expected
outputs. Its `protobuf` and `recording` are what the release's own code wrote for it. Blobs and
regions come from the encoders of Fuel and KISS (MIT OR Apache-2.0). The artifact has the release's
schema and no code.
"""

import hashlib
import json
import subprocess
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

import kiln
from tests.reference.tensors import STORAGE

RELEASE = Path(__file__).with_name("db674ce")
STORED = RELEASE / "stored"
CASES = [json.loads(line) for line in (STORED / "graphs.jsonl").read_text().splitlines()]
TARGET = "host:x86-64"  # The recordings'.


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("KILN_SERVER", raising=False)
        yield


def command(*words):
    done = subprocess.run([kiln.PROGRAM, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def keys_of(*paths):
    lines = [line.split() for line in command("compile", *paths).splitlines()]
    return {Path(words[-1]).stem: words[0] for words in lines}


def as_request(program):
    """A CompileRequest's first two fields, the program and the target."""
    target = TARGET.encode()
    return BytesValue(value=program).SerializeToString() + bytes([0x12, len(target)]) + target


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for i, case in enumerate(CASES):
        (folder / f"recording{i}.kreq").write_bytes(b64decode(case["recording"]))
        (folder / f"protobuf{i}.kreq").write_bytes(as_request(b64decode(case["protobuf"])))
    return keys_of(folder)


def array(tensor):
    dtype = STORAGE[tensor["dtype"]]
    return np.frombuffer(b64decode(tensor["data"]), dtype).reshape(tensor["shape"])


@pytest.mark.parametrize("i", range(len(CASES)), ids=[case["name"] for case in CASES])
def test_a_graph_means_the_same_in_every_format(i, keys, tmp_path):
    case = CASES[i]
    inputs = {name: array(tensor) for name, tensor in case["inputs"].items()}
    if "kgrm" in case:
        (tmp_path / "graph.kgrm").write_bytes(bytes.fromhex(case["kgrm"]))
        kernel = kiln.compile(tmp_path / "graph.kgrm", TARGET, [inputs[n] for n in sorted(inputs)])
    else:
        kernel = kiln.compile(case["graph"], TARGET)
    assert keys[f"recording{i}"] == keys[f"protobuf{i}"] == kernel.key

    results = kernel(*map(inputs.get, kernel.input_names), scalars=case.get("scalars", []))
    outputs = dict(zip(kernel.output_names, results, strict=True))
    assert outputs.keys() == case["outputs"].keys()
    for name, tensor in case["outputs"].items():
        got, wanted = outputs[name], array(tensor)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "iu":
            np.testing.assert_array_equal(got, wanted)
        else:
            bounds = tensor.get("rtol", 0), tensor.get("atol", 0)
            np.testing.assert_allclose(got.astype(complex), wanted.astype(complex), *bounds)


def test_a_recording_keeps_its_target_extents_and_strides():
    examples = [np.empty((4096, 8), np.float32).T, np.empty(4096, np.float32)]
    text = kiln.explain(RELEASE / "examples/rms_norm.wire.json", "cuda:sm_90", examples)
    assert "strides of in0: [1, 8]" in text
    assert command("explain", STORED / "transposed.kreq") == text


def test_recordings_of_calls_from_python_compile():
    folder = STORED / "recordings"
    assert keys_of(folder).keys() == {path.stem for path in folder.iterdir()}


def test_an_old_artifact_is_refused_with_advice():
    with pytest.raises(kiln.IncompatibleError, match=r"has ABI 1, .*: compile it"):
        kiln.load(STORED / "empty.artifact")


def test_an_old_cache_entry_is_a_miss_and_can_be_purged(tmp_path):
    def sha256(data):
        return hashlib.sha256(data).digest()

    # The release's key, entry and running total. The compiler is the one in its manual.
    graph = RELEASE / "examples/rms_norm.wire.json"
    compiler = "kiln-f76273f2e89485fc/llvm-22.1.0"
    key = sha256(f"{kiln.canonical_hash(graph)}\n{TARGET}\n{compiler}\n".encode())
    artifact = (STORED / "empty.artifact").read_bytes()
    entry = tmp_path / "artifacts" / key.hex()[:2] / key.hex()
    entry.parent.mkdir(parents=True)
    entry.write_bytes(b"kiln-e1\n" + sha256(key + sha256(artifact)) + artifact)
    (tmp_path / "artifacts/total").write_bytes((4096).to_bytes(8, "little"))

    arguments = "compile", graph, "--target", TARGET, "--cache-dir", tmp_path
    assert [command(*arguments).split()[1] for _ in range(2)] == ["compiled", "disk"]
    assert command("cache", "purge", "--cache-dir", tmp_path).startswith("removed 2 entries")
