"""Matrix products and attention. Run them with `run.py --workloads products`.

The names that start with `mm_` are twenty plain products. The conventions are those of
`workloads.py`.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from builder import Graph, Json
from jax import Array
from spec import EAGER, INDUCTOR, TORCH, XLA, Dims, Gen, Workload, form
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.weak import WeakIdKeyDictionary
from workloads import Tensors, f32


class Sized(Workload):
    """One of several sizes of a formula. Its small size is its large one, capped."""

    unit = "matrix"

    def __init__(self, name: str, cpu: Dims, cuda: Dims) -> None:
        self.name = name
        self.cpu = tuple(min(extent, 128) for extent in cpu), cpu
        self.cuda = tuple(min(extent, 256) for extent in cuda), cuda

    def flops(self, *dims: int) -> float:
        return 2 * math.prod(dims)


class Linear(Sized):
    """In: x[M,K], w[N,K]. Out: x @ transpose(w)."""

    @staticmethod
    def graph(act: str, m: int, k: int, n: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "rows", k) @ g.input("w", act, n, k).T)

    def inputs(self, g: Gen, m: int, k: int, n: int) -> Tensors:
        return g.normal(m, k), g.normal(n, k, std=k**-0.5)

    def reference(self, x: Tensor, w: Tensor) -> Tensor:
        return x @ w.T

    @form(*TORCH, XLA)
    def plain(x: Any, w: Any) -> Any:
        return x @ w.T


class Plain(Sized):
    """In: x[M,K], w[K,N]. Out: x @ w."""

    @staticmethod
    def graph(act: str, m: int, k: int, n: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "rows", k) @ g.input("w", act, k, n))

    def inputs(self, g: Gen, m: int, k: int, n: int) -> Tensors:
        return g.normal(m, k), g.normal(k, n, std=k**-0.5)

    def reference(self, x: Tensor, w: Tensor) -> Tensor:
        return x @ w

    @form(*TORCH, XLA)
    def plain(x: Any, w: Any) -> Any:
        return x @ w


class WeightGradient(Sized):
    """In: dy[K,M], x[K,N]. Out: transpose(dy) @ x."""

    @staticmethod
    def graph(act: str, k: int, m: int, n: int) -> Json:
        g = Graph()
        return g.outputs(g.input("dy", act, "rows", m).T @ g.input("x", act, "rows", n))

    def inputs(self, g: Gen, k: int, m: int, n: int) -> Tensors:
        return g.normal(k, m, std=k**-0.5), g.normal(k, n)

    def reference(self, dy: Tensor, x: Tensor) -> Tensor:
        return dy.T @ x

    @form(*TORCH, XLA)
    def plain(dy: Any, x: Any) -> Any:
        return dy.T @ x


class Residual(Sized):
    """In: x[M,K], w[N,K], r[M,N]. Out: r + x @ transpose(w)."""

    @staticmethod
    def graph(act: str, m: int, k: int, n: int) -> Json:
        g = Graph()
        y = g.input("x", act, "rows", k) @ g.input("w", act, n, k).T
        return g.outputs(g.input("r", act, "rows", n) + y)

    def inputs(self, g: Gen, m: int, k: int, n: int) -> Tensors:
        return g.normal(m, k), g.normal(n, k, std=k**-0.5), g.normal(m, n)

    def reference(self, x: Tensor, w: Tensor, r: Tensor) -> Tensor:
        return r + x @ w.T

    @form(*TORCH)
    def native(x: Tensor, w: Tensor, r: Tensor) -> Tensor:
        return torch.addmm(r, x, w.T)

    @form(XLA)
    def plain(x: Array, w: Array, r: Array) -> Array:
        return r + x @ w.T


class Batched(Sized):
    """In: x[B,M,K], y[B,K,N]. Out: x @ y."""

    @staticmethod
    def graph(act: str, b: int, m: int, k: int, n: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "batch", m, k) @ g.input("y", act, "batch", k, n))

    def inputs(self, g: Gen, b: int, m: int, k: int, n: int) -> Tensors:
        return g.normal(b, m, k), g.normal(b, k, n, std=k**-0.5)

    def reference(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y

    @form(*TORCH, XLA)
    def plain(x: Any, y: Any) -> Any:
        return x @ y


class BatchedLinear(Sized):
    """In: x[B,M,K], y[B,N,K]. Out: x @ transpose(y)."""

    @staticmethod
    def graph(act: str, b: int, m: int, k: int, n: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "batch", m, k) @ g.input("y", act, "batch", n, k).T)

    def inputs(self, g: Gen, b: int, m: int, k: int, n: int) -> Tensors:
        return g.normal(b, m, k), g.normal(b, n, k, std=k**-0.5)

    def reference(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y.mT

    @form(*TORCH, XLA)
    def plain(x: Any, y: Any) -> Any:
        return x @ y.mT


GROUP = 128
REPACKED = WeakIdKeyDictionary()


def dequantized(q: Tensor, scales: Tensor) -> Tensor:
    levels = torch.stack([q & 15, q >> 4], -1).reshape(*scales.shape, GROUP)
    return ((levels.float() - 8) * scales[..., None]).flatten(1).to(scales.dtype)


def repacked(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in the layout of PyTorch's own 4-bit kernels, made once as a model would."""
    if q not in REPACKED:
        if q.is_cuda:
            weight = torch._convert_weight_to_int4pack(q << 4 | q >> 4, 8)
        else:
            levels = torch.stack([q & 15, q >> 4], -1).flatten(1).int()
            weight = torch._convert_weight_to_int4pack_for_cpu(levels, 2)
        REPACKED[q] = weight, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return REPACKED[q]


