"""Workloads from real models whose shapes are awkward: very short and very long rows, odd widths,
skinny columns, middle axes and reverse scans. Run them with `run.py --workloads awkward`.

The conventions are those of `workloads.py`.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from builder import Graph, Json, Value
from jax import Array, lax
from spec import TORCH, XLA, Gen, Workload, form
from torch import Tensor
from workloads import EPS, Tensors, f32


class Streamed(Workload):
    """A workload of a few operations for each element."""

    def flops(self, *dims: int) -> float:
        return 8 * math.prod(dims)


def mean_over(x: Value, axes: list[int]) -> Value:
    total = x.op("reduce", kind="add", axes=axes, keepdim=True)
    return total / x.op("reduced_count", axes=axes)


def standardized(x: Value, axes: list[int]) -> Value:
    centred = x - mean_over(x, axes)
    return centred * (mean_over(centred**2, axes) + EPS).op("rsqrt")


def standardize(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + EPS)


def jax_standardize(x: Array, axes: tuple[int, ...]) -> Array:
    return jax.nn.standardize(f32(x), axes, epsilon=EPS)


class HeadNorm(Streamed):
    """Qwen's norm of each query head. In: x[R,D], w[D]. Out: y[R,D]."""

    name = "head_rmsnorm"
    cpu = (512, 64), (65536, 64)
    cuda = (4096, 64), (1 << 20, 64)

    @staticmethod
    def graph(act: str, r: int, d: int) -> Json:
        g = Graph()
        x, w = g.input("x", act, "rows", d).f32(), g.input("w", act, d).f32()
        return g.outputs((x * ((x**2).mean(-1, keepdim=True) + EPS).op("rsqrt") * w).to(act))

    def inputs(self, g: Gen, r: int, d: int) -> Tensors:
        return g.normal(r, d), g.normal(d, mean=1, std=0.2)

    def reference(self, x: Tensor, w: Tensor) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * w

    @form(*TORCH)
    def native(x: Tensor, w: Tensor) -> Tensor:
        return F.rms_norm(x, w.shape, w, EPS)

    @form(XLA)
    def plain(x: Array, w: Array) -> Array:
        return (x * lax.rsqrt(jnp.mean(f32(x) ** 2, -1, keepdims=True) + EPS) * w).astype(x.dtype)


class LastAxisSoftmax(Streamed):
    """In: x[R,C]. Out: softmax(x)[R,C]."""

    @staticmethod
    def graph(act: str, r: int, c: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "rows", c).f32().softmax().to(act))

    def inputs(self, g: Gen, r: int, c: int) -> Tensors:
        return (g.normal(r, c, std=3),)

    def reference(self, x: Tensor) -> Tensor:
        return x.softmax(-1)


def torch_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def jax_softmax(x: Array) -> Array:
    return jax.nn.softmax(f32(x)).astype(x.dtype)


class RouterSoftmax(LastAxisSoftmax):
    """Mixtral's router, over 8 experts."""

    name = "router_softmax"
    cpu = (4096, 8), (1 << 19, 8)
    cuda = (16384, 8), (1 << 23, 8)
    native, nn = form(*TORCH)(torch_softmax), form(XLA)(jax_softmax)


class VitSoftmax(LastAxisSoftmax):
    """ViT's attention, over 197 tokens."""

    name = "vit_softmax"
    cpu = (197, 197), (8 * 12 * 197, 197)
    cuda = (12 * 197, 197), (128 * 12 * 197, 197)
    native, nn = form(*TORCH)(torch_softmax), form(XLA)(jax_softmax)


class VocabularySoftmax(LastAxisSoftmax):
    """GPT-2's vocabulary of 50,257."""

    name = "vocabulary_softmax"
    cpu = (1, 50257), (80, 50257)
    cuda = (4, 50257), (2048, 50257)
    native, nn = form(*TORCH)(torch_softmax), form(XLA)(jax_softmax)


