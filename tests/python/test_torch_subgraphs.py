"""The bodies of control flow and of nested regions run in kiln."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch._higher_order_ops import map, scan  # noqa: E402
from torch_checks import compiled, outcome  # noqa: E402


def branches(x, w):
    def inner(x):
        return torch.cond(x[0, 0] > 0, lambda x: x.tanh() * w, lambda x: x.tanh() + 1, [x])

    return torch.cond(x.sum() > 0, inner, lambda x: (x.t() * 2).t().tanh(), [x])


@torch.compiler.nested_compile_region
def block(x, w):
    return torch.nn.functional.layer_norm(x + w, w.shape).tanh()


def blocks(x, w):
    return block(block(x, w), w)


def loop(x, w):
    def step(i, x):
        return i + 1, (x.flip(0) * w).tanh()

    return torch.while_loop(lambda i, x: i < 3, step, (x.new_zeros(()), x))[1]


def mapped(x, w):
    return map(lambda row: (row * w).tanh(), x)


def scanned(x, w):
    return scan(lambda state, row: ((state + row).tanh(), state * row), w, x)[1]


@pytest.mark.parametrize(
    ("function", "has_gradient"),
    [(branches, True), (blocks, True), (loop, False), (mapped, False), (scanned, False)],
)
def test_a_body_is_compiled(device, function, has_gradient):
    ours = compiled(function, dynamic=function is branches)
    for sign, corner in ((1, 1), (1, -1), (-1, 1)):
        x, w = sign * torch.rand(5, 7, device=device), torch.randn(7, device=device)
        x[0, 0] = 0.5 * corner
        inputs = x.requires_grad_(has_gradient), w
        torch.testing.assert_close(outcome(ours, inputs), outcome(function, inputs))
    report = kiln.torch.report()
    assert any(graph.kiln_ops["tanh"] for graph in report if graph.name.endswith("body"))
    assert not any(op == "tanh" for graph in report for op, _ in graph.aten_ops)
