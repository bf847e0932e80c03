"""torch.compile(backend="kiln") keeps PyTorch's meaning."""

import copy
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kiln

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import check, compiled, in_aten, outcome  # noqa: E402

F = torch.nn.functional


class Perceptron(torch.nn.ModuleList):
    def __init__(self, width, depth):
        super().__init__(torch.nn.Linear(width, width) for _ in range(depth))

    def forward(self, x):
        for layer in self:
            x = F.gelu(layer(x))
        return x


def test_promotion_and_integer_sums(device):
    def function(small, half, flag, zero_rank):
        return (
            small + small,
            small.sum(),
            small / 3,
            small // -3,
            small % -3,
            small * 0.5,
            half * zero_rank,
            half * 1.001 + small,
            half > 0.1,
            flag + flag,
            ~flag,
            flag.sum(0),
            flag.cumsum(0),
            (half * 100).to(torch.int16),
            half.bool(),
        )

    small = torch.tensor([127, -128, 100, 7], dtype=torch.int8, device=device)
    half = torch.tensor([0.1, -2.5, 0.0, 0.5], dtype=torch.bfloat16, device=device)
    zero_rank = torch.tensor(1.003, dtype=torch.float64, device=device)
    check(function, small, half, small > 0, zero_rank, rtol=0, atol=1e-5)


def test_negative_indices_wrap_only_where_pytorch_wraps_them(device):
    x = torch.randn(5, 4, 3, device=device, requires_grad=True)
    index = torch.tensor([-1, 0, -3, -1], device=device)
    check(lambda x, i: (x[i], x[:, i, i], x[i, :, i], x[:, -2:, -1] * 2), x, index)
    if device == "cpu":
        with pytest.raises(IndexError):
            compiled(lambda x, i: F.embedding(i, x[0]))(x, index)
        with pytest.raises(IndexError):
            compiled(lambda x, i: x[i * 0, i + 5])(x, index)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_tensor", [False, True])
def test_scalars_are_rounded_where_eager_mode_rounds_them(device, dtype, is_tensor):
    def function(x, y, s):
        results = x + s, x - s, s - x, x * s, torch.mul(s, x), x / s, x % s, x.fmod(s), s % y
        return *results, y.add(x, alpha=0.1003), x.abs() ** s, y.lerp(x, s)

    x, y = (torch.randn(2, 500, device=device) * 0.2).to(dtype).unbind()
    s = torch.tensor(0.1003) if is_tensor else 0.1003
    for ours, theirs in zip(compiled(function)(x, y, s), function(x, y, s), strict=True):
        assert ours.ne(theirs).sum() <= 10  # The last bit of an f32 may tip a rounding.


def test_a_bad_class_is_refused():
    with pytest.raises(RuntimeError, match="one_hot"):
        compiled(lambda x: F.one_hot(x, 4) * 2)(torch.tensor([1, 4]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 0, -1e9),
        lambda x: (x * 2).masked_fill_(x > 0, -1e9),
        lambda x: x + torch.full_like(x, 1e9),
        lambda x: F.pad(x, (1, 1), value=1e9),
    ],
)
def test_a_fill_that_overflows_is_refused(device, function):
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(function)(torch.ones(4, dtype=torch.float16, device=device))


def test_a_rolled_image_keeps_its_layout(device):
    image = torch.randn(2, 5, 3, 4, device=device).to(memory_format=torch.channels_last)
    check(
        lambda x: (x.roll((1, -1), (2, 3)), x.roll(1, 0).as_strided((9,), (1,)) + 0),
        image,
        aten={"as_strided"},
    )


def test_a_long_chain_of_views(device):
    def function(x):
        for _ in range(400):
            x = x[1:]
        return x.sum()

    check(function, torch.ones(500, device=device))


def test_custom_ops_may_have_any_name(device):
    def define(name):
        op = torch.library.custom_op(
            f"kiln_{device}::{name}",
            lambda x: x + 1,
            mutates_args=(),
            schema="(Tensor x) -> Tensor",
        )
        op.register_fake(torch.empty_like)
        return op

    names = ["route", "_route", "_kernel0", "math", "_inputs", "op_route"]
    ops = list(map(define, names))

    def function(x):
        for op in ops:
            x = op(x).sin()
        return x

    check(function, torch.ones(2, device=device), aten=names)


def test_gradients_at_ties_and_bounds(device):
    def function(x, y):
        return x.maximum(y), x.amax(1), x.max(1).values, x.clamp(0, 1), x.relu(), x.abs(), x.max()

    x = torch.tensor([[0.0, 1.0, 1.0], [-1.0, 0.0, 0.0]], device=device, requires_grad=True)
    check(function, x, torch.zeros_like(x, requires_grad=True))


