"""`kiln doctor`, on machines that are well and on machines that are not."""

import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

import kiln

SECRET = "s3cret-0123456789abcdef"
FAKES = os.environ.get("FAKE_DRIVERS", "")
needs_fakes = pytest.mark.skipif(not FAKES, reason="CTest names the fake drivers")
NVRTC_13 = f"{FAKES}/libfake_nvrtc.so"


def driver(failing="", name="old_driver"):
    """It is for CUDA 12.2, and its launches write nothing."""
    return {"LD_LIBRARY_PATH": f"{FAKES}/{name}", "OLD_DRIVER_FAILS": failing}


def environment(folder):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("KILN_")}
    return clean | {"XDG_CACHE_HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def doctor(tmp_path):
    def doctor(*options, problems=0, program=(kiln.PROGRAM,), before=None, **variables):
        env = environment(tmp_path) | {name: str(value) for name, value in variables.items()}
        if program == (kiln.PROGRAM,):
            env.setdefault("KILN_PYTHON", sys.executable)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [*program, "doctor", *options]
        done = subprocess.run(command, env=env, preexec_fn=before, timeout=60, **streams)
        text = done.stdout
        assert (done.returncode, text.count("PROBLEM")) == (min(problems, 1), problems), text
        assert len(re.findall(r"PROBLEM: .*\n {10}\S", text)) == problems, "each has a remedy"
        assert SECRET not in text
        return text

    return doctor


@contextlib.contextmanager
def serving(**variables):
    """Gives the variables that lead to the server."""
    # pytest's own folders have paths too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "token").write_text(SECRET)
        client = {"KILN_SERVER": f"unix:{folder}/s", "KILN_TOKEN_FILE": f"{folder}/token"}
        command = [kiln.PROGRAM, "serve", "--listen", client["KILN_SERVER"], "--workers=1"]
        env = environment(folder) | client | variables
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline()
                yield client
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def server():
    with serving() as client:
        yield client


def test_a_machine_with_no_gpu_is_well_and_is_left_as_it_was(doctor, tmp_path):
    text = doctor(KILN_RECORD=tmp_path / "graphs", KILN_PORT="from Kubernetes")
    topics = " ".join(line.split()[0] for line in text.splitlines()[:-1])
    assert topics == "kiln variables CPU GPU NVRTC PyTorch cache server kernel"
    assert f"{kiln._kiln.resolve_target('host', 0)}, compiled here by kiln-" in text
    assert "KILN_PORT (not kiln's)" in text
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["total"]


def test_a_kernel_runs_on_the_gpu(doctor, gpu):
    text = doctor(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    assert re.search(r"cuda:sm_\d+, compiled here by .*: correct", text)


def test_every_bad_variable_is_named_and_the_checks_go_on(doctor):
    bad = {"KILN_WORKERS": "many", "KILN_DISK_CACHE": "big", "KILN_TRACES": "of"}
    bad |= {"KILN_NO_FALLBACK": "2", "KILN_TARGET": "gpu"}
    text = doctor(problems=7, KILN_SEVER="x", KILN_TOKEN=SECRET, **bad)
    assert all(f"PROBLEM: {name}: " in text for name in bad)
    assert "Did you mean KILN_SERVER?" in text and "Did you mean KILN_TOKEN_FILE?" in text
    assert ": correct" in text


def test_a_missing_compiler_and_a_damaged_bundle(doctor):
    text = doctor(problems=2, KILN_PROGRAM="/absent", KILN_BUNDLE=__file__)
    assert "cannot start '/absent'" in text and "is not a bundle" in text


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))


def test_a_cache_that_cannot_be_used(doctor, tmp_path):
    assert "Not a directory" in doctor(problems=1, KILN_CACHE_DIR=f"{__file__}/cache")
    assert "PROBLEM: cannot write" in doctor(problems=1, before=fill_the_disk)
    assert "too small" in doctor(problems=1, KILN_DISK_CACHE="4")
    tmp_path.chmod(0o777)
    assert "other users can write" in doctor(problems=1, KILN_CACHE_DIR=tmp_path)
    assert "cache     off" in doctor(KILN_CACHE_DIR=tmp_path, KILN_DISK_CACHE="0")


