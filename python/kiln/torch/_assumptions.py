"""Runs a call in eager mode if it breaks an assumption of the trace that Dynamo does not guard."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from kiln.torch import _private


class Assumption(NamedTuple):
    holds: Callable[..., bool]  # It takes the call's arguments.
    breach: str


def guarded(
    compiled: Callable[..., Any], module: fx.GraphModule, *assumptions: Assumption | None
) -> Callable[..., Any]:
    made = [x for x in assumptions if x is not None]
    if not made:
        return compiled

    @functools.cache
    def warn(breach: str) -> None:
        warnings.warn(f"{breach}, so kiln runs such calls in eager mode", stacklevel=1)

    def run(*arguments: Any) -> Any:
        for holds, breach in made:
            if not holds(*arguments):
                warn(breach)
                return module(*arguments)
        return compiled(*arguments)

    return _private.standing_for(compiled, run)
