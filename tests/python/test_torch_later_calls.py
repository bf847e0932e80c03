"""A compiled function stays right from call to call, and from job to job."""

import contextlib
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import kiln

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import check, compiled, in_aten, outcome, traces  # noqa: E402

F = torch.nn.functional


def test_random_functions_against_a_warm_cache(device):
    seeds = os.environ.get("PROGRAM_SEEDS", "0:4")
    script = Path(__file__).with_name("torch_programs.py")
    for job in "01":
        text = subprocess.check_output([sys.executable, script, seeds, job, device], text=True)
        regions, hits = map(int, text.split())
        assert regions > 0
    assert hits > 0


def test_floats_are_launch_arguments(device):
    def function(x, s):
        y = x.clamp(max=s) + torch.add(x, s, alpha=2) + x.masked_fill(x > 0, s * s)
        return F.leaky_relu(y, 1 - s) / (s + 0.1)

    x, ours = torch.randn(9, device=device, requires_grad=True), compiled(function)
    for s in (1.0, 2.0, 3.0, 0.25, 0.3, 4.0):
        check(function, x, s, using=ours)
    assert traces() == 2


def test_a_float_that_a_trace_fixes_never_comes_from_another_call(device):
    def function(x, s):
        return x**s * s, F.layer_norm(x, [9], eps=s), F.softplus(x, beta=s), x.lerp(x * x, s)

    x = (torch.rand(9, device=device) + 1).requires_grad_()
    for values in ([1.5, 2.5, 3.5, 0.0], [2.5, 0.5, 1.5, 2.5]):
        torch.compiler.reset()
        ours = compiled(function)
        for s in values:
            torch.testing.assert_close(
                outcome(ours, [x, s]), outcome(function, [x, s]), equal_nan=True
            )