def test_strides_and_views(device):
    def function(x, image):
        y = x.t().exp()
        return y, y[1:, ::2], x[:, 1], image.relu(), (x > 0).t(), (y + 1).as_strided((2, 2), (1, 3))

    image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    x = torch.randn(4, 6, device=device)
    check(function, x, image, aten={"as_strided"})
    y, part, column, *_ = compiled(function)(x, image)
    assert part.data_ptr() == y[1:].data_ptr()
    assert column.data_ptr() == x[:, 1].data_ptr()


def test_gradients_of_slices_with_a_step(device):
    def function(x):
        return x[:, ::2] * x[:, 1::2], x[1::3].sin(), x[:, 5::4].sin(), x[::7].sin()

    check(function, torch.randn(5, 14, device=device, requires_grad=True))


def test_inputs_are_updated_in_place(device):
    def function(x, y, z):
        old = x.clone()
        x.copy_(y.t())
        y.copy_(old.t() + y.flip(0))
        z[1:3].mul_(2)
        z[0].zero_()
        return old, x + 1

    x, y, z = torch.randn(3, 4, 4, device=device).unbind()
    check(function, x.clone(), y.t().clone(), z.clone())


def test_an_input_with_gaps_is_updated_by_aten(device):
    def function(gaps, other):
        wide = gaps.double()
        gaps.add_(1)
        other.copy_(wide)

    x, other = torch.zeros(4, 6, device=device), torch.ones(4, 3, device=device).double()
    compiled(function)(x[:, ::2], other)
    assert x.tolist() == [[1, 0] * 3] * 4
    assert other.count_nonzero() == 0


def test_dropout_draws_eager_masks(device):
    def function(x):
        return F.dropout(F.dropout(x.sin(), 0.3).t() + F.dropout(x, 1.0) + torch.rand_like(x), 0.3)

    random = {"cpu": {"empty", "bernoulli"}, "cuda": {"native_dropout"}}[device]
    x = torch.randn(32, 32, device=device, requires_grad=True)
    check(function, x, aten={*random, "rand_like"})


def test_the_fast_draw_is_atens_at_any_point_of_the_generator():
    ours, theirs = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    for count, p in zip(
        [0, 1, 311, 312, 313, 2496, 50001, 9], [0.5, 0.9, 1e-3, 1] * 2, strict=True
    ):
        blank = torch.empty(count, dtype=torch.bool)
        mask = kiln.torch._runtime.draw_mask(blank, p, ours)
        assert mask.equal(blank.bernoulli_(p, generator=theirs))
        assert torch.rand(1, generator=ours) == torch.rand(1, generator=theirs)
    assert kiln.torch._runtime.draws_as_aten()


def test_checkpointing_repeats_the_mask(device):
    def function(x):
        block = lambda y: F.dropout(y.sin(), 0.5).exp()  # noqa: E731
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    inputs = [torch.randn(64, device=device, requires_grad=True)]
    torch.testing.assert_close(outcome(compiled(function), inputs), outcome(function, inputs))


def test_autocast_with_an_odd_vocabulary(device):
    def function(x, weight, target):
        with torch.autocast(device, torch.bfloat16):
            logits = F.linear(F.layer_norm(x, [128]), weight)
            return logits, F.cross_entropy(logits, target)

    x = torch.randn(130, 128, device=device, requires_grad=True)
    weight = (torch.randn(1001, 128, device=device) / 16).requires_grad_()
    target = torch.randint(1001, [130], device=device).index_fill(
        0, torch.tensor(3).to(device), -100
    )
    check(function, x, weight, target, rtol=0.03, atol=0.2)


