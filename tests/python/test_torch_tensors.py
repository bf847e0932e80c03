import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sample_graphs import axpy, centre, flip

import kiln

torch = pytest.importorskip("torch")


def compile_for(device, graph):
    return kiln.compile(graph, target="cuda" if device == "cuda" else "host")


def test_outputs_are_ordinary_tensors(device):
    x = torch.nn.Parameter(torch.randn(3, 5, device=device, dtype=torch.bfloat16))
    kernel = kiln.compile(axpy("bf16"), inputs=[x, x])
    with torch.no_grad():
        (z,) = kernel(x, x, scalars=[1])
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
    column = x.imag[:, None]  # Its last stride is 1.
    assert torch.equal(compile_for(device, axpy())(column, column, scalars=[1])[0], 2 * column)


def test_negated_integers_and_zero_tensors_have_their_values(device):
    kernel = compile_for(device, flip("i64"))
    negated = torch._neg_view(torch.arange(3, device=device))
    zeros = torch._efficientzerotensor(3, dtype=torch.int64, device=device)
    assert kernel(negated)[0].tolist() == [-2, -1, 0]
    assert kernel(zeros)[0].tolist() == [0, 0, 0]
    for out in (negated, zeros):
        with pytest.raises(kiln.InvalidError, match="cannot be written"):
            kernel(torch.arange(3, device=device), out=out)


def test_a_gradient_is_never_dropped(device):
    kernel = compile_for(device, flip())
    x, plain = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    with pytest.raises(kiln.InvalidError, match=r"input .x. needs a gradient"):
        kernel(x * 2, out=plain)
    with pytest.raises(kiln.InvalidError, match=r"output .y. needs a gradient"):
        kernel(plain, out=x)
    with pytest.raises(kiln.InvalidError, match="scalar 0 needs a gradient"):
        compile_for(device, axpy())(plain[None], plain[None], scalars=[x[0]])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(kiln.InvalidError, match="tangent"):
        kernel(torch.autograd.forward_ad.make_dual(plain, plain))

    class Flip(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: kernel(x)[0])

    Flip.apply(x).backward(torch.arange(3.0, device=device))
    assert x.grad.tolist() == [2, 1, 0]


@pytest.mark.parametrize("size", [0, 28])
def test_storage_that_was_freed_or_cut_is_refused(device, size):
    kernel = compile_for(device, flip())
    x = torch.ones(8, device=device)[2:]
    x.untyped_storage().resize_(size)
    with pytest.raises(kiln.InvalidError, match="input"):
        kernel(x)
    with pytest.raises(kiln.InvalidError, match="output"):
        kernel(torch.ones(6, device=device), out=x)


def test_out_does_not_write_through_a_lazy_clone():
    x = torch.arange(3.0)
    copy = x._lazy_clone()
    kiln.compile(flip())(torch.ones(3), out=copy)
    assert (x.tolist(), copy.tolist()) == ([0, 1, 2], [1, 1, 1])


