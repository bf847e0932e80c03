"""Images stay channels-last between convolutions, and the caller sees eager mode's layouts."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from kiln.torch import _convolutions  # noqa: E402
from torch_checks import check, compiled, outcome  # noqa: E402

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


def patches_and_single_pixels(x, w):
    y = F.conv2d(x, w[:, :, :2, :2], w[0, :, 0, 0], stride=2).tanh()
    z = F.conv2d(y, w[:, :, :1, :1], w[1, :, 0, 0])
    return z, F.conv2d(z.mean((2, 3), keepdim=True), w[:, :, 1:2, 2:]), F.conv2d(x, w, stride=3)


def depthwise_with_a_bias(x, w):
    y = F.conv2d(x.sin(), w[:, :1], w[0, :, 0, 0], padding=(1, 0), groups=8).contiguous()
    line = F.conv1d(y.flatten(2), w[:, :, 0], w[1, :, 0, 0])
    return F.avg_pool2d(F.group_norm(y.clone(), 2), 3, 1, 1), line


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
        (patches_and_single_pixels, False),
        (patches_and_single_pixels, True),
        (depthwise_with_a_bias, False),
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


def test_filters_that_tile_an_image_are_products(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    x, w = (torch.randn(n, 8, 10, 6, device=device, dtype=dtype) / 4 for n in (2, 8))
    inputs = x.requires_grad_(), w[:, :, :3, :3].clone().requires_grad_()

    def tiled(x, w):
        y = F.conv2d(x, w[:, :, :2, :2], w[0, :, 0, 0], stride=2).tanh()
        return F.conv2d(y, w[:, :, :1, :1], w[1, :, 0, 0]).tanh()

    actual, expected = (outcome(f, inputs) for f in (compiled(tiled), tiled))
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.001 if device == "cpu" else 0.3)
    assert not any("conv" in op for graph in kiln.torch.report() for op, _ in graph.aten_ops)


def test_a_pool_saves_only_its_narrow_positions(device):
    x = torch.randn(2, 8, 10, 6, device=device, requires_grad=True)
    y = compiled(lambda x: F.avg_pool2d(F.max_pool2d(x + 1, 2), 2))(x)
    assert [saved.dtype for saved in y.grad_fn.saved_tensors] == [torch.int16]


@pytest.mark.parametrize(("side", "stride", "padding"), [(7, 2, 3), (3, 2, 0), (7, 4, (3, 1))])
def test_a_stems_steps_are_folded_into_its_channels(device, monkeypatch, side, stride, padding):
    def stem(x, w, bias):
        return F.conv2d(x, w, bias, stride, padding).sin()

    monkeypatch.setenv("KILN_TRACES", "off")
    monkeypatch.setattr(_convolutions, "is_stem", lambda *_: True)  # In f32, and on the host too.
    shapes = (2, 3, 22, 17), (8, 3, side, side), (8,)
    inputs = [torch.randn(x, device=device).div(4).requires_grad_() for x in shapes]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(stem, *inputs, rtol=1e-3, atol=1e-3)
    assert kiln.torch.report()[0].kiln_ops["constant_pad_nd"] == 2
