"""Kernels and kiln.jit functions under JAX's transformations."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from sample_graphs import axpy, centre

import kiln

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other tests share the GPU.
jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", "cuda"], autouse=True)
def platform(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX has no GPU")
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        yield request.param


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def close(ours, theirs):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, strict=True)
    jax.tree.map(check, ours, theirs)


def plain_norm(x, w, eps=1e-6):
    return x * ((x * x).mean(axis=-1, keepdims=True) + eps) ** -0.5 * w


norm = kiln.jit(plain_norm)


def slopes(f, argnums=(0, 1)):
    return jax.grad(lambda *inputs: jnp.sin(f(*inputs)).sum(), argnums)


def test_jit_and_grad():
    x, w = arrays([6, 8], [8])
    for transform in (lambda f: f, jax.jit, lambda f: jax.jit(slopes(f)), slopes):
        close(transform(norm)(x, w), transform(plain_norm)(x, w))
    assert "custom_call @kiln" in jax.jit(norm).lower(x, w).as_text()
    assert norm(x, w).devices() == x.devices()


def test_numbers_stay_weak_and_have_gradients():
    x, w = arrays([6, 8], [8])
    narrow = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    assert norm(*narrow, 0.5).dtype == jax.jit(norm)(*narrow, 0.5).dtype == jnp.bfloat16
    close(*([f(x, w, 0.5), f(x, w, 2.0), slopes(f, 2)(x, w, 0.5)] for f in (norm, plain_norm)))


def test_gradients_of_gradients_and_of_batches():
    x, w = arrays([2, 4, 3], [3])
    for transform in (
        lambda f: slopes(lambda x, w: slopes(f, 0)(x, w)),
        lambda f: jax.vmap(slopes(f), (1, None)),
        lambda f: slopes(jax.checkpoint(jax.vmap(jax.vmap(f, (0, None)), (0, None)))),
    ):
        close(*(jax.jit(transform(f))(x, w) for f in (norm, plain_norm)))


def test_shard_map_sums_the_gradient_of_a_replicated_input():
    script = """
import jax, numpy as np, kiln
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
rows, whole = jax.P("rows"), jax.P()
f = jax.shard_map(kiln.jit(lambda x, w: x * w), mesh=mesh, in_specs=(rows, whole), out_specs=rows)
x = np.arange(12, dtype=np.float32).reshape(4, 3)
dx, dw = jax.jit(jax.grad(lambda x, w: f(x, w).sum(), (0, 1)))(x, x[1])
assert (dx == x[1]).all() and (dw == x.sum(0)).all()
"""
    two_devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | two_devices)


def test_a_kernel_runs_with_scalars_and_scratch(platform):
    target = "host" if platform == "cpu" else "cuda"
    kernel, (x, y, long) = kiln.compile(axpy(), target), arrays([2, 3], [2, 3], [300_001])
    ours = jax.jit(slopes(lambda x, y: kernel(x, y, scalars=[0.5])[0]))
    close(ours(x, y), slopes(lambda x, y: 0.5 * x + y)(x, y))
    close(jax.jit(kiln.compile(centre(), target))(long)[0], long - long.mean())
    with pytest.raises(kiln.InvalidError, match="make it an input"):
        jax.jit(lambda x, a: kernel(x, x, scalars=[a]))(x, 0.5)
    with pytest.raises(kiln.InvalidError, match="input 'y' has shape"):
        jax.jit(lambda x: kernel(x, x[:1], scalars=[1]))(x)


def test_vmap_loops_over_an_event_kernel(platform):
    e = kiln.EventBuilder("f32")
    e.output("y", (e.column("s", "f32") * e.parameter()).sin())
    kernel, (s,) = kiln.compile(e, "host" if platform == "cpu" else "cuda"), arrays([3, 50])
    close(jax.vmap(lambda s: kernel(s, scalars=[2])[0])(s), jnp.sin(2 * s))


def test_outputs_that_are_not_floats():
    x = jnp.zeros(3)
    f = kiln.jit(lambda x: (2 * x, x.sqrt(), x == 0, x.argmax()))
    assert [y.dtype for y in f(x)] == [jnp.float32, jnp.float32, jnp.bool_, jnp.int32]
    assert jax.grad(lambda x: f(x)[0].sum())(x).tolist() == [2] * 3
    places = kiln.jit(lambda x: (x.argmax(keepdims=True), x.argsort()[None, :2].T))(x)
    assert [y.dtype for y in places] == [jnp.int32] * 2
    widen = kiln.jit(lambda x: x.astype("f64") + 1e-12)
    with pytest.raises(kiln.InvalidError, match="jax_enable_x64"):
        widen(x)
    with jax.enable_x64():
        assert widen(x).tolist() == [1e-12] * 3


def test_a_fault_reaches_jax(platform):
    if platform == "cuda":
        pytest.skip("on a GPU a later call reports it")
    with pytest.raises(Exception, match=r"OUT_OF_RANGE: kiln"):
        kiln.jit(lambda x, i: x[i])(jnp.ones(3), jnp.array([3])).block_until_ready()


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, w: jax.lax.cond(x[0, 0] < 9, f, lambda x, w: x @ w, x, w),
        lambda f: lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), None), x, length=2)[0],
        lambda f: lambda x, w: jax.jit(jax.vmap(f, (0, None)))(x[None], w),
    ],
)
def test_a_gradient_does_not_depend_on_those_taken_before(wrap):
    def plain(x, w):
        return plain_norm(x @ w, 2.0) @ w + (w @ w).sum() ** 2 / 99

    x, w = arrays([2, 3], [3, 3])
    norm(x, w[0])  # It imports the binding.
    for first, second in [(0, 1), (1, (0, 1))]:
        ours = kiln.jit(plain)
        kiln._jax._jitted.clear_cache()
        for argnums in (first, second):
            jax.eval_shape(slopes(ours, argnums), x, w)
        close(slopes(wrap(ours), first)(x, w), slopes(wrap(plain), first)(x, w))


def test_a_tracer_from_outside_is_refused():
    x = jnp.ones(3)
    for transform, s in [(jax.grad, 2.0), (jax.jit, 2.0), (jax.vmap, x)]:
        with pytest.raises(kiln.InvalidError, match="JAX is tracing"):
            transform(lambda s: kiln.jit(lambda x: x * s)(x).sum())(s)
    with pytest.raises(kiln.InvalidError, match="JAX is tracing"):
        jax.grad(lambda s: kiln.GraphBuilder().const(s, "f32"))(2.0)


def test_an_integer_that_jax_would_wrap_is_refused():
    pick = kiln.jit(lambda x, i: x[i])
    assert pick(jnp.arange(6.0), np.array([-1])) == 5
    with pytest.raises(kiln.InvalidError, match="jax_enable_x64"):
        pick(jnp.arange(6.0), np.array([2**32 + 1]))
