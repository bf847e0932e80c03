"""A plain NumPy evaluator of event kernels, and seeded random kernels that are well conditioned."""

import functools
import random

import numpy as np

import kiln

UNARY = {
    "neg": np.negative,
    "real": np.real,
    "imag": np.imag,
    "conj": np.conj,
    "norm_sqr": lambda z: z.real**2 + z.imag**2,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "log": np.log,
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "atan2": np.arctan2,
}


def evaluate(kernel, columns, parameters, known=()):
    """Every value, with the events as its first axis. `known` holds the first few."""
    values = list(known)

    def repeated(number):
        return np.full(len(columns[0]), number)

    def stacked(numbers):
        return np.stack([values[number] for number in numbers], -1).astype(complex)

    def value_of(op, fn=None, **f):
        x, a, b = (values[f[key]] if key in f else None for key in ("input", "lhs", "rhs"))
        if op in ("mat_vec", "solve"):
            combine = np.matmul if op == "mat_vec" else np.linalg.solve
            return combine(values[f["matrix"]], values[f.get("vector", f.get("rhs"))][..., None])[
                ..., 0
            ]
        return {
            "cached": lambda: columns[f["slot"]],
            "real_constant": lambda: repeated(f["value"]),
            "complex_constant": lambda: repeated(complex(*f["value"])),
            "parameter": lambda: repeated(parameters[f["index"]]),
            "unary": lambda: x ** f["exponent"] if fn == "pow_i" else UNARY[fn](x),
            "binary": lambda: BINARY[fn](a, b),
            "add": lambda: functools.reduce(np.add, (values[n] for n in f["terms"])),
            "mul": lambda: functools.reduce(np.multiply, (values[n] for n in f["factors"])),
            "complex": lambda: values[f["re"]] + 1j * values[f["im"]],
            "vector": lambda: stacked(f["elements"]),
            "matrix": lambda: stacked(f["elements"]).reshape(-1, f["rows"], f["cols"]),
            "component": lambda: x[:, f["index"]],
            "matrix_element": lambda: x[:, f["row"], f["col"]],
            "mat_mul": lambda: a @ b,
            "dot": lambda: (a * b).sum(-1),
        }[op]()

    for instruction in kernel["instructions"][len(values) :]:
        if instruction["op"] == "solve_row":
            values.append((columns[instruction["row_slot"]] * stacked(instruction["rhs"])).sum(-1))
        else:
            values.append(value_of(**instruction))
    return values


def central_differences(function, parameters, step=1e-6):
    """The derivatives of `function` by each parameter, along a new last axis."""
    steps = step * np.eye(len(parameters))
    slopes = [(function(parameters + h) - function(parameters - h)) / (2 * step) for h in steps]
    return np.stack(slopes, -1)


def random_complex(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


class RandomModel:
    """`result` is a scalar that depends on the parameters through a dozen random steps."""

    def __init__(self, seed, events=37):
        self._random, rng = random.Random(seed), np.random.default_rng(seed)
        e = self.builder = kiln.EventBuilder()
        self.columns = [rng.uniform(0.5, 2, events), random_complex(rng, events)]
        self.columns += [random_complex(rng, events, 3), rng.uniform(-1, 2, events)]
        self.values = rng.uniform(0.5, 1.5, 5)
        self._pool = [e.column("x"), e.column("z", "c128")]
        self._row, self.weights = e.column("row", "c128", [3]), e.column("w")
        self.parameters = e.parameters(5)
        self._pool += self.parameters
        self._known = []
        for _ in range(12):
            term = self._step()
            value = self._value(term)
            if term.shape == () and np.isfinite(value).all() and 1e-3 < abs(value).max() < 50:
                self._pool.append(term)
        self.result = e.sum(self._pool[-4:]) * self._pool[1]

    def evaluate(self, term, parameters):
        with np.errstate(all="ignore"):
            return evaluate(self.builder.to_dict(), self.columns, parameters)[term.number]

    def _value(self, term):
        with np.errstate(all="ignore"):
            self._known = evaluate(self.builder.to_dict(), self.columns, self.values, self._known)
        return self._known[term.number]

    def _any(self):
        choices = [self._random.choice(self._pool), self._random.choice(self._pool[-3:])]
        return self._random.choice(choices)

    def _positive(self):
        """Away from zero and from the cuts."""
        term = self._any()
        return term + float(abs(self._value(term)).max() + 0.5)

    def _matrix(self, rows, cols):
        entries = [self._any(), self._any(), 0, 0.5j, -1]
        return [[self._random.choice(entries) for _ in range(cols)] for _ in range(rows)]

    def _vector(self, n):
        return self.builder.vector(self._any() for _ in range(n))

    def _solve(self):
        n = self._random.choice([1, 2, 3, 5, 9, 12])
        rows = self._matrix(n, n)
        for i, row in enumerate(rows):
            row[i] = row[i] + self.builder.term(60.0 * n)
        self._random.shuffle(rows)  # So that it needs pivoting.
        x = self.builder.solve(self.builder.matrix(rows), self._vector(n))
        return 60 * (x[self._random.randrange(n)] + x @ self._vector(n))

    def _products(self):
        r, k, c = (self._random.choice([1, 2, 3, 7, 13]) for _ in range(3))
        matrix = self.builder.matrix
        product = matrix(self._matrix(r, k)) @ matrix(self._matrix(k, c))
        return (product[r - 1, 0] + (product @ self._vector(c))[0]) / (k * c)

    def _step(self):
        e, a, b = self.builder, self._any(), self._any()
        steps = [
            lambda: getattr(a, self._random.choice(["real", "imag", "conj", "norm_sqr"]))(),
            lambda: getattr(a, self._random.choice(["exp", "sin", "cos", "__neg__"]))(),
            lambda: getattr(self._positive(), self._random.choice(["sqrt", "log"]))(),
            lambda: self._positive() ** self._random.randint(-3, 3),
            lambda: a * b,
            lambda: a - 0.5j * b,
            lambda: a / self._positive(),
            lambda: e.product([a, b, self._any()]),
            lambda: e.complex(a.real(), b.imag()),
            lambda: e.atan2(a.imag(), self._positive().real()),
            lambda: e.solve_row(self._row, [a, 1, b]),
            self._solve,
            self._products,
        ]
        return self._random.choice(steps)()