def test_attention_with_a_broadcast_mask(device):
    def function(x):
        mask = (torch.arange(37, device=device) >= 0)[:, None].expand(2, 1, 37, 37)
        return F.scaled_dot_product_attention(x, x, x, mask).flatten()

    x = torch.randn(2, 3, 37, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    check(function, x, rtol=0.05, atol=0.05)
    assert any("attention" in op for op, _ in kiln.torch.report()[0].aten_ops)


def test_new_sizes_compile_nothing(device):
    def function(x, table):
        batch, length, _ = x.shape
        y = (x + table[:length]).view(batch * length, 2, 4).softmax(-1).view(batch, length, 8)
        causal = torch.arange(length, device=device)[:, None] >= torch.arange(length, device=device)
        scores = (y @ y.transpose(1, 2) / length).masked_fill(~causal, 0)
        return scores, torch.cat([y[:, -1:], y[:, : length // 2]], 1).mean(1)

    table = torch.randn(40, 8, device=device)
    torch._dynamo.mark_static(table)
    dynamic = compiled(function, dynamic=True)
    for batch, length in [(3, 10), (5, 17), (7, 33)]:
        x = torch.randn(batch, length, 8, device=device, requires_grad=True)
        check(function, x, table, using=dynamic)
    assert len(kiln.torch.report()) == 2


def test_sizes_that_only_a_guard_makes_equal(device):
    def function(logits, labels):
        loss = F.cross_entropy(logits.view(-1, 5) * 2, labels.view(-1))
        return loss, (labels + 1).view(-1, 2).sum(1)

    dynamic = compiled(function, dynamic=True)
    for shape, other in [((2, 6), (3, 4)), ((4, 9), (12, 3))]:
        logits = torch.randn(*shape, 5, device=device, requires_grad=True)
        check(function, logits, torch.randint(5, other, device=device), using=dynamic)
    assert len(kiln.torch.report()) == 2


def test_sizes_that_only_the_op_requires_to_be_equal(device):
    def function(base, index, source):
        return base.index_add(0, index, source * 2)

    def inputs(width, other_width):
        base, source = (
            torch.randn(9, width, device=device),
            torch.randn(7, other_width, device=device),
        )
        for x in (base, source):
            torch._dynamo.mark_dynamic(x, 1)
        return base, torch.randint(9, [7], device=device), source

    ours = compiled(function)
    for width in (5, 6):
        arguments = inputs(width, width)
        torch.testing.assert_close(ours(*arguments), function(*arguments))
    assert not in_aten()
    with pytest.raises(RuntimeError, match="along axis 1 must have the same size"):
        ours(*inputs(5, 6))


def test_what_kiln_lacks_runs_in_aten(device):
    def function(x):
        spectrum = torch.fft.rfft(x * 2) * 3
        return spectrum.abs() + 1, x[x > 0].exp().sum() + 1, x[:0] + 1

    x = torch.randn(16, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert in_aten()["_fft_r2c"] == "no translation"
    assert in_aten()["abs"] == "a tensor of torch.complex64"
    assert in_aten()["add"] == "an empty tensor"
    assert "ATen  1 _fft_r2c: no translation" in str(kiln.torch.report())


def test_control_flow_and_custom_ops(device):
    @torch.library.custom_op(f"kiln_test::double_{device}", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        y = x + 1
        double(y)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, [y]) * torch.tensor([2.0]).to(device)

    x = torch.randn(8, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_region_that_the_compiler_refuses_runs_in_aten(device):
    def function(x):
        return x.cos().sum(0) + 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(kiln.torch._table.TABLE, torch.ops.aten.cos, lambda c, x: x.op("nonsense"))
        with pytest.warns(UserWarning, match="leaves a region to ATen.*nonsense"):
            check(function, torch.randn(3, 4, device=device), aten={"cos", "sum", "add"})
    assert "nonsense" in in_aten()["cos"]


def test_saved_tensors_may_come_back_in_another_layout(device):
    def function(x, weight):
        return torch.linalg.cross(x.t().exp()[:, 1:], weight.sin().expand(5, 3))

    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
            return compiled(function)(*inputs)

    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 5), (3,)]]
    check(function, *inputs, using=hooked, aten={"linalg_cross"})


def test_gradients_through_a_size_that_depends_on_data(device):
    def function(x):
        return (x[x[:, 0] > 0].sin() * 2).sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (torch.randn(9, 3, device=device), -torch.ones(9, 3, device=device)):
            inputs = [x.requires_grad_()]
            torch.testing.assert_close(
                outcome(compiled(function), inputs), outcome(function, inputs)
            )


def test_backward_can_run_twice(device):
    x = torch.randn(8, device=device, requires_grad=True)
    loss = compiled(lambda x: x.softmax(0).cumsum(0).sin().sum())(x)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, x), first, rtol=0, atol=0)


def test_layers_share_kernels(device):
    compiled(Perceptron(width=8, depth=6).to(device))(torch.randn(4, 8, device=device))
    forward, backward = kiln.torch.report()
    assert forward.regions == 6
    assert forward.origins.total() == 1
    assert backward.origins.total() < backward.regions


@pytest.mark.parametrize("foreach", [False, True])
def test_a_convolutional_network_trains_in_place(device, foreach):
    nn = torch.nn
    ours = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)
    )
    ours = ours.to(device, torch.float64, memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    images = torch.randn(2, 3, 8, 8, device=device, dtype=torch.float64)
    addresses = [x.data_ptr() for x in ours.state_dict().values()]
    for model, prepare in [
        (ours, lambda f: torch.compile(f, backend="kiln")),
        (theirs, lambda f: f),
    ]:
        rate = 0.01 if foreach else torch.tensor(0.01)
        optimizer = torch.optim.AdamW(model.parameters(), rate, foreach=foreach)
        forward, step = prepare(model), prepare(optimizer.step)
        for _ in range(3):
            forward(images).square().mean().backward()
            step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    assert addresses == [x.data_ptr() for x in ours.state_dict().values()]
    assert not kiln.torch.report()[-1].aten_ops


def test_kernels_are_named_in_a_profile(device):
    function, x = compiled(lambda x: x.exp() + 1), torch.ones(4, device=device)
    function(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(x)
    assert any(event.name.startswith("kiln::") for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_beside_forked_loader_workers(device):
    function = compiled(lambda x: (x.exp() + 1).sum(1))
    data = torch.randn(16, 1 << 14)
    function(data[:8].to(device))
    loader = torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context="fork")
    for number, batch in enumerate(loader):
        fresh = compiled(lambda x, n=number: x * n)
        torch.testing.assert_close(fresh(batch.to(device)), batch.to(device) * number)
        torch.testing.assert_close(function(batch.to(device)).cpu(), (batch.exp() + 1).sum(1))


def test_distributed_data_parallel(device, tmp_path):
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, f"{backend.upper()}_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(backend, f"file://{tmp_path}/ranks", None, 1, 0)
        try:
            theirs = Perceptron(width=600, depth=3).to(device)
            ours = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(theirs), bucket_cap_mb=1)
            x = torch.randn(4, 600, device=device)
            torch.compile(ours, backend="kiln")(x).sum().backward()
            theirs(x).sum().backward()
        finally:
            torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (ours, theirs)))
    assert len(kiln.torch.report()) > 2, "the graph is split at DDP's buckets"


