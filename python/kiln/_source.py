"""Turns whatever a caller passes as a graph into the bytes that the compiler reads."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from kiln.errors import InvalidError


class Builder(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


type GraphLike = Mapping[str, Any] | bytes | str | os.PathLike[str] | Builder


class Source(NamedTuple):
    data: bytes
    is_region: bool = False
    path: str | None = None


def read(graph: GraphLike) -> Source:
    if isinstance(graph, str | os.PathLike):
        return _read_file(os.fspath(graph))
    if isinstance(graph, bytes):
        return Source(graph)
    if isinstance(graph, Mapping):
        return Source(_to_json(graph))
    if hasattr(graph, "to_dict"):
        return Source(_to_json(graph.to_dict()))
    raise InvalidError(f"a graph is a dict, bytes, a path or a builder, not {type(graph).__name__}")


def _read_file(path: str) -> Source:
    if path.lstrip().startswith("{") and not os.path.exists(path):
        raise InvalidError("a string names a graph's file: pass JSON text through json.loads")
    return Source(read_bytes(path, "graph"), path.endswith(".kgrm"), path)


def read_bytes(path: str, noun: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InvalidError(f"{path}: cannot read the {noun}: {error.strerror}") from None


_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def _to_json(graph: Mapping[str, Any]) -> bytes:
    try:
        try:
            return _ENCODER.encode(graph).encode()
        except (TypeError, ValueError):
            return _ENCODER.encode(_plain(graph)).encode()
    except RecursionError:
        raise InvalidError("the graph's lists and dicts nest too deeply, or form a loop") from None


def _plain(value: Any) -> Any:
    """Respells what JSON lacks: infinities, NaN, and NumPy's numbers and arrays."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, type) or type(value).__name__.lower().endswith("dtype"):
        raise InvalidError(f"the graph holds {value!r}: name a dtype by a string, such as 'f32'")
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise InvalidError(f"the graph holds a {type(value).__name__}, which JSON cannot express")