def with_pytorch(folder, version):
    """One that cannot be imported."""
    (folder / "torch.py").write_text("raise SystemExit")
    (folder / "torch-0.dist-info").mkdir(exist_ok=True)
    (folder / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    return {"PYTHONPATH": f"{folder}:{Path(kiln.__file__).parents[1]}"}


def test_pytorch_is_judged_by_its_version_alone(doctor, tmp_path):
    assert "2.9.1 in" in doctor(problems=1, **with_pytorch(tmp_path, "2.9.1"))
    text = doctor(program=(sys.executable, "-m", "kiln"), **with_pytorch(tmp_path, "3.0.0a0+git"))
    assert f"3.0.0a0+git in {sys.executable}; kiln is tested up to" in text
    assert "does not run" in doctor("--python", "/absent", problems=1)


def test_the_oldest_pytorch_that_ci_runs_is_accepted(doctor, tmp_path):
    manifest = Path(__file__).parents[2] / "pixi.toml"
    if not manifest.exists():
        pytest.skip("a pack has no manifest")
    pins = tomllib.loads(manifest.read_text())["feature"]["oldest-torch"]["dependencies"]
    version = pins["pytorch-cpu"].replace("*", "0+cpu")
    assert f"{version} in {sys.executable}\n" in doctor(**with_pytorch(tmp_path, version))


def test_a_server_and_the_fallback_both_compile(doctor, server):
    text = doctor(**server)
    assert re.findall(r"compiled (.*) by .*: correct", text) == ["on the server", "here"]
    assert "compiled here" not in doctor(KILN_NO_FALLBACK="1", KILN_PROGRAM="/absent", **server)


def test_a_replica_that_is_down_is_named(doctor, server):
    both = f"unix:/absent,{server['KILN_SERVER']},"
    text = doctor("--server", both, problems=1, **server)
    assert "the server 'unix:/absent' is unavailable" in text
    assert "compiled on the server by" in text
    assert "an empty address" in doctor("--server", ",", problems=1)


def test_a_silent_server_is_given_up(doctor):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        text = doctor("--server", address, "--insecure", problems=1, KILN_TIMEOUT="0.3")
    assert f"PROBLEM: the server '{address}'" in text


def test_bad_credentials_and_a_bad_pin(doctor, server, tmp_path):
    (tmp_path / "token").write_text(SECRET + "-wrong")
    text = doctor("--token-file", tmp_path / "token", problems=1, **server)
    assert "the token is wrong" in text and "Check KILN_TOKEN_FILE" in text
    assert "kiln-0" in doctor(problems=1, KILN_FINGERPRINT="kiln-0", **server)


def test_a_secret_in_the_wrong_place_is_not_shown(doctor, server):
    assert "must name a file" in doctor("--token-file", SECRET, problems=1, **server)
    assert "no user or password" in doctor(problems=1, KILN_SERVER=f"me:{SECRET}@127.0.0.1:1")
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}"
    files = {"KILN_TLS_CERT": __file__, "KILN_TLS_KEY": key}  # The line above passes for PEM.
    assert "not its text" in doctor(problems=1, KILN_SERVER="127.0.0.1:1", **files)


@needs_fakes
@pytest.mark.parametrize(
    ("machine", "problems", "finding"),
    [
        (driver("no GPU"), 0, "none: cannot start CUDA: no CUDA-capable device"),
        (driver(name="too_old_driver"), 1, "update it to version 525"),
        (driver("cuInit"), 1, "driver mismatch"),
        (driver("sm_70"), 1, "GPU 0 is sm_70, but kiln needs"),
        (driver("cuLibraryLoadData"), 1, "cannot run code for cuda:sm_90"),
        (driver(), 1, "cuda:sm_90, compiled here: the result is wrong"),
        (driver() | {"KILN_NVRTC": NVRTC_13}, 1, "NVRTC 13 needs 580"),
        (driver() | {"KILN_NVRTC": "/absent"}, 1, "needs KILN_SERVER or KILN_BUNDLE"),
        (driver("no GPU") | {"KILN_NVRTC": "/absent"}, 0, "NVRTC     none"),
    ],
)
def test_gpus_drivers_and_nvrtc(doctor, machine, problems, finding):
    assert finding in doctor(problems=problems, **machine)


@needs_fakes
def test_a_driver_that_hangs_is_given_up(doctor):
    text = doctor("--patience=3", problems=1, **driver("hang"))
    assert "driver    PROBLEM: no answer within 3 s" in text and ": correct" in text


@needs_fakes
def test_the_servers_nvrtc_must_suit_this_driver(doctor):
    with serving(KILN_NVRTC=NVRTC_13) as server:
        text = doctor(problems=1, KILN_NVRTC="/absent", **server, **driver())
    assert "give the server NVRTC 12" in text
