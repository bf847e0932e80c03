"""Runs on an emulated Arm core, beside a kiln program for x86-64."""

import ctypes
import os
import subprocess

import numpy as np
import pytest

import kiln

TARGETS = {"neoverse-n1": "host:aarch64", "neoverse-n2": "host:aarch64-sve2"}
FLUSH_TO_ZERO = 1 << 24


def halve():
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", ["n"]) * 0.5)
    return g


def test_the_host_target_is_the_cores_own():
    assert kiln.compile(halve(), cache=False).target == TARGETS[os.environ["QEMU_CPU"]]


def test_code_for_another_cpu_is_refused():
    lacks_sve2 = os.environ["QEMU_CPU"] == "neoverse-n1"
    for target in ["host:x86-64", *["host:aarch64-sve2"] * lacks_sve2]:
        with pytest.raises(
            kiln.Error, match=f"compiled for {target}, but this CPU is host:aarch64"
        ):
            kiln.compile(halve(), target, cache=False)


def test_a_callers_flush_to_zero_mode_is_set_aside_and_restored():
    kernel = kiln.compile(halve(), cache=False)
    x = np.full(7, 8, np.uint32).view(np.float32)
    libm, mode = ctypes.CDLL("libm.so.6"), ctypes.c_uint(FLUSH_TO_ZERO)
    libm.fesetmode(ctypes.byref(mode))
    (y,) = kernel(x)
    libm.fegetmode(ctypes.byref(mode))
    libm.fesetmode(ctypes.byref(ctypes.c_uint(0)))
    assert y.view(np.uint32).tolist() == [4] * 7
    assert mode.value == FLUSH_TO_ZERO


def test_an_x86_server_serves_an_arm_client(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_NO_FALLBACK", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    address = f"unix:{tmp_path}/socket"
    program = os.environ["KILN_PROGRAM"]
    command = [program, "serve", "--listen", address, "--cache-dir", tmp_path / "cache"]
    with subprocess.Popen(command) as server:
        try:
            health = [program, "health", "--server", address, "--connect-timeout", "30"]
            subprocess.run(health, check=True)
            kernel = kiln.compile(halve(), server=address)
        finally:
            server.terminate()
    assert kernel(np.float32([2, 6]))[0].tolist() == [1, 3]