def test_four_ranks_share_a_server_and_outlive_it():
    example = Path(__file__).parents[2] / "examples/torchrun/run.py"
    text = subprocess.check_output([sys.executable, example], text=True)
    kernels = int(re.search(r"kernels in use: (\d+)", text)[1])
    assert f"after {kernels} compiles for {4 * kernels} requests" in text
    first, final = (float(re.search(rf"{x} (\S+)", text)[1]) for x in ("0: loss", "final loss"))
    assert final < first / 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_a_training_step_in_a_cuda_graph():
    nn = torch.nn
    ours = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout(0.2), nn.GELU()).cuda()
    theirs, x = copy.deepcopy(ours), torch.randn(32, 64, device="cuda")

    def stepper(model, prepare):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        forward, update = prepare(model), prepare(optimizer.step)
        return lambda: (optimizer.zero_grad(), forward(x).square().mean().backward(), update())

    step = stepper(ours, lambda f: torch.compile(f, backend="kiln"))
    torch.manual_seed(1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(), step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        step()
    for _ in range(3):
        graph.replay()

    step = stepper(theirs, lambda f: f)
    torch.manual_seed(1)
    for _ in range(5):
        step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_flipped_prefix_scan_takes_one_pass(device):
    x = torch.randn(64, 300, device=device, dtype=torch.float64, requires_grad=True)
    check(lambda x: x.flip(1).cumsum(-1).flip(1), x)
    for graph in (graph for entry in kiln.torch.report() for graph in entry.graphs):
        assert kiln.explain(graph).count("\nkernel ") == 1
    check(lambda x: x.cumprod(0).flip(0, 1), x.detach()[:5])


def test_the_report_explains_a_kernel_at_its_strides(device):
    compiled(lambda x: (x + 1).contiguous())(torch.randn(256, 256, device=device).T)
    (entry,) = kiln.torch.report()
    assert entry.keys[0] in entry.explain(0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_slope_of_gelu_at_every_magnitude(device, approximate):
    sizes = torch.cat([torch.logspace(-44, 12, 500), torch.linspace(0, 12, 500)]).to(device)
    x = torch.cat([sizes, -sizes]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    function = functools.partial(torch.nn.functional.gelu, approximate=approximate)
    compiled(function)(x).sum().backward()
    function(wide).sum().backward()
    torch.testing.assert_close(x.grad.double(), wide.grad, rtol=0, atol=3e-6)
