"""Streams and events inside a compiled function order its work as they do in eager mode."""

import pytest

torch = pytest.importorskip("torch")

from torch_checks import check, traces  # noqa: E402

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)

SLEEP = 100_000_000  # Cycles.


@torch.library.custom_op("kiln_test::slow_copy", mutates_args=())
def slow_copy(x: torch.Tensor) -> torch.Tensor:
    torch.cuda._sleep(SLEEP)
    return x.clone()


slow_copy.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:kiln leaves to eager mode")
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_change_of_stream_parts_the_kernels(device, is_checkpointed):
    side = torch.Stream(device=device)
    # The host's streams have no events to wait with.
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def block(y, w):
        wait()
        with torch.autocast(device, torch.bfloat16):
            with side:
                z = (y[: len(y) // 2] @ w).sin()
            wait()
            return z @ w

    def function(x, w):
        if is_checkpointed:
            return torch.utils.checkpoint.checkpoint(block, x * 2, w, use_reentrant=False) + len(x)
        return block(x * 2, w) + len(x)

    ours = torch.compile(function, backend="kiln")
    w = torch.randn(8, 8, device=device, requires_grad=True)
    for rows in (4, 6, 9):
        check(function, torch.randn(rows, 8, device=device), w, using=ours, atol=0.1, rtol=0.05)
    assert is_checkpointed or traces() >= 3


@on_gpu
def test_an_event_covers_earlier_results_and_writes(device):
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
    assert traces() > 1


@on_gpu
def test_work_on_a_side_stream_waits_for_its_event(device):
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
    assert traces() > 1


@on_gpu
def test_events_time_the_work_between_them(device):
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
