"""The blocks that bench/blocks.py times: what lies between the products of real models.

Each gives a function and its inputs. An input that needs a gradient gets one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Maker:
    """Makes inputs. `k` multiplies a batch, and `dtype` is that of activations."""

    k: int
    dtype: torch.dtype

    def x(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, requires_grad=True)

    def f32(self, *shape: int) -> Tensor:
        return torch.randn(shape, requires_grad=True)

    def channels_last(self, *shape: int) -> Tensor:
        image = torch.randn(shape, dtype=self.dtype).contiguous(memory_format=torch.channels_last)
        return image.requires_grad_()

    def ids(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape)


type Inputs = Callable[[Maker], tuple[Tensor, ...]]

BLOCKS: dict[str, tuple[Callable[..., Any], Inputs]] = {}


def block[T: Callable[..., Any]](inputs: Inputs) -> Callable[[T], T]:
    def register(function: T) -> T:
        BLOCKS[function.__name__] = function, inputs
        return function

    return register


def batch_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, w, b, training=True)


# Norms


@block(lambda m: (m.x(8 * m.k, 128, 56, 56), m.f32(128), m.f32(128), m.x(8 * m.k, 128, 56, 56)))
def batch_norm_residual(x: Tensor, w: Tensor, b: Tensor, skip: Tensor) -> Tensor:
    return (batch_norm(x, w, b) + skip).relu()


@block(lambda m: (m.channels_last(8 * m.k, 128, 56, 56), m.f32(128), m.f32(128)))
def batch_norm_channels_last(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return batch_norm(x, w, b).relu()


@block(lambda m: (m.x(32 * m.k, 2048, 7, 7), m.f32(2048), m.f32(2048)))
def batch_norm_7x7(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return batch_norm(x, w, b).relu()


@block(lambda m: (m.x(4096 * m.k, 1000), m.f32(1000), m.f32(1000)))
def batch_norm_1d(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return batch_norm(x, w, b).relu()


@block(lambda m: (m.channels_last(2 * m.k, 320, 64, 64), m.x(320), m.x(320)))
def group_norm_channels_last(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, w, b))


@block(lambda m: (m.x(m.k, 128, 192, 192), m.x(128), m.x(128)))
def group_norm_of_a_vae(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, w, b))


@block(lambda m: (m.x(4 * m.k, 64, 128, 128), m.x(64), m.x(64)))
def instance_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.leaky_relu(F.instance_norm(x, weight=w, bias=b), 0.2)


@block(lambda m: (m.x(4 * m.k, 1024, 1024), m.x(4 * m.k, 1, 1024), m.x(4 * m.k, 1, 1024)))
def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, (1024,)) * (1 + scale) + shift


@block(lambda m: (m.x(8 * m.k, 56, 56, 128), m.x(128), m.x(128)))
def global_response_norm(x: Tensor, w: Tensor, b: Tensor) -> Any:
    norms = x.norm(dim=(1, 2), keepdim=True)
    return w * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6))) + b + x


@block(lambda m: (m.x(1024 * m.k, 4096), m.x(1024 * m.k, 1)))
def weight_norm(v: Tensor, g: Tensor) -> Tensor:
    return torch._weight_norm(v, g, 0)


# Images


@block(lambda m: (m.x(16 * m.k, 240, 28, 28), m.x(16 * m.k, 240, 1, 1)))
def squeeze_excite(x: Tensor, bias: Tensor) -> Tensor:
    return x * (bias + x.mean((2, 3), keepdim=True)).sigmoid()


@block(lambda m: (m.x(8 * m.k, 56, 56, 96), m.x(96), m.x(96)))
def shifted_windows(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    shifted = F.layer_norm(x, (96,), w, b).roll((-3, -3), (1, 2))
    return shifted.view(-1, 8, 7, 8, 7, 96).transpose(2, 3).reshape(-1, 49, 96)


@block(lambda m: (m.x(8 * m.k, 56, 56, 96), m.x(384), m.x(384)))
def patch_merge(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    corners = [x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)]
    return F.layer_norm(torch.cat(corners, -1), (384,), w, b)


@block(lambda m: (m.x(8 * m.k, 3, 224, 224),))
def patchify(x: Tensor) -> Tensor:
    patches = ((x - 0.4) * 4).view(-1, 3, 14, 16, 14, 16)
    return patches.permute(0, 2, 4, 3, 5, 1).reshape(-1, 196, 768)


@block(lambda m: (m.x(4 * m.k, 256, 32, 32), m.x(4 * m.k, 128, 64, 64)))
def upsample_and_join(x: Tensor, skip: Tensor) -> Tensor:
    return torch.cat((F.interpolate(x, scale_factor=2.0), skip), 1)


@block(lambda m: (m.x(2 * m.k, 32, 64, 64),))
def bilinear_upsample(x: Tensor) -> Any:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


@block(lambda m: (m.x(2 * m.k, 256, 64, 96),))
def pixel_shuffle(x: Tensor) -> Tensor:
    return F.leaky_relu(F.pixel_shuffle(x, 2), 0.2)


@block(lambda m: (m.x(4 * m.k, 255, 80, 80),))
def detection_head(x: Tensor) -> Tensor:
    y = x.view(-1, 3, 85, 80, 80).permute(0, 1, 3, 4, 2).sigmoid()
    boxes = y[..., :2] * 2 - 0.5, (y[..., 2:4] * 2) ** 2, y[..., 4:]
    return torch.cat(boxes, -1).reshape(len(x), -1, 85)


# Sequences


@block(lambda m: (m.x(256 * m.k, 3, 49, 49), m.x(169, 3), m.ids(169, 49 * 49)))
def relative_bias_softmax(x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    return (x + table[ids].view(49, 49, 3).permute(2, 0, 1)).softmax(-1)


@block(lambda m: (m.x(8 * m.k, 12, 197, 197), m.x(12, 197, 197), m.ids(5, 8 * m.k, 1, 1, 197) > 0))
def masked_scores(x: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    return (x + bias).masked_fill(~keep, -1e4).float().softmax(-1).to(x.dtype)


@block(lambda m: (m.x(2 * m.k, 8, 256, 511),))
def relative_shift(x: Tensor) -> Tensor:
    shifted = F.pad(x, (1, 0)).view(-1, 8, 512, 256)[:, :, 1:].reshape(x.shape)
    return shifted[..., :256].softmax(-1)


@block(lambda m: (m.x(2 * m.k, 512, 3 * 16 * 64), m.x(512, 64), m.x(512, 64), m.x(64)))
def normed_rotary_heads(x: Tensor, cos: Tensor, sin: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    def rotated(t: Tensor) -> Tensor:
        t = F.rms_norm(t, (64,), w)
        return t * cos + torch.cat((-t[..., 32:], t[..., :32]), -1) * sin

    q, k, v = x.view(-1, 512, 3, 16, 64).permute(2, 0, 3, 1, 4).unbind(0)
    return rotated(q).contiguous(), rotated(k).contiguous(), v.contiguous()


@block(lambda m: (m.x(4 * m.k, 512, 16, 128), m.x(512, 1, 64), m.x(512, 1, 64)))
def interleaved_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


@block(lambda m: tuple(m.x(4 * m.k, 1024, 1024) for _ in range(3)))
def split_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.stack([t.view(-1, 1024, 16, 64).transpose(1, 2) for t in (q, k, v)]).contiguous()


@block(lambda m: (m.x(2 * m.k, 4, 1024, 128),))
def repeat_keys(x: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, 4, 4, 1024, 128).reshape(-1, 16, 1024, 128)


@block(lambda m: (m.x(8 * m.k, 512, 1024), m.ids(3, 8 * m.k, 512, 1) > 0, m.x(1024)))
def attention_pool(x: Tensor, keep: Tensor, w: Tensor) -> Tensor:
    scores = (x * w).mean(-1, keepdim=True).masked_fill(~keep, -1e4)
    return F.normalize((scores.softmax(1) * x).sum(1), dim=-1)


@block(lambda m: (m.x(2 * m.k, 1024, 1536), m.x(4, 1536), m.x(1536)))
def causal_taps(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    padded = F.pad(x, (0, 0, 3, 0))
    return F.silu(sum(padded[:, i : i + 1024] * w[i] for i in range(4)) + b)


@block(lambda m: (m.f32(m.k, 24, 16, 64),))
def segment_sums(a: Tensor) -> Tensor:
    ones = torch.ones(64, 64, dtype=torch.bool, device=a.device)
    decays = (-a[..., None].expand(-1, -1, -1, -1, 64).abs()).masked_fill(~ones.tril(-1), 0)
    return decays.cumsum(-2).masked_fill(~ones.tril(), -torch.inf).exp()


@block(lambda m: (m.x(2048 * m.k, 2048), m.x(2048 * m.k, 512)))
def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    enter, keep, new, leave = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@block(lambda m: (m.x(8 * m.k, 1024, 500), m.f32(512), m.f32(512)))
def conformer_gate(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.silu(batch_norm(F.glu(x, 1), w, b)).transpose(1, 2).contiguous()


@block(lambda m: (m.x(8 * m.k, 512, 1000), m.x(1, 512, 1)))
def snake(x: Tensor, a: Tensor) -> Tensor:
    return x + (a * x).sin() ** 2 / (a * a + 1)


@block(lambda m: (m.x(m.k, 192, 192, 128), m.x(128), m.x(128), m.x(m.k, 192, 192, 128)))
def triangle_gate(z: Tensor, w: Tensor, b: Tensor, gate: Tensor) -> Tensor:
    return (F.layer_norm(z, (128,), w, b) * gate.sigmoid()).permute(0, 3, 1, 2).contiguous()


# Sparse models


@block(lambda m: (m.x(4096 * m.k, 768), m.x(2048 * m.k, 2), torch.randperm(4096 * m.k)))
def combine_experts(y: Tensor, gates: Tensor, order: Tensor) -> Tensor:
    return (y[order].view(-1, 2, 768) * gates.softmax(-1)[..., None]).sum(1)


@block(lambda m: (m.f32(16384 * m.k, 64),))
def route_tokens(logits: Tensor) -> tuple[Tensor, ...]:
    shares = logits.softmax(-1)
    gate, expert = shares.max(-1)
    chosen = F.one_hot(expert, 64)
    balance = (chosen.float().mean(0) * shares.mean(0)).sum()
    return gate, balance, (chosen.cumsum(0) * chosen).sum(-1)


@block(
    lambda m: (m.f32(20000 * m.k, 64), m.ids(20000 * m.k, 2, 10**5 * m.k), m.f32(10**5 * m.k, 1))
)
def pass_messages(x: Tensor, edges: Tensor, w: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * w)


@block(lambda m: (m.x(100_000, 32), m.ids(100_000, 2048 * m.k, 26)))
def factorization_machine(table: Tensor, ids: Tensor) -> Tensor:
    rows = F.embedding(ids, table)
    return (rows.sum(1) ** 2 - (rows * rows).sum(1)).sum(-1)


# Losses


@block(lambda m: (m.x(128 * m.k, 32003), m.x(128 * m.k, 32003).detach()))
def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    ours, theirs = (student.float() / 2).log_softmax(-1), (teacher.float() / 2).softmax(-1)
    return F.kl_div(ours, theirs, reduction="batchmean")


@block(lambda m: (m.x(128 * m.k, 32000), m.ids(32000, 128 * m.k)))
def capped_smoothed_loss(x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy((x.float() / 30).tanh() * 30, y, label_smoothing=0.1)


@block(lambda m: (m.x(2 * m.k, 19, 256, 384), m.ids(19, 2 * m.k, 256, 384)))
def segmentation_loss(x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(x.float(), y)


@block(lambda m: (m.x(2 * m.k, 4, 48, 96, 96), m.ids(4, 2 * m.k, 48, 96, 96)))
def dice_loss(x: Tensor, y: Tensor) -> Tensor:
    p, truth, axes = x.float().softmax(1), F.one_hot(y, 4).permute(0, 4, 1, 2, 3), (0, 2, 3, 4)
    return (2 * (p * truth).sum(axes) / ((p + truth).sum(axes) + 1)).mean()


@block(lambda m: (m.x(40000 * m.k, 80), m.x(40000 * m.k, 80).detach().sigmoid()))
def focal_loss(x: Tensor, y: Tensor) -> Any:
    p = x.sigmoid()
    miss = 1 - (p * y + (1 - p) * (1 - y))
    return (F.binary_cross_entropy_with_logits(x, y, reduction="none") * miss**2).sum()


@block(lambda m: (m.x(2048, 2048),))
def contrastive_loss(similarity: Tensor) -> Tensor:
    logits, y = similarity.float() * 14, torch.arange(2048, device=similarity.device)
    return F.cross_entropy(logits, y) + F.cross_entropy(logits.t(), y)


@block(lambda m: (m.x(m.k, 512, 4000), m.ids(4000, m.k, 512, 1), m.f32(m.k, 1, 1).detach()))
def policy_loss(x: Tensor, actions: Tensor, advantage: Tensor) -> Tensor:
    logs = x.float().log_softmax(-1)
    ratio = (logs.gather(-1, actions) + 9).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return gain.mean() - 0.01 * (logs.exp() * logs).sum(-1).mean()


@block(lambda m: (m.x(16 * m.k, 96, 32, 32),))
def total_variation(x: Tensor) -> Tensor:
    across, down = x[..., 1:] - x[..., :-1], x[..., 1:, :] - x[..., :-1, :]
    return across.abs().mean() + down.abs().mean()


# Geometry, quantization and optimizers


@block(lambda m: (m.f32(2000 * m.k, 4), m.f32(1000, 4)))
def box_overlaps(a: Tensor, b: Tensor) -> Tensor:
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    common = sides[..., 0] * sides[..., 1]
    return common / ((a[:, 2] * a[:, 3]).abs()[:, None] + (b[:, 2] * b[:, 3]).abs() + common + 1)


@block(lambda m: (m.f32(m.k, 2048, 3), m.f32(m.k, 2048, 3)))
def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    distances = (a[:, :, None] - b[:, None]).square().sum(-1)
    return distances.amin(1).mean() + distances.amin(2).mean()


@block(lambda m: (m.f32(30000 * m.k, 3),))
def encode_positions(x: Tensor) -> Tensor:
    angles = x[..., None] * 2 ** torch.arange(10.0, device=x.device)
    return torch.cat((x, angles.sin().flatten(1), angles.cos().flatten(1)), 1)


def quantized(blocks: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, ...]:
    scale = blocks.abs().amax(axes, keepdim=True).float() / 127
    return (blocks / scale).round().to(torch.int8), scale


@block(lambda m: (m.x(1024 * m.k, 4096).detach(),))
def quantize_runs(x: Tensor) -> tuple[Tensor, ...]:
    return quantized(x.view(-1, 32, 128), (2,))


@block(lambda m: (m.x(1024 * m.k, 4096).detach(),))
def quantize_tiles(x: Tensor) -> tuple[Tensor, ...]:
    return quantized(x.view(-1, 128, 32, 128), (1, 3))


@block(lambda m: (torch.randn(1024 * m.k, 2048), torch.rand(1024 * m.k, 1), torch.rand(2048)))
def adafactor(g: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    squares = g * g + 1e-30
    rows = rows * 0.8 + squares.mean(1, keepdim=True) * 0.2
    columns = columns * 0.8 + squares.mean(0) * 0.2
    update = g * (rows / rows.mean()).rsqrt() * columns.rsqrt()
    return update / update.square().mean().sqrt().clamp(min=1), rows, columns
