"""A user's Triton kernel writes in place, unless its old values are still wanted."""

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import kiln.torch  # noqa: E402
import triton.language as tl  # noqa: E402
from torch_checks import compiled  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton needs a GPU")


@triton.jit
def accumulate(total, x):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(total + at, tl.load(total + at) + tl.load(x + at))


def into_an_input(total, x):
    accumulate[(4,)](total, x * 2)
    return total.sum()


def into_a_temporary(_, x):
    total = torch.zeros_like(x)
    accumulate[(4,)](total, x)
    return total * 3


def while_its_old_values_are_wanted(total, x):
    old = total.clone()
    accumulate[(4,)](total, x)
    return old * total


@pytest.mark.parametrize(
    "function", [into_an_input, into_a_temporary, while_its_old_values_are_wanted]
)
def test_writes(function):
    torch.compiler.reset()
    ours, (total, x) = compiled(function), torch.randn(2, 1024, device="cuda")
    inputs = [(total.clone(), x.clone()) for _ in range(2)]
    for _ in range(2):
        torch.testing.assert_close((ours(*inputs[0]), inputs[0]), (function(*inputs[1]), inputs[1]))
    if function is not while_its_old_values_are_wanted:
        assert "tensors_to_clone=[]" in kiln.torch.report()[-1].source
