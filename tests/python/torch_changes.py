"""Small programs with settings, each of which changes what tracing gives.

A program takes its settings and a wrapper for its function, and returns all that a caller could
see. The first value of each setting is the default.
"""

import contextlib
import functools
import math

import kiln.torch
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

PROGRAMS = {}


def program(changes, /, **settings):
    """The changes add up to 200."""

    def register(function):
        PROGRAMS[function] = changes, settings
        return function

    return register


def numbers(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)).reshape(shape) % 7 - 2.5).to(dtype)


def with_gradients(results, *inputs):
    ends = [y for y in results if y.requires_grad]
    if ends:
        torch.autograd.backward(ends, [numbers(*y.shape, dtype=y.dtype) for y in ends])
    return results, inputs, [x.grad for x in inputs], [y.requires_grad for y in results]


@program(
    40,
    factor=[2, 2.0, True, 1, 0.0, -0.0, 0.1, math.nextafter(0.1, 1), 2**40, math.inf, -math.inf],
    table=[[1, 2, 3], [1, 2, 4], [1.0, 2.0, 3.0], [True, False, True]],
    dtype=[torch.float64, torch.int64],
    where=[0, 1, -1, slice(None), slice(1, None), slice(None, None, 2), None, ...],
)
def constants(wrap, factor, table, dtype, where):
    y, z = wrap(lambda x: (x[where] * factor, x + torch.tensor(table)))(numbers(3, 3, dtype=dtype))
    return y.double().view(torch.int64), y.dtype.itemsize, y.is_floating_point(), z


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@program(
    35,
    autocast=[None, torch.bfloat16, torch.float16],
    default=[torch.float32, torch.float64],
    mode=[torch.enable_grad, torch.no_grad, torch.inference_mode],
    dtype=[torch.float32, torch.float64, torch.bfloat16],
    trains=[True, False],
    rounding=[None, "floor", "trunc"],
)
def flags(wrap, autocast, default, mode, dtype, trains, rounding):
    x = numbers(4, 4, dtype=dtype).requires_grad_(trains)
    function = wrap(lambda x: (x @ x, torch.div(x.long(), 2, rounding_mode=rounding)))
    with torch.autocast("cpu", autocast, bool(autocast)), default_dtype(default), mode():
        results = function(x)
    return with_gradients(results, x)


@program(
    30,
    tie=["apart", "same", "view", "shifted", "transposed"],
    writes=[False, True],
    kind=[torch.Tensor.requires_grad_, torch.nn.Parameter, torch.Tensor.detach],
)
def tied_weights(wrap, tie, writes, kind):
    whole = numbers(4, 3)
    a = kind(whole[:3].detach())
    others = {"apart": whole[1:].clone(), "view": whole[:3], "shifted": whole[1:]}
    b = a if tie == "same" else (others | {"transposed": whole[:3].t()})[tie].detach()

    def function(a, b):
        if writes and not a.requires_grad:
            a.add_(1)
        return (a * b + b,)

    return with_gradients(wrap(function)(a, b), a, b)


SLOPE = 1.0


@program(
    30,
    body=[torch.sin, torch.cos, lambda x: x * 2, lambda x: x * 3, lambda x: x.double()],
    slope=[1.0, 2.0, 0.5],
    if_strided=[lambda g: g, lambda g: g * 2, lambda g: -g],
    width=[1, 2],
)
def custom_ops(wrap, body, slope, if_strided, width):
    global SLOPE
    SLOPE = slope
    scope = {"__name__": __name__}
    # As if the formula had been edited, in a branch that a dense gradient does not take.
    edit = f"g * {if_strided(1)}"
    exec(f"def shaped(g): return g if g.is_contiguous() else {edit}", scope)
    with torch.library._scoped_library("kiln_changes", "FRAGMENT") as library:
        library.define("composite(Tensor x) -> Tensor")
        library.impl("composite", body, "CompositeImplicitAutograd")
        library.define("opaque(Tensor x) -> Tensor")
        library.impl("opaque", lambda x: x.repeat(1, width), "CPU")
        name = "kiln_changes::opaque"
        torch.library.register_fake(name, lambda x: x.new_empty(3, 2 * width), lib=library)
        torch.library.register_autograd(
            name, lambda _, g: scope["shaped"](g)[:, :2] * SLOPE, lib=library
        )
        x, ops = numbers(3, 2).requires_grad_(), torch.ops.kiln_changes
        function = wrap(lambda x: (ops.composite(x) + 1, ops.opaque(x).t().contiguous() * 2))
        return with_gradients(function(x), x)


