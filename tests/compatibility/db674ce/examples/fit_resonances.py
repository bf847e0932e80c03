#!/usr/bin/env python3
"""Fits two interfering resonances to generated events with SciPy, and plots the fit."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.optimize import minimize

import kiln

type Reals = NDArray[np.float64]

LOW, HIGH = 1.0, 2.0
NAMES = ["mass 1", "width 1", "mass 2", "width 2", "magnitude", "phase"]
TRUTH = np.array([1.275, 0.187, 1.525, 0.086, 0.4, 1.2])
START = np.array([1.2, 0.25, 1.55, 0.12, 0.6, 0.5])


def model(e: kiln.EventBuilder) -> tuple[kiln.Term, list[kiln.Term]]:
    """The intensity at each event's mass, and its parameters."""
    m = e.column("mass")
    parameters = mass1, width1, mass2, width2, magnitude, phase = e.parameters(6)

    def breit_wigner(mass: kiln.Term, width: kiln.Term) -> kiln.Term:
        return mass * width / (mass**2 - m**2 - 1j * mass * width)

    coupling = magnitude * (1j * phase).exp()
    amplitude = breit_wigner(mass1, width1) + coupling * breit_wigner(mass2, width2)
    return amplitude.norm_sqr(), parameters


def compile_intensity() -> kiln.Kernel:
    e = kiln.EventBuilder()
    e.output("intensity", model(e)[0])
    return kiln.compile(e)


def compile_sum(reduce: kiln.events.Reduce) -> kiln.Kernel:
    """One pass over the events gives a sum and its gradient."""
    e = kiln.EventBuilder()
    intensity, parameters = model(e)
    e.output("value", intensity, reduce)
    e.output("gradient", intensity, reduce, gradient=parameters)
    return kiln.compile(e)


def generate(intensity: kiln.Kernel, proposals: int) -> Reals:
    random = np.random.default_rng(0)
    masses = random.uniform(LOW, HIGH, proposals)
    (heights,) = intensity(masses, scalars=TRUTH.tolist())
    accepted: Reals = masses[random.uniform(0, heights.max(), proposals) < heights]
    return accepted


def fit(data: Reals, simulated: Reals) -> tuple[Reals, Reals]:
    """The parameters of the highest likelihood, and their standard errors."""
    over_data, over_simulated = compile_sum("nll"), compile_sum("positive_sum")

    def nll_per_event(parameters: Reals) -> tuple[float, Reals]:
        nll, nll_slopes = over_data(data, scalars=parameters.tolist())
        norm, norm_slopes = over_simulated(simulated, scalars=parameters.tolist())
        return nll / len(data) + np.log(norm), nll_slopes / len(data) + norm_slopes / norm

    result = minimize(nll_per_event, START, jac=True, method="L-BFGS-B", tol=1e-13)
    print(f"{len(data):,} events, {result.nfev} evaluations")
    step = 1e-6
    curvature = [
        (nll_per_event(result.x + h)[1] - nll_per_event(result.x - h)[1]) / (2 * step)
        for h in step * np.eye(len(START))
    ]
    return result.x, np.sqrt(np.diag(np.linalg.inv(curvature)) / len(data))


def plot(data: Reals, grid: Reals, curve: Reals, path: Path) -> None:
    counts, edges = np.histogram(data, 100, (LOW, HIGH))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    centres = (edges[:-1] + edges[1:]) / 2
    axes.errorbar(centres, counts, np.sqrt(counts), fmt="k.", label="Generated events")
    axes.plot(grid, curve * counts.mean() / curve.mean(), label="Fit")
    axes.set(xlabel="Mass (GeV)", ylabel="Events per 10 MeV", xlim=(LOW, HIGH), ylim=(0, None))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("fit.png"), help="where the plot goes")
    options = parser.parse_args()

    intensity = compile_intensity()
    data = generate(intensity, 1_000_000)
    # A real analysis normalises over simulated events that passed its detector. Here all pass.
    simulated = np.linspace(LOW, HIGH, 200_000)
    best, errors = fit(data, simulated)

    print(f"{'':10} {'true':>7} {'fitted':>8}")
    for name, true, value, error in zip(NAMES, TRUTH, best, errors, strict=True):
        print(f"{name:10} {true:7.4f} {value:8.4f} +- {error:.4f}")
    plot(data, simulated, intensity(simulated, scalars=best.tolist())[0], options.plot)
    print(f"wrote {options.plot}")
    if not np.all(abs(best - TRUTH) < 4 * errors):
        raise SystemExit("the fit did not recover the parameters")


if __name__ == "__main__":
    main()
