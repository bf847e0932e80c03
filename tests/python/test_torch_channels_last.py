"""Images stay channels-last between convolutions, and the caller sees eager mode's layouts."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import compiled, outcome  # noqa: E402

F = torch.nn.functional


def residual_block(x, w):
    y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, training=True).relu()
    return F.max_pool2d(F.conv2d(y, w, padding=1) + y, 2)


def views_that_need_the_traced_layout(x, w):
    y = F.conv2d(x, w).tanh()
    return y.view(2, -1) * 2, y.as_strided((4, 5), (7, 2), 3) + 1, F.group_norm(y, 2)


def results_that_share_memory(x, w):
    y = F.conv2d(x, w).sin()
    return y, y[:, 1:3], y.flatten(2).mT


def dropout_and_channels_moved(x, w):
    y = F.dropout(F.conv2d(x, w, groups=1), 0.5)
    z = F.layer_norm(F.conv_transpose2d(y, w).permute(0, 2, 3, 1), [8]).permute(0, 3, 1, 2)
    return torch.cat([z, x], 1), F.adaptive_avg_pool2d(y, 3), z * 2


def a_written_input(x, w):
    with torch.no_grad():
        x.copy_(F.conv2d(x, w, padding=1))
    return F.conv2d(x.detach(), w).mean((2, 3))


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (residual_block, False),
        (residual_block, True),
        (views_that_need_the_traced_layout, False),
        (results_that_share_memory, False),
        (dropout_and_channels_moved, False),
        (a_written_input, False),
    ],
)
def test_the_caller_sees_no_difference(device, function, dynamic):
    x, w = torch.randn(2, 8, 10, 6, device=device), torch.randn(8, 8, 3, 3, device=device) / 8
    inputs = x.requires_grad_(), w.requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, expected = (
            outcome(f, inputs) for f in (compiled(function, dynamic=dynamic), function)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

    def layouts(results):
        first = results[0].untyped_storage().data_ptr()
        return [(y.stride(), y.untyped_storage().data_ptr() == first) for y in results]

    assert layouts(actual[0]) == layouts(expected[0])


def test_only_the_ends_of_a_net_change_their_layout(device):
    x, w = torch.randn(2, 8, 10, 6, device=device), torch.randn(8, 8, 3, 3, device=device)
    outcome(compiled(residual_block), (x, w.requires_grad_()))
    assert kiln.torch.report()[0].kiln_ops["clone"] == 3  # The image, the filter and the result.
    assert kiln.torch.report()[1].kiln_ops["clone"] <= 2
