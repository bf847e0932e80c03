"""Takes a graph's trace from the server or the disk, or else makes it and leaves it there."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from kiln import _trace_store
from kiln.torch import _private, _trace_format
from kiln.torch._codegen import evaluate
from kiln.torch._description import Unstorable, digest
from kiln.torch._phases import phase
from kiln.torch._program import Program, link
from kiln.torch._trace_format import Refusal, Trace
from kiln.torch._trace_key import Key, key_of, other_guards, state_of

# A trace of dynamic sizes may hold for only some of them, so a key has several places.
_PLACES = 8

_ORIGINS = {"joined": "another process, which was making it", "memory": "the server"}


class Outcome(NamedTuple):
    compiled: Callable[..., Any]
    programs: list[Program]
    story: str  # For the report.
    key: str = ""


def load_or_trace(module: fx.GraphModule, inputs: Sequence[Any]) -> Outcome:
    try:
        with phase("key"):
            if not _trace_store.is_enabled():
                raise Unstorable("stored traces are turned off")
            key = key_of(module, inputs)
    except Exception as error:  # A graph that has no key still compiles.
        return _trace_alone(module, inputs, _reason(error))
    for place in range(_PLACES):
        name = digest([key.parts, place])
        with phase("waiting"), _trace_store.claim(name) as claim:
            if claim.trace is None:
                why = "the stored ones assume other sizes" if place else _what_changed(key)
                return _trace_and_store(module, inputs, key, name, claim, why)
            try:
                found = _load(_trace_format.read(claim.trace, name, key), module, inputs)
            except Exception as error:  # Whatever is wrong with it, tracing again is right.
                why = f"the stored one is of no use: {type(error).__name__}: {error}"
                return _trace_and_store(module, inputs, key, name, claim, why)
        if isinstance(found, Refusal):
            return _trace_alone(module, inputs, found.reason)._replace(key=name)
        if found is not None:
            origin = _ORIGINS.get(claim.origin, f"the {claim.origin} cache")
            return Outcome(*found, f"from {origin}", name)
    return _trace_alone(module, inputs, f"{_PLACES} stored ones assume other sizes")


@phase("loading")
def _load(
    trace: Trace | Refusal, module: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[Callable[..., Any], list[Program]] | Refusal | None:
    """None if it does not hold for these sizes."""
    if isinstance(trace, Refusal):
        return trace
    sizes = _private.guard_symbols(inputs)
    if not evaluate(trace.guards, {name: int(x.node.hint) for name, x in sizes.items()}):
        return None
    link(dict.fromkeys(trace.programs))
    compiled = _private.restore(trace.entry, state_of(module))
    # Deciding them for the symbols makes Dynamo guard on them.
    return (compiled, trace.programs) if evaluate(trace.guards, sizes) else None


def _trace(
    module: fx.GraphModule, inputs: Sequence[Any], take_entry: Callable[..., None]
) -> tuple[Callable[..., Any], list[Program]]:
    with phase("AOTAutograd"):
        from kiln.torch._tracing import trace  # A start from stored traces never imports it.

        return trace(module, inputs, take_entry)


def _trace_alone(module: fx.GraphModule, inputs: Sequence[Any], reason: str) -> Outcome:
    return Outcome(*_trace(module, inputs, lambda *_: None), f"made here, not stored: {reason}")


def _trace_and_store(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    key: Key,
    name: str,
    claim: _trace_store.Claim,
    why: str,
) -> Outcome:
    symbols = _private.guardable_symbols(inputs)
    assumed, story = other_guards(symbols), "made here, not stored: PyTorch gave no result to store"

    @phase("storing")
    def store(entry: _private.Entry, programs: list[Program]) -> None:
        nonlocal story
        if any(program.plan.is_degraded for program in programs):
            story = "made here, not stored: the compiler refused a region, which may not last"
            return
        try:
            if other_guards(symbols) != assumed:
                raise Unstorable("it fixes a float that varies, or a size that it is not given")
            claim.put(_trace_format.write(entry, programs, name, key))
            story = f"made here, since {why}"
        except Exception as error:
            # This spares other ranks the wait for a trace that will not come.
            claim.put(_trace_format.write_refusal(_reason(error), name))
            story = f"made here, not stored: {_reason(error)}"

    compiled, programs = _trace(module, inputs, store)
    return Outcome(compiled, programs, story + (f" ({claim.trouble})" * bool(claim.trouble)), name)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unstorable) else f"{type(error).__name__}: {error}"


def _what_changed(key: Key) -> str:
    """Compares the key's parts with those that were last stored for the same function."""
    with _trace_store.claim(key.lineage) as claim:
        claim.put(json.dumps(key.parts).encode())
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        last = json.loads(claim.trace or b"")
        if changed := [name for name, part in key.parts.items() if last[name] != part]:
            return f"this function's last one differs in {', '.join(changed)}"
    return "none was stored"
