"""Processes that exit, fork or start in an untidy way."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import itertools, os, signal, threading, time
import numpy as np
def scaled(factor, **options):
    import kiln
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", ["n"]) * factor)
    return kiln.compile(g, **options)
x = np.ones(1 << 21, np.float32)
"""


def run(script, **environment):
    command = [sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, check=True, timeout=60, env=os.environ | environment)


@pytest.mark.parametrize("work", ["kernel(x)", "scaled(i)", "kernel(x[:: i + 2])"])
def test_exit_while_a_daemon_thread_is_in_kiln(work):
    run(f"""
kernel = scaled(2)
def work():
    for i in itertools.count():
        {work}
threading.Thread(target=work, daemon=True).start()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # The thread wakes while the interpreter is ending.
slow = os.slow = Slow()
time.sleep(0.05)
""")


def test_a_daemon_thread_that_waits_may_outlive_the_interpreter(tmp_path):
    run(f"""
import ctypes, socket
socket.create_server("{tmp_path}/s", family=socket.AF_UNIX).detach()  # It never answers.
scaled(2)
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, 300_000, None)  # It runs before kiln's own handler.
threading.Thread(target=lambda: scaled(3, server="unix:{tmp_path}/s"), daemon=True).start()
time.sleep(0.01)
""")


def test_a_fork_before_the_import_still_runs_on_many_threads():
    script = """
import ctypes
nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 3, 0)
if os.fork() == 0:
    signal.alarm(30)
    kernel = scaled(2)
    before = len(os.listdir("/proc/self/task"))
    is_right = all((kernel(x)[0] == 2).all() for _ in range(20))
    os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == before + 2 else 1)
assert os.wait()[1] == 0
"""
    run(script, OMP_NUM_THREADS="3")


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
def test_closed_standard_descriptors_stay_out_of_the_childs_pipe(closed):
    run(f"""
import kiln
for descriptor in {closed}:
    os.close(descriptor)
assert scaled(2)(x)[0][0] == 2
assert not any(os.path.exists(f"/proc/self/fd/{{descriptor}}") for descriptor in {closed})
""")
