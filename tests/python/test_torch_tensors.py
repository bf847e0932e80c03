import subprocess
import sys

import pytest
from sample_graphs import axpy, centre, flip

import kiln

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return request.param


def compile_for(device, graph):
    return kiln.compile(graph, target="cuda" if device == "cuda" else "host")


def test_outputs_are_ordinary_tensors(device):
    x = torch.nn.Parameter(torch.randn(3, 5, device=device, dtype=torch.bfloat16))
    (z,) = kiln.compile(axpy("bf16"), inputs=[x, x])(x, x, scalars=[1])
    assert (type(z), z.device, z.requires_grad) == (torch.Tensor, x.device, False)
    assert z.is_contiguous()
    assert torch.equal(z, 2 * x)
    assert z.resize_(100).numel() == 100


def test_views_and_misaligned_tensors(device):
    kernel = compile_for(device, axpy())
    base = torch.randn(64 * 64 + 1, device=device)
    x = base[1:].view(64, 64)
    for view in (x, x.T, x[:, 3:35], x[:1].expand(5, 64), x[:0], base[:-1].view(64, 64)):
        assert torch.equal(kernel(view, view, scalars=[1])[0], 2 * view)
    out = torch.zeros_like(base)
    kernel(x, x, scalars=[1], out=out[1:].view(64, 64))
    assert out[0] == 0
    assert torch.equal(out[1:], 2 * base[1:])


def test_lazy_conjugates_keep_their_sign(device):
    x = torch.randn(4, dtype=torch.complex64, device=device).conj()
    assert torch.equal(compile_for(device, flip("c64"))(x)[0], x.flip(0))
    assert torch.equal(compile_for(device, flip())(x.imag)[0], x.imag.flip(0))


def test_out_may_be_an_input_and_autograd_notices(device):
    x = torch.arange(100_000.0, device=device)
    wanted = x.flip(0)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    compile_for(device, flip())(x, out=x)
    assert torch.equal(x, wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_scratch(device):
    x = torch.rand(3_000_001, device=device)
    torch.testing.assert_close(compile_for(device, centre())(x)[0], x - x.mean())


def test_a_graph_with_no_input_writes_to_out(device):
    g = kiln.GraphBuilder()
    g.output("y", g.iota(4, "f32"))
    out = torch.empty(4, device=device)
    compile_for(device, g)(out=out)
    assert out.tolist() == [0, 1, 2, 3]


def test_tensors_without_plain_memory_are_refused():
    kernel = kiln.compile(flip())
    for x in (torch.ones(3).to_sparse(), torch.ones(3, device="meta")):
        with pytest.raises(kiln.InvalidError, match=r"input .x"):
            kernel(x)


@pytest.mark.parametrize("imports", ["kiln, torch", "torch, kiln"])
def test_the_thread_pool_is_pytorchs(imports):
    script = f"""
import os, {imports}
g = kiln.GraphBuilder()
g.output("y", g.input("x", "f32", ["n"]).exp())
kernel, x = kiln.compile(g), torch.zeros(1 << 22).exp()
before = os.listdir("/proc/self/task")
kernel(x)
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
