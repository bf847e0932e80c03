"""Which NVRTC kiln chooses, and what it asks of each version."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kiln
from kiln import _nvidia_wheels

FAKES = Path(os.environ["FAKE_NVRTCS"])
GRAPH = Path(__file__).parents[2] / "examples/rms_norm.wire.json"


@pytest.fixture
def run(tmp_path):
    def run(releases, *arguments, **variables):
        wheels = ":".join(f"{FAKES}/{release}/nvidia" for release in releases)
        env = {"KILN_CACHE_DIR": str(tmp_path / "cache"), "KILN_NVIDIA_WHEELS": wheels} | variables
        result = subprocess.run([kiln.PROGRAM, *arguments], env=env, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


def test_installed_wheels_come_before_the_machines_and_12_before_13(run):
    assert run(["13.0"], "--version").endswith("/nvrtc-13.0\n")
    assert run(["13.0", "12.8"], "--version").endswith("/nvrtc-12.8\n")


def test_one_that_is_too_old_hides_no_other(run):
    assert run(["12.4", "13.0"], "--version").endswith("/nvrtc-13.0\n")
    assert run(["12.4"], "--version").endswith("/nvrtc-12.9\n")
    chosen = f"{FAKES}/12.4/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    assert "12.6 or later, which is too old (12.4)" in run([], "--version", KILN_NVRTC=chosen)


def test_each_version_gets_the_options_that_it_knows(run):
    old, new = (run([r], "compile", GRAPH, "--target", "cuda:sm_80") for r in ("12.8", "13.0"))
    assert "--fmad=false" in old
    for option in ("--no-cache", "--frandom-seed"):
        assert option in new
        assert option not in old


@pytest.mark.parametrize(
    ("release", "sm", "outcome"),
    [
        ("12.8", 89, "--gpu-architecture=sm_89 "),
        ("12.8", 103, "--gpu-architecture=sm_100 "),
        ("12.8", 121, "--gpu-architecture=sm_120 "),
        ("12.6", 100, "NVRTC 12.6 cannot compile for sm_100: install"),
    ],
)
def test_an_unknown_gpu_gets_its_familys_code_or_an_error(run, release, sm, outcome):
    assert outcome in run([release], "compile", GRAPH, "--target", f"cuda:sm_{sm}")


def test_one_versions_kernel_is_no_hit_for_another(run):
    command = ("compile", GRAPH, "--target", "cuda:sm_80")
    assert "compiled" in run([], *command)
    assert "disk" in run([], *command)
    assert "NVRTC refused" in run(["12.8"], *command)


def test_a_wheel_announces_nvidias_wheels_in_other_folders(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "path", [f"{FAKES}/{name}" for name in ("12.6", "absent", "13.0")])
    _nvidia_wheels.announce(kiln.PROGRAM)
    assert os.environ == {}
    _nvidia_wheels.announce(f"{FAKES}/12.6/kiln/bin/kiln")
    assert os.environ == {"KILN_NVIDIA_WHEELS": f"{FAKES}/13.0/nvidia"}