def test_out_may_be_an_input_and_autograd_notices(device):
    x = torch.arange(100_000.0, device=device)
    wanted = x.flip(0)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    compile_for(device, flip())(x, out=x)
    assert torch.equal(x, wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor(device):
    with torch.inference_mode():
        out = torch.empty(2, device=device)
    compile_for(device, flip())(torch.arange(2.0, device=device), out=out)
    assert out.tolist() == [1, 0]


def test_scratch(device):
    x = torch.rand(3_000_001, device=device)
    torch.testing.assert_close(compile_for(device, centre())(x)[0], x - x.mean())


def test_a_graph_with_no_input_writes_to_out(device):
    g = kiln.GraphBuilder()
    g.output("y", g.iota(4, "f32"))
    out = torch.empty(4, device=device)
    compile_for(device, g)(out=out)
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_memory_are_refused():
    class Scaled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    kernel, ones = kiln.compile(flip()), torch.ones(3)
    for x in (
        ones.to_sparse(),
        ones.to("meta"),
        ones.to_mkldnn(),
        torch.nested.nested_tensor([ones, ones[1:]]),
        torch.masked.masked_tensor(ones, ones > 0),
        torch._subclasses.FakeTensorMode().from_tensor(ones),
        torch.Tensor._make_wrapper_subclass(Scaled, [3], [1], storage_offset=2),
        torch.Tensor._make_subclass(Scaled, ones),
    ):
        with pytest.raises(kiln.InvalidError, match=r"input .x"):
            kernel(x)
        with pytest.raises(kiln.InvalidError, match=r"output .y"):
            kernel(ones, out=x)


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_a_call_that_writes_is_refused_under_function_transforms(transform):
    kernel, out = kiln.compile(flip()), torch.empty(5)
    function = getattr(torch.func, transform)(lambda x: kernel(x.flatten()[1:], out=out)[0].sum())
    with pytest.raises(kiln.InvalidError, match=r"input .x"):
        function(torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_trace_never_takes_outputs_for_constants():
    from torch.fx.experimental.proxy_tensor import make_fx

    kernel, x = kiln.compile(flip()), torch.ones(2)
    op = torch.library.custom_op(
        "tests::flip", lambda x: kernel(x)[0], mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert make_fx(lambda x: kernel(x)[0])(x)(torch.arange(2.0)).tolist() == [1, 0]
    tracers = [lambda f: make_fx(f)(x)]
    if hasattr(torch.jit, "trace"):
        tracers.append(lambda f: torch.jit.trace(f, x))
        with pytest.raises(kiln.InvalidError, match="tracing"):
            torch.jit.trace(lambda x: kernel(x)[0], x)
    for trace in tracers:
        with pytest.raises(kiln.InvalidError, match="tracing"):
            trace(lambda x: kernel(x, out=torch.empty(2))[0])
        assert trace(lambda x: op(x))(torch.arange(2.0)).tolist() == [1, 0]


def test_a_subclass_that_only_tags_a_tensor_is_taken():
    class Tagged(torch.Tensor):
        pass

    assert kiln.compile(flip())(torch.arange(2.0).as_subclass(Tagged))[0].tolist() == [1, 0]


def test_running_out_of_memory_is_pytorchs_exception(device):
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", ["m", "n"]).sort(1).slice(0, 0, 1).slice(1, 0, 1))
    huge = torch.zeros(1, device=device).expand(1 << 22, 1 << 24)
    with pytest.raises(RuntimeError) as eager:
        huge.clone()
    with pytest.raises(eager.type):
        compile_for(device, flip())(huge.view(-1))
    with pytest.raises(torch.OutOfMemoryError):
        compile_for(device, g)(huge)


def test_threads_never_share_random_bits():
    from kiln.torch._runtime import draw_mask

    blank, generator = torch.empty(200_000, dtype=torch.bool), torch.Generator()
    draws = [
        lambda: draw_mask(blank, 0.5, generator),
        lambda: torch.empty_like(blank).bernoulli_(0.5, generator=generator),
    ] * 20
    generator.manual_seed(0)
    in_turn = {draw().numpy().tobytes() for draw in draws}
    generator.manual_seed(0)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda draw: draw().numpy().tobytes(), draws)) == in_turn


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


def test_set_num_threads_holds_on_every_thread():
    script = """
import os, threading, torch, kiln
torch.set_num_threads(1)
g = kiln.GraphBuilder()
g.output("y", g.input("x", "f32", ["n"]).exp())
kernel, x, started = kiln.compile(g), torch.zeros(1 << 22), []
def call(array):
    before = set(os.listdir("/proc/self/task"))
    kernel(array)
    started.append(set(os.listdir("/proc/self/task")) - before)
for array in (x, x.numpy()):
    thread = threading.Thread(target=call, args=[array])
    thread.start()
    thread.join()
assert started == [set(), set()]
"""
    environment = os.environ | {"OMP_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
