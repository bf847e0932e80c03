"""Writes polynomials.h: minimax coefficients, found by Remez exchange on a grid.

python fit_polynomials.py > polynomials.h  (needs mpmath; then run clang-format)
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from mpmath import atan, atanh, cos, erf, erfc, exp, expm1, log, log1p, mp, mpf, pi, sin, sqrt

mp.dps = 50
GRID = 400
EPS = {"f32": mpf(2) ** -23, "f64": mpf(2) ** -52}

Function = Callable[[mpf], mpf]


@dataclass
class Fit:
    name: str
    meaning: str
    target: Function
    weight: Function  # Turns an error of the polynomial into one of the function.
    low: float
    high: float
    terms: dict[str, int]


def of_root(function: Function) -> Function:
    return lambda square: function(sqrt(square))


def gaussian_tail(a: mpf) -> mpf:
    return erfc(a / sqrt(2)) / 2


def stirling_tail(x: mpf) -> mpf:
    return mp.loggamma(x) - ((x - 0.5) * log(x) - x + log(2 * pi) / 2)


FITS = [
    Fit("Exp", "exp(r) = 1 + r P(r)", lambda r: expm1(r) / r, lambda r: abs(r) / exp(r),
        -0.3467, 0.3467, {"f32": 5, "f64": 10}),
    Fit("Expm1", "expm1(r) = r + r^2 P(r)", lambda r: (expm1(r) - r) / r**2,
        lambda r: abs(r**2 / expm1(r)), -0.3467, 0.3467, {"f32": 5, "f64": 10}),
    Fit("Log1p", "log1p(f) = f + f^2 P(f)", lambda f: (log1p(f) - f) / f**2,
        lambda f: abs(f**2 / log1p(f)), -0.25, 0.5, {"f32": 7}),
    Fit("Atanh", "2 atanh(s) = 2 s + s^3 P(s^2)", of_root(lambda s: 2 * (atanh(s) - s) / s**3),
        lambda z: z / 2, 0, 0.04, {"f64": 7}),
    Fit("AtanhTail", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        of_root(lambda s: 2 * (atanh(s) - s - s**3 / 3) / s**5), lambda z: z**2 / 2,
        0, 0.04, {"f64": 8}),
    Fit("Sin", "sin(r) = r + r^3 P(r^2)", of_root(lambda r: (sin(r) - r) / r**3),
        of_root(lambda r: r**3 / sin(r)), 0, 2.6, {"f32": 4, "f64": 8}),
    Fit("Atan", "atan(t) = t + t^3 P(t^2)", of_root(lambda t: (atan(t) - t) / t**3),
        of_root(lambda t: t**3 / atan(t)), 0, 1, {"f32": 7, "f64": 19}),
    Fit("Tanh", "tanh(x) = x + x^3 P(x^2)", of_root(lambda x: (mp.tanh(x) - x) / x**3),
        of_root(lambda x: x**3 / mp.tanh(x)), 0, 0.36, {"f32": 4}),
    Fit("Erf", "erf(x) = x P(x^2)", of_root(lambda x: erf(x) / x), of_root(lambda x: x / erf(x)),
        0, 1, {"f32": 6, "f64": 12}),
    Fit("LogErfc", "erfc(1 + t) = exp(P(t))", lambda t: log(erfc(1 + t)),
        lambda t: max(erfc(1 + t), mpf(10) ** -13), 0, 5, {"f32": 6, "f64": 17}),
    Fit("LogGaussianTail", "erfc(a / sqrt(2)) / 2 = exp(a P(a)) / 2",
        lambda a: log(2 * gaussian_tail(a)) / a, lambda a: a * gaussian_tail(a),
        0, 6, {"f32": 6}),
    Fit("Lgamma", "lgamma(2 + t) = t P(t)", lambda t: mp.loggamma(2 + t) / t, lambda t: t,
        0, 1, {"f32": 6, "f64": 14}),
    Fit("Stirling", "What Stirling's lgamma(1 / r) lacks = r P(r^2)",
        of_root(lambda r: stirling_tail(1 / r) / r), lambda z: sqrt(z) / 8,
        0, 1 / 64, {"f32": 2, "f64": 5}),
]  # fmt: skip


def remez(fit: Fit, terms: int) -> tuple[list[mpf], mpf]:
    """Returns the coefficients, lowest first, and the largest weighted error."""
    angles = [pi * (i + 0.5) / GRID for i in range(GRID)]
    grid = [fit.low + (fit.high - fit.low) * (1 - cos(angle)) / 2 for angle in angles]
    targets = [fit.target(x) for x in grid]
    weights = [fit.weight(x) for x in grid]
    nodes = [int((i + 0.3) * GRID / (terms + 1)) for i in range(terms + 1)]
    while True:
        rows = [
            [grid[i] ** power for power in range(terms)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(nodes)
        ]
        *coefficients, level = mp.lu_solve(rows, [targets[i] for i in nodes])
        errors = [
            (mp.polyval(coefficients[::-1], x) - y) * weight
            for x, y, weight in zip(grid, targets, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) <= 1.001 * abs(level):
            return coefficients, max(sizes)
        # The weight may vanish inside the range, so runs of one sign are merged after the filter.
        large = [i for i in range(GRID) if sizes[i] >= 0.999 * abs(level)]
        signs = [error > 0 for error in errors]
        nodes = [max(run, key=sizes.__getitem__) for _, run in groupby(large, signs.__getitem__)]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)


def split_pi(name: str, widths: list[int]) -> None:
    parts = []
    for width in widths:
        rest = pi - sum(parts, mpf(0))
        with mp.workprec(width):
            parts.append(+rest)
    print(f"// Numbers of {', '.join(map(str, widths))} bits, which add up to pi.")
    print_array(name, parts)


def print_array(name: str, values: list[mpf]) -> None:
    listing = ", ".join(repr(float(value)) for value in values)
    print(f"inline constexpr std::array k{name} = {{{listing}}};")


def main() -> None:
    print("// Written by fit_polynomials.py. Coefficients start with that of degree 0.")
    print("#pragma once\n\n#include <array>\n\nnamespace kiln::ir {\n")
    for fit in FITS:
        for dtype, terms in fit.terms.items():
            coefficients, error = remez(fit, terms)
            bound = float(error / EPS[dtype])
            print(f"// {fit.meaning} on [{fit.low}, {fit.high}], within {bound:.2g} eps.")
            print_array(fit.name + dtype.upper(), coefficients)
    split_pi("PiF32", [24, 24, 24])
    split_pi("PiF64", [53, 53, 53])
    split_pi("PiUnfused", [32, 32, 32, 53])
    print("\n}  // namespace kiln::ir")


if __name__ == "__main__":
    main()
