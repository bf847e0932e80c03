"""kiln as a backend of torch.compile.

model = torch.compile(model, backend="kiln")
print(kiln.torch.report())
"""

import importlib
from typing import TYPE_CHECKING, Any

import torch._functorch.config  # noqa: F401 (programs set activation_memory_budget there)

import kiln._torch  # noqa: F401 (it registers the op that an exported program may hold)
from kiln.torch._collector import collecting_once
from kiln.torch._report import GraphReport, Report, report

if TYPE_CHECKING:
    from kiln.torch._backend import backend
    from kiln.torch._model import compile

__all__ = ["GraphReport", "Report", "backend", "compile", "report"]

_HOMES = {"backend": "_backend", "compile": "_model"}


def __getattr__(name: str) -> Any:
    """These need Dynamo, whose import takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collecting_once():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
