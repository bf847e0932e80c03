"""Streams and events inside a compiled function order its work as they do in eager mode."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")

SLEEP = 100_000_000  # Cycles.


@torch.library.custom_op("kiln_test::slow_copy", mutates_args=())
def slow_copy(x: torch.Tensor) -> torch.Tensor:
    torch.cuda._sleep(SLEEP)
    return x.clone()


slow_copy.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    kiln.torch.report(clear=True)
    yield
    assert sum(graph.regions for graph in kiln.torch.report()) > 0


def test_an_event_covers_earlier_results_and_writes():
    side, event = torch.Stream(device="cuda"), torch.Event(device="cuda")

    @torch.compile(backend="kiln")
    def function(x, buffer):
        y = x * 2 + 1
        buffer.add_(x)
        event.record()
        return y, slow_copy(x) + 1

    for i in range(4):
        x, buffer = torch.full((1 << 20,), float(i), device="cuda"), torch.ones(1 << 20).cuda()
        y, _ = function(x, buffer)
        side.wait_event(event)
        with side:
            seen = y.clone(), buffer.clone()
        torch.cuda.synchronize()
        assert [value[-1].item() for value in seen] == [2 * i + 1, i + 1]


def test_work_on_a_side_stream_waits_for_its_event():
    side, other = torch.Stream(device="cuda"), torch.Stream(device="cuda")
    filled, done = torch.Event(device="cuda"), torch.Event(device="cuda")

    @torch.compile(backend="kiln")
    def function(x, w):
        side.wait_event(filled)
        with side:
            y = (x * w).sin()
            done.record()
        torch.accelerator.current_stream().wait_event(done)
        return y + 1

    w = torch.ones(1 << 16, device="cuda", requires_grad=True)
    for i in range(4):
        x, w.grad = torch.zeros(1 << 16, device="cuda"), None
        torch.cuda.synchronize()
        with other:
            torch.cuda._sleep(SLEEP)
            x.fill_(i)
            filled.record()
        y = function(x, w)
        y.sum().backward()
        torch.cuda.synchronize()
        torch.testing.assert_close((y, w.grad), (x.sin() + 1, x * x.cos()))


def test_events_time_the_work_between_them():
    start, end = (torch.Event(device="cuda", enable_timing=True) for _ in range(2))

    @torch.compile(backend="kiln")
    def function(x):
        y = slow_copy(x)
        start.record()
        z = y.exp()
        end.record()
        torch.cuda.synchronize()
        return z + 1

    x = torch.zeros(8, device="cuda")
    for _ in range(2):
        assert function(x).tolist() == [2] * 8
        assert end.query()
