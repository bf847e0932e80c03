"""Event kernels: a negative log-likelihood of a few components, and usually its gradient.

A model gives the intensity at each event, and its slope by each parameter. kiln takes only the
intensity, and differentiates it. The peers take the slopes too, since Inductor fuses those better
than autograd's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from draw import DTYPES, Case, Draw, family
from torch import Tensor

import kiln

# The values are tensors, or an event kernel's terms.
type Components = Sequence[Sequence[Any]]
type Model = Callable[[Any, Components], tuple[Any, list[Any]]]


def _gaussians(s: Any, components: Components) -> tuple[Any, list[Any]]:
    peaks, slopes = [], []
    for height, mean, sharpness in components:
        z = (s - mean) * sharpness
        bell = (-0.5 * z * z).exp()
        peaks.append(height * bell)
        slopes += [bell, peaks[-1] * z * sharpness, -peaks[-1] * z * (s - mean)]
    return sum(peaks[1:], peaks[0]), slopes


def _power_laws(s: Any, components: Components) -> tuple[Any, list[Any]]:
    laws, slopes, log_s = [], [], s.log()
    for height, power, cutoff in components:
        shape = (power * log_s - cutoff * s).exp()
        laws.append(height * shape)
        slopes += [shape, laws[-1] * log_s, -laws[-1] * s]
    return sum(laws[1:], laws[0]), slopes


def _times(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, Any]:
    """Complex numbers are pairs here, since Inductor generates no code for complex tensors."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _resonances(s: Any, components: Components) -> tuple[Any, list[Any]]:
    """The squared magnitude of the sum of coupling / (mass^2 - s - i mass width)."""
    poles, waves, slopes = [], [], []
    for mass, width, *coupling in components:
        x, y = mass * mass - s, mass * width
        inverse = 1 / (x * x + y * y)
        poles.append((x * inverse, y * inverse))
        waves.append(_times(coupling, poles[-1]))
    real, imag = (sum(parts[1:], parts[0]) for parts in zip(*waves, strict=True))
    for (mass, width, *_), pole, wave in zip(components, poles, waves, strict=True):
        p, q = _times((2 * real, -2 * imag), pole)
        u, v = _times((p, q), wave)
        slopes += [-2 * mass * u - width * v, -mass * v, p, -q]
    return real * real + imag * imag, slopes


# With the number of parameters in a component.
_MODELS: dict[str, tuple[Model, int]] = {
    "gaussians": (_gaussians, 3),
    "power laws": (_power_laws, 3),
    "resonances": (_resonances, 4),
}


@family
def events(d: Draw) -> Case:
    name, (model, width) = d.rng.choice(list(_MODELS.items()))
    count, has_gradient = d.rng.randint(1, 4), d.rng.random() < 0.7
    d.dtype = torch.float64 if d.rng.random() < 0.7 else torch.float32
    parameters = d.uniform(0.5, 1.5, count, width)

    def f(s: Tensor) -> tuple[Tensor, ...]:
        intensity, slopes = model(s, [row.unbind() for row in parameters.unbind()])
        nll = -intensity.log().sum()
        if not has_gradient:
            return (nll,)
        weight = -1 / intensity
        return nll, torch.stack([(slope * weight).sum() for slope in slopes])

    e = kiln.EventBuilder("f64" if d.dtype == torch.float64 else "f32")
    components = [e.parameters(width) for _ in range(count)]
    intensity, _ = model(e.column("s", DTYPES[d.dtype]), components)
    e.output("nll", intensity, "nll")
    if has_gradient:
        e.output("gradient", intensity, "nll", gradient=[x for row in components for x in row])
    detail = f"{count} {name}" + ", with the gradient" * has_gradient
    inputs = [d.uniform(0.3, 3.6, d.elements // 8)]
    return Case(detail, f, inputs, graph=e, scalars=parameters.flatten().tolist())
