"""A trace as compressed JSON, which holds no source and no pickle. docs/traces.md says why."""

import functools
import json
import keyword
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from kiln import _kiln
from kiln.torch import _private
from kiln.torch._codec import Codec, check_annotations
from kiln.torch._description import NAMESPACES, Unstorable
from kiln.torch._gates import Gates
from kiln.torch._plan import Capture, Plan, Request
from kiln.torch._program import Program
from kiln.torch._steps import (
    Assign,
    Formula,
    Invoke,
    Launch,
    Local,
    Op,
    Operand,
    Pass,
    Restride,
    Symbol,
    Variable,
    parse_formula,
)
from kiln.torch._trace_key import Key

_MAX_JSON_BYTES = 128 << 20

_STEPS = (Assign, Formula, Invoke, Launch, Local, Op, Pass, Restride, Symbol, Variable)

# Each of these only calls the op that it is given.
_WRAPPERS = {
    f"higher_order.{name}"
    for name in ("run_and_save_rng_state", "run_with_rng_state", "auto_functionalized_v2")
}
# These reach files or the terminal, or make a tensor without checking it against its memory.
_BARRED = re.compile(
    r"file|save|print|warn|reshape_alias|sparse|nested|jagged|resize|^set_?(data|source|$)|storage"
    r"|^_test|^_foo|^_new_zeros_with|prepack|^_?backward$"
)


class Trace(NamedTuple):
    guards: Operand  # On the symbols of `_private.guard_symbols`.
    programs: list[Program]
    entry: _private.Entry


class Refusal(NamedTuple):
    """It stands where a graph's trace would, if that has no form as data."""

    reason: str


def write(entry: _private.Entry, programs: Sequence[Program], name: str, key: Key) -> bytes:
    """Raises Unstorable if `read` would not give it back."""
    bare, guards = _private.without_text(entry)
    plans = _plan_codec(key)
    try:
        formula = parse_formula(guards or "True")
    except ValueError as error:
        raise Unstorable(str(error)) from error
    return _pack(
        key=name,
        guards=plans.encode(formula),
        plans=[plans.encode(program.plan) for program in programs],
        entry=_entry_codec(key, programs).encode(bare),
    )


def write_refusal(reason: str, name: str) -> bytes:
    return _pack(key=name, refusal=reason)


def read(data: bytes, name: str, key: Key) -> Trace | Refusal:
    """Raises whatever error bad data leads to."""
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, _MAX_JSON_BYTES)
    if not inflater.eof or inflater.unused_data:
        raise ValueError("it is cut short, or too long")
    fields = json.loads(text)
    if fields["key"] != name:
        raise ValueError("it was stored for another key")
    if "refusal" in fields:
        return Refusal("".join(filter(str.isprintable, fields["refusal"])))
    codec = _plan_codec(key)
    plans = list(map(codec.decode, fields["plans"]))
    if {type(plan) for plan in plans} != {Plan}:
        raise ValueError("it has no plans")
    programs = list(map(Program, plans))
    entry = _entry_codec(key, programs).decode(fields["entry"])
    return Trace(codec.decode(fields["guards"]), programs, entry)


def _pack(**fields: Any) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode()
    data = zlib.compress(text)
    if len(text) >= _MAX_JSON_BYTES or len(data) > _kiln.MAX_TRACE_BYTES:
        raise Unstorable("it is too large")
    return data


def _plan_codec(key: Key) -> Codec:
    def check(value: Any) -> None:
        if type(value) is Local:
            raise Unstorable("it holds a subgraph or another Python object")
        if type(value) is not str:
            check_annotations(value)
        if type(value) is Op and value.name not in key.custom_ops and not _is_allowed(value.name):
            raise Unstorable(f"a stored trace may not call {value.name!r}")

    return Codec([*_STEPS, Capture, Gates, Plan, Request], key.shared, check)


def _entry_codec(key: Key, programs: Sequence[Program]) -> Codec:
    def check(value: Any) -> None:
        # PyTorch writes the entry's values into the source of its wrappers.
        if type(value) is str and not _is_word(value):
            raise Unstorable(f"PyTorch's part of it holds the text {value[:40]!r}")

    mentioned = {kind.__name__: kind for kind in _private.mentioned_classes()}

    def mention(kind: type) -> str:
        if mentioned.get(kind.__name__) is not kind:
            raise Unstorable(f"it makes a {kind.__name__}")
        return kind.__name__

    classes = dict.fromkeys(map(type, mentioned.values()), (mention, mentioned.__getitem__))
    built = _private.entry_constructors() | classes
    return Codec(_private.entry_classes(), [*programs, *key.shared], check, built)


def _is_word(text: str) -> bool:
    return text.isidentifier() and "__" not in text and not keyword.iskeyword(text)


@functools.lru_cache(4096)
def _is_allowed(name: str) -> bool:
    """PyTorch's own ops on tensors, by the name of one overload."""
    if name in _WRAPPERS:
        return True
    namespace, _, rest = name.partition(".")
    if namespace not in NAMESPACES or _BARRED.search(rest.partition(".")[0]):
        return False
    return _private.is_dispatched(_private.op_named(name))
