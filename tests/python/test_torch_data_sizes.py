"""Sizes that depend on data are launch arguments, once ATen has found them."""

import pytest

torch = pytest.importorskip("torch")

from torch_checks import compiled, in_aten, outcome, traces  # noqa: E402

F = torch.nn.functional


@pytest.fixture(autouse=True)
def no_graph_breaks():
    capture = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(capture):
        yield


def an_expert(x, chosen):
    rows = chosen.nonzero().squeeze(1)
    y = F.silu(x[rows] @ x[:3].T.contiguous().repeat(1, 2)[:, :5])
    return x.index_add(0, rows, y * y.softmax(1))


def a_count(x, chosen):
    count = chosen.sum().item()
    torch._check(count >= 0)
    return torch.arange(count, device=x.device).float().sin().sum() * x + count


def two_sizes(x, chosen):
    a, b = x[chosen.nonzero()[:, 0]], x[(~chosen).nonzero()[:, 0]]
    return torch.cat([a.exp(), b * 2]).tanh(), a.mean(0).nan_to_num().detach()


@pytest.mark.parametrize("function", [an_expert, a_count, two_sizes])
def test_one_trace_serves_every_size(device, function):
    ours, x = compiled(function), torch.randn(9, 5, device=device, requires_grad=True)
    finder = "_local_scalar_dense" if function is a_count else "nonzero"
    for count in (4, 0, 1, 9):
        chosen = torch.randperm(9, device=device) < count
        torch.testing.assert_close(*(outcome(f, (x, chosen)) for f in (ours, function)))
    assert traces() == 1
    assert {finder} <= in_aten().keys() <= {finder, "sym_size", "add", "ge", "le", "_assert_scalar"}