@pytest.mark.parametrize(
    "settings",
    [
        lambda device, first: torch.autocast(device, torch.bfloat16 if first else torch.float16),
        lambda device, first: default_dtype(torch.float32 if first else torch.float64),
    ],
    ids=["autocast", "default dtype"],
)
def test_a_trace_is_not_shared_across_settings(device, settings):
    def function(x):
        return (x @ x).relu(), x.long() / 3

    for first in (True, False):
        torch.compiler.reset()
        with settings(device, first):
            check(function, torch.ones(4, 4, dtype=torch.float32, device=device))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_trace_does_not_outlive_the_code_of_a_custom_op(device):
    for factor in (2, 3):
        torch.compiler.reset()
        with torch.library._scoped_library("kiln_test", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            check(lambda x: torch.ops.kiln_test.scale(x) + 1, torch.ones(3, device=device))


@pytest.mark.parametrize("is_new_job", [False, True])
def test_arguments_that_come_to_overlap(device, is_new_job):
    def function(x, y):
        x.add_(1)
        return y * 2

    def pair(offset):
        whole = torch.arange(9.0, device=device)
        return whole[:4], whole[offset : offset + 4]

    ours = compiled(function)
    for offset in (5, 4, 1, 2, 5):
        if is_new_job:
            torch.compiler.reset()
        with warnings.catch_warnings(action="ignore"):
            assert ours(*pair(offset)).equal(function(*pair(offset)))


def test_integers_of_any_sign_and_size(device):
    def function(x, k, big):
        n = x.shape[1]
        steps = torch.arange(big, big + n, device=device) - big + 1
        return x[k] * steps, x[:, : -(-n // 4)].exp(), x.roll(k, 1).triu(k), x[:, k:] + 1

    ours = compiled(function, dynamic=True)
    for n, k, big in [(17, -2, 2**60), (29, -3, -(2**61)), (14, -5, 2**33), (22, 2, -9)]:
        check(function, torch.randn(7, n, device=device, requires_grad=True), k, big, using=ours)
    assert traces() <= 3


def test_integers_that_a_dtype_cannot_hold(device):
    x = torch.tensor([0, 1, 200, 255], dtype=torch.uint8, device=device)
    wraps, refuses = compiled(lambda x, k: x + k), compiled(lambda x, k: x.masked_fill(x > 1, k))
    for k in (2, 3, 300, -300, 2**63 + 5):
        assert wraps(x, k).equal(x + k)
    for k in (2, 3):
        assert refuses(x, k).tolist() == [0, 1, k, k]
    with pytest.raises(RuntimeError, match="overflow"):
        refuses(x, 300)


def test_many_rounded_sizes(device):
    def function(x):
        return sum(x[::step].mean() for step in range(2, 12))

    ours = compiled(function, dynamic=True)
    for n in (1000, 480_000):
        check(function, torch.rand(n, device=device), using=ours)


def test_windows_of_a_dynamic_size_stay_in_kiln(device):
    def function(x):
        b, h, w, c = x.shape
        y = x.view(b, h // 2, 2, w // 2, 2, c).transpose(2, 3).reshape(-1, 4, c).softmax(1)
        return x + y.view(b, h // 2, w // 2, 2, 2, c).transpose(2, 3).reshape(b, h, w, c)

    ours = compiled(function, dynamic=True)
    for shape in [(5, 8, 6, 3), (2, 12, 10, 7)]:
        check(function, torch.randn(shape, device=device, requires_grad=True), using=ours)
    assert traces() == 1


def test_views_of_new_lengths_compile_nothing(device, monkeypatch):
    def function(inputs, labels, table):
        return F.cross_entropy((F.embedding(inputs, table) * 2).flatten(0, 1), labels.flatten())

    monkeypatch.delattr(kiln.Kernel, "_compile_for")
    ours, table = compiled(function, dynamic=True), torch.randn(9, 9, device=device)
    for n in range(20, 30):
        tokens = torch.randint(9, (4, n + 1), device=device)
        arguments = tokens[:, :-1], tokens[:, 1:], table
        torch.testing.assert_close(ours(*arguments), function(*arguments))


@pytest.mark.parametrize("is_stored", [False, True], ids=["cold", "warm"])
def test_passing_trouble_is_not_remembered(device, is_stored, monkeypatch):
    def function(x):
        return (x.sin() * (2 + is_stored)).softmax(-1)

    def time_out(verb, jobs, **options):
        return [kiln.InternalError("the compile ran out of time") for _ in jobs]

    x = torch.randn(8, 64, device=device)
    if is_stored:
        check(function, x)
    torch.compiler.reset()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="ran out of time") as seen:
        patch.setattr(kiln._agent, "ask_each", time_out)
        for _ in range(2):
            torch.compiler.reset()
            torch.testing.assert_close(compiled(function)(x), function(x))
    assert sum("ATen" in str(warning.message) for warning in seen) == 1
    assert "sin" in in_aten()
    torch.compiler.reset()
    kiln.torch.report(clear=True)
    check(function, x)


def wave(x):
    return (x.sin() * 2).sum()


@pytest.mark.skipif(torch.__version__ < "2.16", reason="aot_compile takes no other backend")
def test_a_function_saved_by_aot_compile_loads(device, tmp_path):
    x, path = torch.randn(5, device=device), tmp_path / "wave.pt"
    compiled(wave).aot_compile(((x,), {})).save_compiled_function(str(path))
    with path.open("rb") as file:
        torch.testing.assert_close(torch.compiler.load_compiled_function(file)(x), wave(x))


def test_a_gradient_keeps_the_precision_of_its_grad_dtype(device):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return (x * self.weight).sum()

    model, x = Scaled(), torch.randn(4, 8, device=device)
    model.weight = torch.nn.Parameter(x[0].bfloat16())
    ours = compiled(model)
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float32, None):
        model.weight.grad_dtype = dtype
        torch.testing.assert_close(
            *(torch.autograd.grad(f(x), model.weight) for f in (ours, model))
        )
    assert traces() == 3


def test_overlapping_arguments_of_another_base(device):
    def function(x, y):
        x.add_(1)
        return y * 2

    ours = compiled(function)
    for length in (12, 20, 6):
        a, b = (torch.arange(float(length), device=device) for _ in range(2))
        with warnings.catch_warnings(action="ignore"):
            assert ours(a[:4], a[1:5]).equal(function(b[:4], b[1:5]))


@pytest.mark.parametrize(
    "length", [lambda n: math.ceil(n * 0.1 * 3), lambda n: -(n // 2 // -3)], ids=["float", "ceil"]
)
def test_sizes_that_pytorch_simplifies_wrongly(device, length):
    def function(x):
        return x[: length(len(x))] + 1

    ours = compiled(function, dynamic=True)
    for n in (24, 30, 19, 22):
        x = torch.randn(n, device=device)
        with warnings.catch_warnings(action="ignore"):
            assert ours(x).equal(function(x))
