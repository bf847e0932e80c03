"""What only a GPU has: streams, graph capture, late faults and contexts."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sample_graphs import centre, flip, lookup

import kiln

pytestmark = pytest.mark.usefixtures("gpu")

BUSY_CYCLES = 200_000_000  # About a tenth of a second.


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_arrays_of_kilns_own_and_its_own_scratch():
    x = np.random.default_rng(0).random(3_000_001, np.float32)
    (y,) = kiln.compile(centre(), target="cuda")(kiln.to_gpu(x))
    np.testing.assert_allclose(kiln.to_numpy(y), x - x.mean(), atol=1e-5)


def test_an_older_gpus_code_runs_through_its_ptx():
    (y,) = kiln.compile(flip(), target="cuda:sm_75")(kiln.to_gpu(np.float32([1, 2])))
    assert kiln.to_numpy(y).tolist() == [2, 1]


def test_a_tensor_on_the_wrong_device_is_refused():
    x = np.float32([1, 2])
    with pytest.raises(kiln.InvalidError, match=r"x. is on the host"):
        kiln.compile(flip(), target="cuda")(x)
    with pytest.raises(kiln.InvalidError, match=r"x. is on GPU 0"):
        kiln.compile(flip(), target="host")(kiln.to_gpu(x))


def test_the_current_context_is_left_as_it_was():
    kernel, x = kiln.compile(flip(), target="cuda"), kiln.to_gpu(np.float32([1, 2]))

    def context_after_launch():
        kernel(x)
        context = ctypes.c_void_p(1)
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(context_after_launch).result() is None


def test_a_launch_only_enqueues_on_the_current_stream(torch):
    kernel, x = kiln.compile(flip(), target="cuda"), torch.zeros(1000, device="cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(2):  # The first round loads code, which may wait.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            (y,) = kernel(x.add_(1))
        was_running = not stream.query()
        stream.synchronize()
    assert was_running
    assert y.tolist() == [2] * 1000


@pytest.mark.parametrize("own_pool", [False, True])
def test_a_cuda_graph_captures_even_a_first_launch_and_outlives_the_kernel(torch, own_pool):
    kernel, x = kiln.compile(centre(), target="cuda"), torch.zeros(3_000_001, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.Stream().cuda_stream if own_pool else None
        (y,) = kernel(x, stream=stream)
    del kernel
    for _ in range(2):
        x.uniform_()
        graph.replay()
        torch.testing.assert_close(y, x - x.mean())


@pytest.mark.parametrize("reporter", ["check", "next launch", "another kernel"])
def test_a_fault_is_reported_once(torch, reporter):
    kernel, other = (kiln.compile(lookup(), target="cuda") for _ in range(2))
    table = torch.ones(4, device="cuda")
    good, bad = torch.tensor([3], device="cuda"), torch.tensor([4], device="cuda")
    kernel(table, good)
    other(table, good)
    torch.cuda._sleep(BUSY_CYCLES)
    kernel(table, bad)
    if reporter == "another kernel":
        kernel = other  # The one that faults is freed while its launch is still queued.
    if reporter == "next launch":
        torch.cuda.synchronize()
    with pytest.raises(kiln.FaultError):
        kernel(table, good) if reporter == "next launch" else kernel.check()
    assert kernel(table, good)[0].item() == 1
    kernel.check()


def test_dropped_outputs_are_freed(torch):
    def is_allocated(address):
        driver, kind = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        return driver.cuPointerGetAttribute(ctypes.byref(kind), 2, ctypes.c_uint64(address)) == 0

    kernel = kiln.compile(flip(), target="cuda")
    for length, free in [(1 << 27, lambda: None), (1 << 22, kernel.check)]:
        y = torch.from_dlpack(kernel(kiln.to_gpu(np.zeros(length, np.float32)))[0])
        address = y.data_ptr()
        assert is_allocated(address)
        del y
        free()
        assert not is_allocated(address)
