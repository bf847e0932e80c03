"""Casts to and from fp8 join their neighbours, and give eager mode's bits."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import compiled, in_aten  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_of_every_f16_and_its_neighbours(device, dtype):
    def function(x):
        narrow = (x * 2).to(dtype)
        return narrow.t().contiguous(), narrow.to(torch.bfloat16), x.half().to(dtype)

    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).float()
    x = torch.stack([every, every.nextafter(every * 2), every.nextafter(every / 2)])
    for actual, expected in zip(compiled(function)(x), function(x), strict=True):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert (in_aten(), kiln.torch.report()[0].regions) == ({}, 1)


def test_a_scaled_product_gets_its_operands_from_one_region(device):
    def quantized(x):
        scale = x.abs().amax().float() / 448
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def function(x, w):
        (a, of_a), (b, of_b) = quantized(x.relu()), quantized(w)
        return torch._scaled_mm(a, b.t(), of_a, of_b, out_dtype=torch.bfloat16)

    x, w = torch.randn(2, 32, 64, device=device)
    torch.testing.assert_close(compiled(function)(x, w), function(x, w), rtol=0.02, atol=0.2)
    assert in_aten() == {}


def test_other_ops_on_fp8_stay_in_aten(device):
    x = torch.ones(8, device=device).to(torch.float8_e5m2)
    assert compiled(lambda x: torch.cat([x, x]).float())(x).tolist() == [1] * 16
    assert set(in_aten()) == {"cat"}
