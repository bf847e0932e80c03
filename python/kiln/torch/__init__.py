"""kiln as a backend of torch.compile.

model = torch.compile(model, backend="kiln")
print(kiln.torch.report())
"""

import kiln._torch  # noqa: F401 (it registers the op that an exported program may hold)
from kiln.torch._backend import backend
from kiln.torch._in_place import compile
from kiln.torch._report import GraphReport, Report, report

__all__ = ["GraphReport", "Report", "backend", "compile", "report"]