@program(35, rank=[0, 1, 2, 3], start=[0, 1, 2], step=[1, 2], length=[2, 3])
def ranks(wrap, rank, start, step, length):
    def function(x):
        return x[rank * length : (rank + 1) * length] * 2, x.as_strided([2], [1], 4) + 1

    return wrap(function)(numbers(40)[start::step][:12])


@program(16, rows=[4, 5, 6, 1], columns=[6, 7, 8, 9, 4], scale=[0.5, 1.5], dynamic=[True, None])
def sizes(wrap, rows, columns, scale, dynamic):
    def function(x, scale):
        return x.chunk(4, 1)[-1] * scale, F.layer_norm(x, x.shape[1:], eps=scale), x.squeeze(0)

    x = numbers(rows, columns).requires_grad_()
    return with_gradients(wrap(function, dynamic=dynamic)(x, scale), x)


@program(
    14,
    slope=[1.0, 2.0],
    p=[0.5, 0.25, 0.0],
    saved=[None, [], [torch.ops.aten.sin.default]],
    offset=[1, 2],
)
def subgraphs(wrap, slope, p, saved, offset):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, g):
            return g * slope

    shifted = kiln.jit(lambda x: x + offset)
    policy = functools.partial(create_selective_checkpoint_contexts, saved)
    options = {"use_reentrant": False} | ({} if saved is None else {"context_fn": policy})

    def function(x):
        return (shifted(Scaled.apply(checkpoint(lambda y: F.dropout(y.sin(), p), x, **options))),)

    torch.manual_seed(0)
    x = numbers(3, 4).requires_grad_()
    return with_gradients(wrap(function)(x), x)


# Each of these has one setting, and is run with each of its values in turn.
TURNS = {}


def turns(*values):
    def register(function):
        TURNS[function] = values
        return function

    return register


@turns(2, 3)
def rule_for_vmap(wrap, factor):
    with torch.library._scoped_library("kiln_changes", "FRAGMENT") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * factor, "CPU")
        name = "kiln_changes::scaled"
        torch.library.register_fake(name, lambda x: torch.empty_like(x), lib=library)
        torch.library.register_vmap(name, lambda _, axes, x: (x * factor, axes[0]), lib=library)
        return wrap(lambda x: torch.vmap(torch.ops.kiln_changes.scaled)(x))(numbers(3, 3))


@turns(2, 3)
def borrowed_name(wrap, factor):
    relu = torch.compiler.allow_in_graph(functools.wraps(F.relu)(lambda x: x * factor))
    return wrap(lambda x: relu(x))(numbers(3, 3))


@turns(64, 128)
def marked_range(wrap, most):
    torch._dynamo.mark_dynamic(x := numbers(5, 3), 0, min=2, max=most)
    return wrap(lambda x: x * 2)(x)


@turns((7, 0), (8, 0), (7, 1), (8, 1))
def sizes_found_equal(wrap, setting):
    """`index_add` makes one symbol of two, after `squeeze` has guarded on either."""
    width, which = setting

    def function(x, y):
        squeezed = (x, y)[which][:, : (x, y)[which].shape[1] % 3].squeeze(1)
        return squeezed, x.index_add(0, torch.arange(2), y)

    for x in (inputs := [numbers(2, width), numbers(2, width)]):
        torch._dynamo.maybe_mark_dynamic(x, 1)
    return wrap(function)(*inputs)
