"""The child process under concurrency, signals and freezes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kiln

X = np.arange(6, dtype=np.float32)


def added(*values):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["n"])
    for value in values:
        x = x + value
    g.output("y", x)
    return g.to_dict()


def agent_pid():
    return kiln._agent._connection._child.pid


def freeze_agent():
    os.kill(agent_pid(), signal.SIGSTOP)
    return os.waitid(os.P_PID, agent_pid(), os.WSTOPPED | os.WNOWAIT).si_pid


def children_of(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{pid}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


@pytest.fixture
def worker(monkeypatch, tmp_path):
    """The one worker of a new child, frozen, so that a compile lasts. `added(1)` is cached."""
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_WORKERS", "1")
    kiln.compile(added(1))
    (pid,) = children_of(agent_pid())
    os.kill(pid, signal.SIGSTOP)
    yield pid
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt():
    raise KeyboardInterrupt


def test_a_hit_passes_a_compile(worker):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(kiln.compile, added(2))
        time.sleep(0.1)
        assert kiln.compile(added(1)).origin == "memory"
        assert not slow.done()
        os.kill(worker, signal.SIGCONT)
        assert slow.result()(X)[0][0] == 2


def test_a_signal_handler_may_compile_during_a_compile(worker):
    seen = []

    def handler():
        seen.append(kiln.compile(added(1))(X)[0][0])
        os.kill(worker, signal.SIGCONT)

    with alarm(handler):
        assert kiln.compile(added(2))(X)[0][0] == 2
    assert seen == [1]


def test_an_interrupt_abandons_its_own_request_alone(worker):
    pid = agent_pid()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(kiln.compile, added(2))
        with alarm(interrupt), pytest.raises(KeyboardInterrupt):
            kiln.compile(added(3))
        os.kill(worker, signal.SIGCONT)
        assert other.result()(X)[0][0] == 2
    assert kiln.compile(added(4))(X)[0][0] == 4  # The late reply is not taken for this one.
    assert agent_pid() == pid


@pytest.mark.parametrize("nodes", [1, 10_000], ids=["receiving", "sending"])
def test_an_interrupt_ends_the_wait_for_a_frozen_child(nodes):
    graph = added(*[1] * nodes)
    kiln.canonical_hash(graph)
    freeze_agent()
    with alarm(interrupt), pytest.raises(KeyboardInterrupt):
        kiln.canonical_hash(graph)
    assert kiln.compile(added(5))(X)[0][0] == 5


def test_a_frozen_child_is_replaced(monkeypatch):
    monkeypatch.setenv("KILN_TIMEOUT", "2")
    kiln.compile(added(1))
    frozen = freeze_agent()
    assert kiln.compile(added(6))(X)[0][0] == 6
    assert frozen not in children_of(os.getpid())


def test_a_compile_past_its_limit_is_not_called_invalid(monkeypatch):
    monkeypatch.setenv("KILN_COMPILE_TIMEOUT", "0.001")
    with pytest.raises((kiln.InternalError, kiln.UnavailableError)):
        kiln.compile(added(*range(2000)))


def test_a_slow_compile_is_not_taken_for_a_frozen_child(monkeypatch, request):
    monkeypatch.setenv("KILN_TIMEOUT", "2")
    worker, pid = request.getfixturevalue("worker"), agent_pid()
    threading.Timer(3, os.kill, [worker, signal.SIGCONT]).start()
    assert kiln.compile(added(7))(X)[0][0] == 7
    assert agent_pid() == pid


def test_python_exits_while_a_daemon_thread_waits(tmp_path):
    script = f"""
import os, signal, threading, time, kiln
kiln.canonical_hash({added(1)})
os.kill(kiln._agent._connection._child.pid, signal.SIGSTOP)
threading.Thread(target=kiln.compile, args=[{added(8)}], daemon=True).start()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
slow = Slow()
time.sleep(0.1)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=60).returncode == 0
