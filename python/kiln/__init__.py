"""kiln compiles fused tensor graphs and event kernels for the host and for CUDA."""

import os

from kiln import _nvidia_wheels
from kiln._compiler import (
    Kernel,
    canonical_hash,
    compile,
    compile_artifact,
    compile_batch,
    explain,
    grad,
    load,
)
from kiln._jit import Function, jit
from kiln._kiln import VERSION as __version__
from kiln._program import vjp
from kiln._transfer import to_gpu, to_numpy
from kiln.builder import GraphBuilder, Value
from kiln.errors import (
    BusyError,
    DeniedError,
    Error,
    FaultError,
    IncompatibleError,
    InternalError,
    InvalidError,
    UnavailableError,
)
from kiln.events import EventBuilder, Term
from kiln.functions import arange, concat, full, scan, stack, uniform, where

PROGRAM = os.path.join(os.path.dirname(__file__), "bin", "kiln")
"""The path of the `kiln` program that comes with this package."""

_nvidia_wheels.announce(PROGRAM)

__all__ = [
    "PROGRAM",
    "BusyError",
    "DeniedError",
    "Error",
    "EventBuilder",
    "FaultError",
    "Function",
    "GraphBuilder",
    "IncompatibleError",
    "InternalError",
    "InvalidError",
    "Kernel",
    "Term",
    "UnavailableError",
    "Value",
    "__version__",
    "arange",
    "canonical_hash",
    "compile",
    "compile_artifact",
    "compile_batch",
    "concat",
    "explain",
    "full",
    "grad",
    "jit",
    "load",
    "scan",
    "stack",
    "to_gpu",
    "to_numpy",
    "uniform",
    "vjp",
    "where",
]
