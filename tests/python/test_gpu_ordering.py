"""Launches in order with the caller's contexts, streams, libraries and threads."""

import ctypes
import gc
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sample_graphs import centre, flip, lookup

import kiln

pytestmark = pytest.mark.usefixtures("gpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

BUSY_CYCLES = 1_000_000_000  # About half a second.


@pytest.fixture
def torch():
    """PyTorch, with every kernel that these tests use loaded: loading one waits for the GPU."""
    torch = pytest.importorskip("torch")
    torch.cuda._sleep(1)
    torch.zeros(1000, device="cuda").fill_(1).clone()
    kiln.compile(flip(), target="cuda").check()  # It waits, and frees what earlier tests dropped.
    return torch


def busy_stream(torch):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
    return stream


class Exported:
    """A tensor that only DLPack can reach, and that lives as long as its export."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_green_contexts_default_stream_is_used(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.zeros(1000, device="cuda")
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        for value in (1, 2):
            torch.cuda._sleep(BUSY_CYCLES // 4)
            assert kernel(x.fill_(value))[0][0].item() == value
    finally:
        green.pop_context()


def test_a_self_made_context_is_used_and_may_end_first(torch):
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    kernel, faulty = (kiln.compile(graph(), target="cuda") for graph in (centre, lookup))
    values = np.arange(3_000_001, dtype=np.float32) % 3
    primary = ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(primary)) == 0
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    try:
        x = kiln.to_gpu(values)
        (y,) = kernel(x)
        with pytest.raises(kiln.FaultError):
            faulty(x, kiln.to_gpu([-1]))
        assert driver.cuCtxSetCurrent(primary) == 0
        torch.cuda._sleep(2 * BUSY_CYCLES)
        assert driver.cuCtxSetCurrent(context) == 0
        kernel(x, out=y)  # It waits for the default stream, but not for the primary context's.
        assert driver.cuCtxSetCurrent(primary) == 0
        assert not torch.cuda.current_stream().query()
    finally:
        assert driver.cuCtxDestroy_v2(context) == 0
        assert driver.cuCtxSetCurrent(primary) == 0
    np.testing.assert_allclose(kiln.to_numpy(y), values - 1, atol=1e-5)
    kernel.check()
    np.testing.assert_allclose(kiln.to_numpy(kernel(x)[0]), values - 1, atol=1e-5)


def test_a_named_stream_is_ordered_with_pytorchs(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.zeros(1000, device="cuda")
    idle = torch.cuda.Stream()
    torch.cuda._sleep(BUSY_CYCLES // 4)
    assert kernel(x.fill_(1), stream=idle.cuda_stream)[0][0].item() == 1
    assert kernel(x.fill_(2), stream=busy_stream(torch).cuda_stream)[0][0].item() == 2


def test_a_producer_is_told_the_stream(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.zeros(1000, device="cuda")
    for value, stream in enumerate([None, torch.cuda.Stream().cuda_stream], 1):
        with torch.cuda.stream(busy_stream(torch)):
            (y,) = kernel(Exported(x.fill_(value)), stream=stream)
        assert kiln.to_numpy(y)[0] == value


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "cupy"])
def test_a_consumer_waits_for_the_stream(torch, library):
    module = pytest.importorskip(library)
    kernel = kiln.compile(flip(), target="cuda")
    for value in (1, 2):  # The first round loads the library's kernels.
        x, stream = kiln.to_gpu(np.full(1000, value, np.float32)), busy_stream(torch)
        (y,) = kernel(x, stream=stream.cuda_stream)
        assert not stream.query()
        assert (module.from_dlpack(y) + 1)[0].item() == value + 1


def test_an_input_lives_until_the_kernel_is_done_and_no_longer(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.ones(1000, device="cuda")
    out, stream = kiln.to_gpu(np.zeros(1000, np.float32)), busy_stream(torch)
    storage = weakref.ref(x.untyped_storage())
    kernel(Exported(x), out=out, stream=stream.cuda_stream)
    del x
    assert storage() is not None
    stream.synchronize()
    deadline = time.monotonic() + 10
    while storage() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert storage() is None


def test_no_launch_waits_for_another_stream(torch):
    x, own = torch.zeros(1000, device="cuda"), kiln.to_gpu(np.zeros(1000, np.float32))
    freed = [kiln.compile(flip(), target="cuda") for _ in range(40)]
    fresh = kiln.compile(flip(), target="cuda")
    assert all(kernel(x) for kernel in freed)
    del freed
    gc.collect()
    stream = busy_stream(torch)
    for _ in range(3):
        fresh(x)
        fresh(own)
    assert not stream.query()


def test_other_threads_run_while_a_launch_waits_for_room(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.zeros(1000, device="cuda")
    out, stream = torch.empty_like(x), busy_stream(torch)
    ticks = 0

    def flood():
        with torch.cuda.stream(stream):
            for _ in range(5000):
                kernel(x, out=out)

    with ThreadPoolExecutor(1) as thread:
        flooding = thread.submit(flood)
        while not flooding.done():
            time.sleep(0.001)
            ticks += 1
    assert ticks > 50


def capture_while_another_thread_works(mode):
    import torch

    def work():
        x = kiln.to_gpu(np.arange(3_000_001, dtype=np.float32) % 3)
        for stream in (None, side.cuda_stream):
            kiln.compile(lookup(), target="cuda")(x, kiln.to_gpu([0]), stream=stream)
            (y,) = kiln.compile(centre(), target="cuda")(x, stream=stream)
        return kiln.to_numpy(y)[0]

    count, side, graph = torch.zeros(1, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph, capture_error_mode=mode):
        count += 1
        first = thread.submit(work).result()
    graph.replay()
    assert (count.item(), first) == (1, pytest.approx(-1, abs=1e-5))


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_another_threads_capture_survives(torch, mode):
    """In a new process, since JAX polls its streams now and then, which ends a global capture."""
    script = f"import {Path(__file__).stem} as t; t.capture_while_another_thread_works({mode!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent)