class FourBit(Sized):
    """In: x[M,K], q[N,K/2] u8, scales[N,K/128]. Out: x @ transpose(w).

    Each byte of q holds two levels of w, the low one first, and w = (level - 8) * scale.
    """

    @staticmethod
    def graph(act: str, m: int, k: int, n: int) -> Json:
        g = Graph()
        x, q = g.input("x", act, "rows", k), g.input("q", "u8", n, k // 2).unsqueeze(2)
        scales = g.input("scales", act, n, k // GROUP).f32().unsqueeze(2)
        halves = [q.op("bit_and", g.const(15, "u8")), q.op("shr", g.const(4, "u8"))]
        levels = g.concat(halves, 2).op("reshape", shape=[n, k // GROUP, GROUP])
        w = ((levels.f32() + -8) * scales).to(act).op("reshape", shape=[n, k])
        return g.outputs(x @ w.T)

    def inputs(self, g: Gen, m: int, k: int, n: int) -> Tensors:
        scales = g.uniform(n, k // GROUP, low=0.002, high=0.004)
        return g.normal(m, k), g.ids(n, k // 2, below=256).to(torch.uint8), scales

    def reference(self, x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
        return x @ dequantized(q, scales).T

    @form(*TORCH)
    def plain(x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, dequantized(q, scales))

    @form(INDUCTOR)
    def summed(x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
        return (x[:, None].float() * dequantized(q, scales)).sum(-1).to(x.dtype)

    @form(EAGER)
    def int4pack(x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
        weight, scales_and_zeros = repacked(q, scales)
        kernel = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return kernel(x, weight, GROUP, scales_and_zeros)

    @form(XLA)
    def dot(x: Array, q: Array, scales: Array) -> Array:
        levels = jnp.stack([q & 15, q >> 4], -1).reshape(*scales.shape, GROUP)
        w = (f32(levels) - 8) * f32(scales)[..., None]
        return x @ w.reshape(len(q), -1).astype(x.dtype).T


CAP, WINDOW = 30.0, 512


def in_window(i: Any, j: Any) -> Any:
    return (j <= i) & (i - j < WINDOW)


def windowed(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    position = torch.arange(q.shape[-2], device=q.device)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = torch.tanh(scores * scale / CAP) * CAP
    hidden = ~in_window(position[:, None], position)
    return scores.masked_fill(hidden, -math.inf).softmax(-1).to(v.dtype) @ v


BLOCK_MASKS: dict[int, Any] = {}


class WindowedAttention(Workload):
    """Gemma 2's local attention. In: q, k, v [B,H,T,D]. Scalars: scale. Out: o[B,H,T,D].

    The scores are 30 tanh(scale * q @ transpose(k) / 30), over the last 512 keys of each query.
    """

    name = "softcap_window_attention"
    cpu = (1, 2, 128, 64), (1, 4, 2048, 64)
    cuda = (1, 4, 256, 64), (2, 16, 4096, 128)
    scalars = (0.125,)
    unit = "matrix"

    @staticmethod
    def graph(act: str, b: int, h: int, t: int, d: int) -> Json:
        g = Graph()
        q, k, v = g.inputs("q k v", act, "batch", h, t, d)
        scores = ((q @ k.T).f32() * g.scalar(0) * (1 / CAP)).op("tanh") * CAP
        i, j = g.iota(t).unsqueeze(1), g.iota(t).unsqueeze(0)
        hidden = (j > i).op("bit_or", i - j > g.const(WINDOW - 1, "i64"))
        return g.outputs(scores.op("masked_fill", hidden, value="-inf").softmax().to(act) @ v)

    def inputs(self, g: Gen, b: int, h: int, t: int, d: int) -> Tensors:
        BLOCK_MASKS[t] = create_block_mask(
            lambda _b, _h, i, j: in_window(i, j), None, None, t, t, device=g.device
        )
        return g.normal(b, h, t, d), g.normal(b, h, t, d), g.normal(b, h, t, d)

    def flops(self, b: int, h: int, t: int, d: int) -> float:
        return 4 * b * h * d * sum(min(i + 1, WINDOW) for i in range(t))

    def reference(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return torch.stack([windowed(*each, scale) for each in zip(q, k, v, strict=True)])

    @form(*TORCH)
    def plain(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return windowed(q, k, v, scale)

    @form(INDUCTOR)
    def flex(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        def capped(score: Tensor, _b: Tensor, _h: Tensor, _i: Tensor, _j: Tensor) -> Tensor:
            return torch.tanh(score / CAP) * CAP

        return flex_attention(q, k, v, capped, BLOCK_MASKS[q.shape[-2]], scale=scale)

    @form(XLA)
    def dot(q: Array, k: Array, v: Array, scale: float) -> Array:
        position = jnp.arange(q.shape[-2])
        scores = jnp.tanh(f32(q @ k.mT) * scale / CAP) * CAP
        scores = jnp.where(in_window(position[:, None], position), scores, -jnp.inf)
        return jax.nn.softmax(scores).astype(v.dtype) @ v


WORKLOADS: list[Workload] = [
    Linear("mm_qkv", (512, 768, 2304), (4096, 4096, 6144)),
    Linear("mm_mlp_up", (512, 768, 3072), (4096, 4096, 14336)),
    Residual("mm_mlp_down", (512, 3072, 768), (4096, 14336, 4096)),
    Residual("mm_attention_out", (1024, 768, 768), (8192, 2048, 2048)),
    Linear("mm_vocabulary", (128, 768, 16000), (2048, 4096, 32000)),
    Plain("mm_input_gradient", (512, 3072, 768), (4096, 8192, 2048)),
    WeightGradient("mm_weight_gradient", (1024, 768, 1024), (8192, 4096, 4096)),
    Linear("mm_decode_1", (1, 4096, 4096), (1, 8192, 8192)),
    Linear("mm_decode_4", (4, 4096, 4096), (4, 4096, 14336)),
    Linear("mm_decode_16", (16, 4096, 4096), (16, 4096, 14336)),
    Linear("mm_decode_64", (64, 2048, 4096), (64, 4096, 14336)),
    Plain("mm_skinny_plain", (8, 4096, 4096), (8, 8192, 8192)),
    Linear("mm_router", (4096, 2048, 8), (16384, 4096, 8)),
    WeightGradient("mm_adapter_gradient", (16384, 16, 512), (65536, 16, 1024)),
    BatchedLinear("mm_batched_scores", (12, 512, 64, 512), (64, 1024, 128, 1024)),
    Batched("mm_batched_values", (12, 512, 512, 64), (64, 1024, 1024, 128)),
    Batched("mm_batched_experts", (8, 64, 1024, 1024), (8, 512, 4096, 4096)),
    Batched("mm_batched_small", (2048, 32, 32, 32), (16384, 64, 64, 64)),
    Plain("mm_odd", (1001, 777, 1023), (4099, 3001, 4097)),
    Linear("mm_odd_patches", (1576, 588, 1000), (12608, 1176, 1000)),
    WindowedAttention(),
    FourBit("four_bit_1", (1, 4096, 4096), (1, 8192, 8192)),
    FourBit("four_bit_4", (4, 4096, 4096), (4, 8192, 8192)),
    FourBit("four_bit_16", (16, 4096, 4096), (16, 8192, 8192)),
]
