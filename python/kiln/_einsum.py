"""Einstein summation, spelled with sums and matrix products."""

import math
from collections.abc import Sequence

from kiln import _operators
from kiln.errors import InvalidError
from kiln.value import Value

type _Labels = list[str | int]  # An ellipsis stands for the axes -1, -2 and so on.


def einsum(subscripts: str, *operands: Value) -> Value:
    """It contracts from the left."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(isinstance(x, Value) for x in operands):
        raise InvalidError(f"einsum: {subscripts!r} takes {len(terms)} values")
    labels = [_labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    every = [label for term in labels for label in term]
    if not arrow:
        right = "..." + "".join(
            sorted(x for x in every if isinstance(x, str) and every.count(x) == 1)
        )
    unnamed = len({label for label in every if isinstance(label, int)})
    wanted = _labels(right, len(right.replace("...", "")) + unnamed)
    if not set(wanted) <= set(every):
        raise InvalidError(f"einsum: the result of {subscripts!r} has an axis that no operand has")

    result, *others = _operators.promoted(operands[0].builder, operands)
    held = labels[0]
    for position, other in enumerate(others, 1):
        kept = {*wanted, *(label for term in labels[position + 1 :] for label in term)}
        result, held = _contract(result, held, other, labels[position], kept)
    return _arranged(result, held, wanted)


def _labels(term: str, rank: int) -> _Labels:
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before + after)
    labels: _Labels = [*before, *range(-unnamed, 0), *after]
    if unnamed < 0 or (unnamed and not ellipsis) or not (before + after + "a").isalpha():
        raise InvalidError(f"einsum: {term!r} does not name {rank} axes")
    if len(set(labels)) < rank:
        raise InvalidError(f"einsum: {term!r} repeats an axis: index the diagonal first")
    return labels


def _arranged(x: Value, labels: _Labels, order: Sequence[str | int]) -> Value:
    """Sums the axes that are not in `order`."""
    if dropped := [axis for axis, label in enumerate(labels) if label not in order]:
        x = _operators.convert(x.builder, x.sum(dropped), x.dtype)
    left = [label for label in labels if label in order]
    return x.permute([left.index(label) for label in order])


def _contract(
    a: Value, of_a: _Labels, b: Value, of_b: _Labels, kept: set[str | int]
) -> tuple[Value, _Labels]:
    batch = [x for x in of_a if x in of_b and x in kept]
    inner = [x for x in of_a if x in of_b and x not in kept]
    rows = [x for x in of_a if x not in of_b and x in kept]
    columns = [x for x in of_b if x not in of_a and x in kept]
    a, b = _arranged(a, of_a, batch + rows + inner), _arranged(b, of_b, batch + inner + columns)
    count = len(batch)
    m, k = a.shape[count : count + len(rows)], a.shape[count + len(rows) :]
    n = b.shape[count + len(inner) :]
    b = b.broadcast_to([*b.shape[:count], *k, *n])  # Equal products of extents are not enough.
    a = a.reshape([*a.shape[:count], math.prod(m), math.prod(k)])
    b = b.reshape([*b.shape[:count], math.prod(k), math.prod(n)])
    product = a @ b if inner else a * b
    return product.reshape([*product.shape[:count], *m, *n]), batch + rows + columns
