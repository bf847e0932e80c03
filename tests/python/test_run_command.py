"""`kiln run`, on files as NumPy writes them."""

import io
import json
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest

import kiln

CUBE = np.arange(2 * 3 * 5 * 37, dtype=np.float32).reshape(37, 3, 5, 2)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.fixture
def run(tmp_path):
    def run(dtype, data, *options, formula=lambda g, x: x.flip(0)):
        g = kiln.GraphBuilder()
        g.output("y", formula(g, g.input("x", dtype, ["a", "b", "c", "d"])))
        (tmp_path / "graph.json").write_text(json.dumps(g.to_dict()))
        (tmp_path / "x.npy").write_bytes(data)
        command = [kiln.PROGRAM, "run", "graph.json", "--input", "x=x.npy", "--output-dir", "out"]
        return subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("dtype", "array", "version"),
    [
        ("f32", CUBE, (2, 0)),
        ("f32", CUBE, (3, 0)),
        ("f32", np.asfortranarray(CUBE), None),
        ("c128", np.asfortranarray(CUBE * (1 + 2j), ">c16"), None),
        ("i16", CUBE.astype(">i2"), None),
        ("u8", CUBE % 3 == 0, None),
        ("bf16", CUBE.astype(ml_dtypes.bfloat16), None),
        ("bf16", CUBE.astype(ml_dtypes.bfloat16).view(np.uint16), None),
        ("f8e4m3fn", (CUBE % 9).astype(ml_dtypes.float8_e4m3fn), None),
        ("f8e5m2", (CUBE % 9).astype(ml_dtypes.float8_e5m2), None),
    ],
)
def test_every_spelling_of_a_file_is_read(run, tmp_path, dtype, array, version):
    assert run(dtype, saved(array, version)).stderr == ""
    wanted = array[::-1].astype(array.dtype.newbyteorder("="), order="C")
    got = np.load(tmp_path / "out/y.npy")
    assert (got.shape, got.tobytes()) == (wanted.shape, wanted.tobytes())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(CUBE)[:-1], "bytes of data"),
        (saved(CUBE) + b"\0", "bytes of data"),
        (saved(CUBE)[:40], "ends within"),
        (saved(CUBE).replace(b"'shape'", b"'shapo'"), "header is damaged"),
        (
            saved(CUBE).replace(b"(37, 3, 5, 2), }" + b" " * 9, b"(37, 3, 5, 2000000000), }"),
            "takes",
        ),
        (b"PK\x03\x04" + bytes(30), ".npz"),
        (saved(np.zeros(2, "f4,f4")), "structured"),
        (saved(np.array(["text"])), "which kiln lacks"),
        (saved(CUBE.astype(np.float64)), "holds f64"),
    ],
    ids=["short", "long", "header", "key", "huge", "archive", "fields", "text", "dtype"],
)
def test_a_bad_file_gets_one_line_and_no_output(run, tmp_path, data, message):
    done = run("f32", data)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "x.npy" in done.stderr
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("source", ["x.npy", "graph.json"])
def test_an_output_never_replaces_what_was_read(run, tmp_path, source, link):
    assert run("f32", saved(CUBE)).returncode == 0
    before = (tmp_path / source).read_bytes()
    (tmp_path / "out/y.npy").unlink()
    link(tmp_path / source, tmp_path / "out/y.npy")
    done = run("f32", saved(CUBE))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"would replace the input '{source}'" in done.stderr
    assert (tmp_path / source).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run g.json --input x=y.npy --output-dir .", "the input 'y.npy'"),
        ("run g.json --input x=y.npy --output-dir new/..", "the input 'y.npy'"),
        ("run g.json --input x=y.npy --output-dir linked", "the output 'linked/y.npy'"),
        ("run escaping.json --input x=y.npy --output-dir linked", "../y"),
        ("compile g.json --export g.json", "the input 'g.json'"),
        ("grad g.json --wrt x --output ./g.json", "the input 'g.json'"),
        ("grad g.json --wrt x --input x=y.npy --output y.npy", "the input 'y.npy'"),
    ],
)
def test_outputs_that_collide_are_refused_and_nothing_is_written(tmp_path, command, message):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["n"])
    g.output("y", -x)
    g.output("z", x + 1)
    (tmp_path / "g.json").write_text(json.dumps(g.to_dict()))
    (tmp_path / "escaping.json").write_text(json.dumps(g.to_dict()).replace('"y"', '"../y"'))
    np.save(tmp_path / "y.npy", CUBE.ravel())
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/y.npy").write_text("an earlier result")
    (tmp_path / "linked/z.npy").symlink_to("y.npy")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    done = subprocess.run([kiln.PROGRAM, *command.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 2
    assert message in done.stderr.decode()
    assert contents() == before


@pytest.mark.parametrize("scalar", ["-inf", "-1e-3", "-2"])
def test_a_scalar_may_begin_with_a_minus(run, tmp_path, scalar):
    done = run("f32", saved(CUBE), "--scalar", scalar, formula=lambda g, x: x + g.scalar(0))
    assert done.stderr == ""
    np.testing.assert_array_equal(np.load(tmp_path / "out/y.npy"), CUBE + np.float32(scalar))


@pytest.mark.skipif("FAKE_DRIVERS" not in os.environ, reason="CTest names the fake drivers")
@pytest.mark.parametrize(
    ("driver", "failing_call", "message"),
    [
        ("too_old_driver", "", "update it to version 525 or later"),
        ("old_driver", "cuInit", "cannot start CUDA: driver mismatch; check nvidia-smi"),
        ("old_driver", "cuLibraryLoadData", "driver for CUDA 12.2) cannot run code for cuda:sm_90"),
    ],
)
def test_an_old_driver_is_named(run, monkeypatch, driver, failing_call, message):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.path.join(os.environ["FAKE_DRIVERS"], driver))
    monkeypatch.setenv("OLD_DRIVER_FAILS", failing_call)
    result = run("f32", saved(CUBE), "--target", "cuda")
    assert result.returncode > 0
    assert message in result.stderr