class GroupNormSilu(Streamed):
    """Stable Diffusion's block, in 32 groups. In: x[N,C,S], w[C,1], b[C,1]. Out: y[N,C,S]."""

    name = "group_norm_silu"
    cpu = (1, 64, 256), (4, 320, 4096)
    cuda = (2, 320, 256), (48, 320, 4096)

    @staticmethod
    def graph(act: str, n: int, c: int, s: int) -> Json:
        g = Graph()
        x = g.input("x", act, "batch", c, s).f32()
        w, b = (v.f32() for v in g.inputs("w b", act, c, 1))
        groups = standardized(x.op("reshape", shape=["batch", 32, c // 32 * s]), [2])
        return g.outputs((groups.op("reshape", shape=["batch", c, s]) * w + b).op("silu").to(act))

    def inputs(self, g: Gen, n: int, c: int, s: int) -> Tensors:
        return g.normal(n, c, s, mean=0.5), g.normal(c, 1, mean=1, std=0.2), g.normal(c, 1)

    def reference(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.silu(standardize(x.reshape(len(x), 32, -1), (2,)).reshape(x.shape) * w + b)

    @form(*TORCH)
    def native(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, 32, w[:, 0], b[:, 0], EPS))

    @form(XLA)
    def plain(x: Array, w: Array, b: Array) -> Array:
        groups = jax_standardize(x.reshape(len(x), 32, -1), (2,))
        return jax.nn.silu(groups.reshape(x.shape) * w + b).astype(x.dtype)


class ChannelNorm(Streamed):
    """In: x[N,C,S], w[C,1], b[C,1]. Out: y[N,C,S] = standardize(x) * w + b."""

    axes: tuple[int, ...]

    @classmethod
    def graph(cls, act: str, n: int, c: int, s: int) -> Json:
        g = Graph()
        x = g.input("x", act, "batch", c, s).f32()
        w, b = (v.f32() for v in g.inputs("w b", act, c, 1))
        return g.outputs((standardized(x, list(cls.axes)) * w + b).to(act))

    def inputs(self, g: Gen, n: int, c: int, s: int) -> Tensors:
        return g.normal(n, c, s, mean=0.5), g.normal(c, 1, mean=1, std=0.2), g.normal(c, 1)

    def reference(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return standardize(x, self.axes) * w + b


class BatchNorm(ChannelNorm):
    """ResNet's, in training."""

    name = "batch_norm"
    axes = (0, 2)
    cpu = (4, 32, 196), (40, 128, 784)
    cuda = (8, 128, 196), (128, 512, 784)

    @form(*TORCH)
    def native(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, w[:, 0], b[:, 0], training=True, eps=EPS)

    @form(XLA)
    def plain(x: Array, w: Array, b: Array) -> Array:
        return (jax_standardize(x, (0, 2)) * w + b).astype(x.dtype)


class ChannelsFirstLayerNorm(ChannelNorm):
    """ConvNeXt's, over the middle axis."""

    name = "channels_first_norm"
    axes = (1,)
    cpu = (1, 96, 196), (14, 96, 3136)
    cuda = (4, 96, 784), (200, 96, 3136)

    @form(*TORCH)
    def plain(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return (standardize(x.float(), (1,)) * w + b).to(x.dtype)

    @form(XLA)
    def nn(x: Array, w: Array, b: Array) -> Array:
        return (jax_standardize(x, (1,)) * w + b).astype(x.dtype)


class Standardize(Streamed):
    """In: x[R,C] f32. Out: y[R,C] f32, with mean 0 and variance 1 along one axis."""

    axis: int
    outputs = ("f32",)

    @classmethod
    def graph(cls, act: str, r: int, c: int) -> Json:
        g = Graph()
        return g.outputs(standardized(g.input("x", "f32", "rows", c), [cls.axis]))

    def inputs(self, g: Gen, r: int, c: int) -> Tensors:
        return (g.normal(r, c, mean=0.5, dtype="f32"),)

    def reference(self, x: Tensor) -> Tensor:
        return standardize(x, (self.axis,))


class WaveformNorm(Standardize):
    """wav2vec's input: a few rows of a million samples."""

    name = "waveform_norm"
    axis = 1
    cpu = (2, 16001), (4, 1_000_003)
    cuda = (4, 64001), (32, 1_000_003)

    @form(*TORCH)
    def native(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], eps=EPS)

    @form(XLA)
    def nn(x: Array) -> Array:
        return jax_standardize(x, (1,))


class PointCloudNorm(Standardize):
    """PointNet's input: three long columns."""

    name = "point_cloud_norm"
    axis = 0
    cpu = (8192, 3), (1_400_000, 3)
    cuda = (65536, 3), (11_000_000, 3)

    @form(*TORCH)
    def plain(x: Tensor) -> Tensor:
        return standardize(x, (0,))

    @form(XLA)
    def nn(x: Array) -> Array:
        return jax_standardize(x, (0,))


class MaskedMeanPool(Streamed):
    """Sentence-BERT's pooling. In: x[B,T,D], mask[B,T,1]. Out: y[B,D]."""

    name = "masked_mean_pool"
    cpu = (2, 40, 384), (36, 300, 384)
    cuda = (8, 100, 384), (512, 300, 768)

    @staticmethod
    def graph(act: str, b: int, t: int, d: int) -> Json:
        g = Graph()
        x, mask = g.input("x", act, "batch", t, d).f32(), g.input("mask", act, "batch", t, 1).f32()
        return g.outputs(((x * mask).sum(1) / mask.sum(1)).to(act))

    def inputs(self, g: Gen, b: int, t: int, d: int) -> Tensors:
        return g.normal(b, t, d, mean=0.5), g.uniform(b, t, 1, high=1.6).round().clamp(max=1)

    def reference(self, x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask).sum(1) / mask.sum(1)

    @form(*TORCH, XLA)
    def plain(x: Any, mask: Any) -> Any:
        return (x * mask).sum(1) / mask.sum(1)


class SegmentationSoftmax(Streamed):
    """DeepLab's 21 classes. In: x[N,C,S]. Out: the softmax over C."""

    name = "segmentation_softmax"
    cpu = (1, 21, 33 * 33), (12, 21, 129 * 129)
    cuda = (2, 21, 65 * 65), (12, 21, 513 * 513)

    @staticmethod
    def graph(act: str, n: int, c: int, s: int) -> Json:
        g = Graph()
        return g.outputs(g.input("x", act, "batch", c, s).f32().T.softmax().T.to(act))

    def inputs(self, g: Gen, *dims: int) -> Tensors:
        return (g.normal(*dims, std=3),)

    def reference(self, x: Tensor) -> Tensor:
        return x.softmax(1)

    @form(*TORCH)
    def native(x: Tensor) -> Tensor:
        return x.softmax(1)

    @form(XLA)
    def nn(x: Array) -> Array:
        return jax.nn.softmax(f32(x), 1).astype(x.dtype)


class RewardToGo(Streamed):
    """A policy gradient's returns. In: reward[B,T] f32. Out: its reverse prefix sums, f32."""

    name = "reward_to_go"
    cpu = (32, 1000), (4200, 1000)
    cuda = (128, 1000), (32768, 1000)
    outputs = ("f32",)

    @staticmethod
    def graph(act: str, b: int, t: int) -> Json:
        g = Graph()
        reward = g.input("reward", "f32", "batch", t)
        return g.outputs(reward.op("prefix_scan", kind="cumsum", axis=1, reverse=True))

    def inputs(self, g: Gen, b: int, t: int) -> Tensors:
        return (g.normal(b, t, dtype="f32"),)

    def reference(self, reward: Tensor) -> Tensor:
        return reward.flip(1).cumsum(1).flip(1)

    @form(*TORCH)
    def flipped(reward: Tensor) -> Tensor:
        return reward.flip(1).cumsum(1).flip(1)

    @form(XLA)
    def native(reward: Array) -> Array:
        return lax.cumsum(reward, 1, reverse=True)


def ray_weights(alpha: Tensor) -> Tensors:
    weights = alpha * F.pad((1 - alpha[:, :-1]).cumprod(1), (1, 0), value=1)
    return weights, weights.sum(1)


class RayWeights(Streamed):
    """NeRF's compositing. In: alpha[R,S] f32. Out: w[R,S] f32, opacity[R] f32.

    w = alpha times the product of 1 - alpha before it; opacity = sum(w, rows).
    """

    name = "ray_weights"
    cpu = (128, 192), (22000, 192)
    cuda = (1024, 192), (175_000, 192)
    outputs = ("f32", "f32")

    @staticmethod
    def graph(act: str, r: int, s: int) -> Json:
        g = Graph()
        alpha = g.input("alpha", "f32", "rays", s)
        weights = alpha * (1 - alpha).op("prefix_scan", kind="cumprod", axis=1, exclusive=True)
        return g.outputs(weights, weights.sum(1))

    def inputs(self, g: Gen, r: int, s: int) -> Tensors:
        return (g.uniform(r, s, high=0.05, dtype="f32"),)

    def reference(self, alpha: Tensor) -> Tensors:
        return ray_weights(alpha)

    native = form(*TORCH)(ray_weights)

    @form(XLA)
    def plain(alpha: Array) -> tuple[Array, Array]:
        clear = jnp.pad(jnp.cumprod(1 - alpha[:, :-1], 1), ((0, 0), (1, 0)), constant_values=1)
        return alpha * clear, (alpha * clear).sum(1)


class LinearAttentionNorm(Streamed):
    """Linear attention's normaliser. In: q[B,T,D] f32, k[B,T,D] f32. Out: q * cumsum(exp(k), T)."""

    name = "linear_attention_norm"
    cpu = (1, 100, 192), (3, 1500, 640)
    cuda = (2, 300, 384), (12, 3000, 640)
    outputs = ("f32",)

    @staticmethod
    def graph(act: str, b: int, t: int, d: int) -> Json:
        g = Graph()
        q, k = g.inputs("q k", "f32", "batch", t, d)
        return g.outputs(q * k.op("exp").op("cum_sum", axis=1))

    def inputs(self, g: Gen, *dims: int) -> Tensors:
        return g.normal(*dims, dtype="f32"), g.normal(*dims, dtype="f32")

    def reference(self, q: Tensor, k: Tensor) -> Tensor:
        return q * k.exp().cumsum(1)

    @form(*TORCH)
    def native(q: Tensor, k: Tensor) -> Tensor:
        return q * k.exp().cumsum(1)

    @form(XLA)
    def plain(q: Array, k: Array) -> Array:
        return q * jnp.exp(k).cumsum(1)


WORKLOADS: list[Workload] = [
    HeadNorm(),
    RouterSoftmax(),
    VitSoftmax(),
    VocabularySoftmax(),
    GroupNormSilu(),
    BatchNorm(),
    ChannelsFirstLayerNorm(),
    WaveformNorm(),
    PointCloudNorm(),
    MaskedMeanPool(),
    SegmentationSoftmax(),
    RewardToGo(),
    RayWeights(),
    LinearAttentionNorm(),
]
