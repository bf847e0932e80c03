"""Times a likelihood and its gradient in kiln and in laddu, on the same events and cores.

laddu comes from PyPI: `pip install laddu`. Each of its CPU back ends is tried, and the fastest
counts. Both sides get the same formula, and must agree.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import laddu
import numpy as np

import kiln

type Likelihood = Callable[[list[float]], tuple[float, Sequence[float]]]
type Model = Callable[[Any, Any, Iterator[Any]], Any]

THREADS = len(os.sched_getaffinity(0))


def resonances(library: Any, s: Any, parameters: Iterator[Any]) -> Any:
    """Six Breit-Wigner resonances, each with a free mass, width and coupling."""
    amplitudes = []
    for k in range(6):
        mass, width = 0.6 + 0.2 * k + 0.1 * next(parameters), 0.2 * next(parameters)
        coupling = library.complex(next(parameters), next(parameters))
        amplitudes.append(coupling / (mass * mass - s - 1j * mass * width))
    return sum(amplitudes[1:], amplitudes[0]).norm_sqr()


def k_matrix(library: Any, s: Any, parameters: Iterator[Any]) -> Any:
    """Three poles in three channels, with free masses, couplings and production."""
    three = range(3)
    poles = [1 / ((0.7 + 0.4 * a + 0.1 * next(parameters)) ** 2 - s) for a in three]
    g = [[next(parameters) - 0.7 for _ in three] for _ in three]
    beta = [library.complex(next(parameters), next(parameters)) for _ in three]
    rho = [(1 - threshold / s).sqrt() for threshold in (0.08, 0.2, 0.28)]

    def k(i: int, j: int) -> Any:
        return sum(g[a][i] * g[a][j] * poles[a] for a in three)

    matrix = library.matrix([[float(i == j) - 1j * k(i, j) * rho[j] for j in three] for i in three])
    production = library.vector([sum(beta[a] * g[a][i] * poles[a] for a in three) for i in three])
    return library.solve(matrix, production)[0].norm_sqr()


def in_kiln(model: Model, count: int, data: np.ndarray, simulated: np.ndarray) -> Likelihood:
    def compile_sum(reduce: kiln.events.Reduce) -> kiln.Kernel:
        e = kiln.EventBuilder()
        parameters = e.parameters(count)
        intensity = model(e, e.column("s"), iter(parameters))
        e.output("value", intensity, reduce)
        e.output("gradient", intensity, reduce, gradient=parameters)
        return kiln.compile(e, cache=False)

    over_data, over_simulated = compile_sum("nll"), compile_sum("positive_sum")

    def likelihood(values: list[float]) -> tuple[float, Sequence[float]]:
        nll, nll_slopes = over_data(data, scalars=values)
        norm, norm_slopes = over_simulated(simulated, scalars=values)
        value = nll + len(data) * np.log(norm)
        return 2 * value, 2 * (nll_slopes + len(data) * norm_slopes / norm)  # laddu's is -2 ln L.

    return likelihood


def in_laddu(
    model: Model, count: int, data: np.ndarray, simulated: np.ndarray, backend: str, autodiff: str
) -> Likelihood:
    names = [f"p{i}" for i in range(count)]
    parameters = (laddu.parameter(name, initial=1.0) for name in names)
    observed, accepted = (
        laddu.Dataset.from_arrays(p4s={}, scalars={"s": s}) for s in (data, simulated)
    )
    intensity = laddu.Model(model(laddu, laddu.scalar("s"), parameters))
    prepared = laddu.Likelihood(
        [laddu.NLL(intensity, data=observed, accepted_mc=accepted)],
        execution=laddu.Execution(backend, precision="f64", autodiff=autodiff, threads=THREADS),
    )
    order = [prepared.parameter_names.index(name) for name in names]

    def likelihood(values: list[float]) -> tuple[float, Sequence[float]]:
        value, slopes = prepared.value_and_gradient(dict(zip(names, values, strict=True)))
        return value, slopes[order]

    return likelihood


def milliseconds(likelihood: Likelihood, count: int) -> float:
    """The median over new parameters at each call, as in a fit."""
    random, times = np.random.default_rng(1), []
    while len(times) < 5 or sum(times) < 0.3:
        values = random.uniform(0.5, 1.5, count).tolist()
        start = time.perf_counter()
        likelihood(values)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="in each of the two samples")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    data, simulated = random.uniform(0.3, 3.6, (2, options.events))

    print(f"{options.events:,} + {options.events:,} events, {THREADS} threads")
    for model, count in ((resonances, 24), (k_matrix, 18)):
        values = random.uniform(0.5, 1.5, count).tolist()
        likelihood = in_kiln(model, count, data, simulated)
        expected = np.append(*likelihood(values))
        ours, peers = milliseconds(likelihood, count), {}
        for setting in [(b, a) for b in ("jit", "cpu") for a in ("reverse", "forward")]:
            peer = in_laddu(model, count, data, simulated, *setting)
            np.testing.assert_allclose(np.append(*peer(values)), expected, rtol=1e-8)
            peers[" ".join(setting)] = milliseconds(peer, count)
        print(f"{model.__name__}, {count} parameters: kiln {ours:.2f} ms")
        for setting, theirs in sorted(peers.items(), key=lambda peer: peer[1]):
            print(f"  laddu {setting:12} {theirs:9.2f} ms, {theirs / ours:6.1f} times kiln's")


if __name__ == "__main__":
    main()
