"""Variances and norms under torch.compile are as accurate as eager mode's."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402


def in_kiln(function, x):
    kiln.torch.report(clear=True)
    results = torch.compile(function, backend="kiln", fullgraph=True)(x)
    assert not any(graph.aten_ops for graph in kiln.torch.report())
    return results


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2**20,), 0), ((9, 4096), 1), ((120, 64), 0), ((8, 16, 32, 32), (0, 2, 3))],
    ids=str,
)
def test_a_small_spread_about_a_large_mean(device, shape, dim):
    def statistics(x):
        normal = torch.nn.functional.layer_norm(x, x.shape[-1:])
        return *torch.var_mean(x, dim), *torch.std_mean(x, dim, correction=0), normal

    x = torch.randn(shape, device=device) * 0.1 + 100_001.3
    spacing = 2.0**-7  # Of f32 at that mean.
    tolerances = [(1e-5, 0), (0, spacing), (1e-5, 0), (0, spacing), (1e-4, spacing / 0.1)]
    results = zip(in_kiln(statistics, x), statistics(x.double()), tolerances, strict=True)
    for got, wanted, (rtol, atol) in results:
        torch.testing.assert_close(got.double(), wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [64, 100_000])
def test_a_deviation_whose_square_is_out_of_range_on_the_host(dtype, length):
    torch.compiler.reset()
    noise = torch.randn(2, length, generator=torch.Generator().manual_seed(0))
    x = (noise * torch.tensor([[1e-30], [1e30]])).to(dtype)
    got = in_kiln(lambda x: x.std(1), x)
    torch.testing.assert_close(
        got, x.double().std(1).to(dtype), rtol=torch.finfo(dtype).eps, atol=0
    )


def test_a_mean_beside_a_variance_keeps_an_infinity(device):
    x = torch.tensor([1, 2, torch.inf], device=device)
    variance, mean = in_kiln(torch.var_mean, x)
    assert variance.isnan()
    assert mean == torch.inf
